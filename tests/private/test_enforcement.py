"""What the enclave itself refuses and charges, whatever a host sends."""

import numpy as np
import pytest
from privately import Sums
from support import Served, source_of, statistics_of

import glovebox as gb
from glovebox.core.lower import encode, lower
from glovebox.core.secret import constant, placeholder
from glovebox.core.types import FLOAT32, INT64, TensorType
from glovebox.enclave.dp import accountant
from glovebox.primitives.index import scatter_add

X = np.arange(24, dtype="f4").reshape(8, 3)
ROW, ZEROS = TensorType((1, 3), FLOAT32), np.zeros((1, 3), "f4")


def define(step=lambda state, mean, row: [state + mean, row], row=ROW):
    first = list(map(placeholder, [ROW, ROW, TensorType((1,), INT64), row]))
    return encode(lower(step(*first[:2], first[3]), first).program)


@pytest.fixture
def table(owner, remote, served):
    return owner.lend({"x": X}, remote, served, epsilon=1, delta=1e-5)


def held(secret):
    """The id of a value, which is kept for as long as its Enclave."""
    runtime = secret._node.runtime
    vars(runtime).setdefault("kept", []).extend(runtime.handles([secret]))
    return runtime.kept[-1].id


def begin(table, **changes):
    request = {"type": "private", "id": -1, "define": define(), "states": 1, "gradients": 1}
    request |= {"columns": [held(table["x"])], "state": [ZEROS], "constants": [], "steps": 3}
    request |= {"epsilon": 0.5, "delta": 5e-6, "clip_norm": 1.0, "rate": 0.5}
    return table._runtime.session.request(request | changes)


def advance(table, **changes):
    request = {"type": "private_steps", "id": -1, "steps": 1, "state": [ZEROS], "keep": [-2]}
    return table._runtime.session.request(request | changes)


def with_constant(table):
    first = list(map(placeholder, [ROW, ROW, TensorType((1,), INT64), ROW, ROW]))
    program = lower([first[0] + first[1] * first[4], first[3]], first).program
    return {"define": encode(program), "constants": [held(table["x"][:1])]}


CHEATS = {
    "x - mean(x)": (lambda t: {"columns": [held(t["x"] - t["x"].mean(0))]}, "may mix rows"),
    "a row in every place": (lambda t: {"columns": [held(t["x"][[0] * 8])]}, "may mix rows"),
    "a shifted column": (lambda t: {"columns": [held(t["x"][::-1])]}, "may mix rows"),
    "statistics": (lambda t: {"columns": [held(statistics_of(t))]}, "may mix rows"),
    "no table": (lambda t: {"columns": [held(t._runtime.upload(X))]}, "as they were sealed"),
    "a row twice": (lambda t: {"rows": np.array([0, 1, 0])}, "copied into others"),
    "a row out of range": (lambda t: {"rows": np.array([0, -8])}, "no such row"),
    "labelled weights": (lambda t: {"state": [held(t["x"][:1])]}, "starts from public values"),
    "a labelled hyperparameter": (with_constant, "starts from public values"),
    "state that sees the row": (
        lambda t: {"define": define(lambda state, mean, row: [state + row, row])},
        "BatchNormalization",
    ),
    "a gradient that sees the mean": (
        lambda t: {"define": define(lambda state, mean, row: [state, row + mean])},
        "cannot depend on the batch's",
    ),
    "two rows": (
        lambda t: {"define": define(lambda s, m, row: [m, row[1:]], TensorType((2, 3), FLOAT32))},
        "for one row",
    ),
    "too much epsilon": (lambda t: {"epsilon": 1.0000001}, "Nothing was spent"),
    "too much delta": (lambda t: {"delta": 2e-5}, "Nothing was spent"),
    "too little epsilon": (lambda t: {"epsilon": 1e-9}, "no amount of noise"),
    "no steps": (lambda t: {"steps": 0}, "steps"),
    **{
        f"{name} {value}": (lambda t, change={name: value}: change, "must")
        for name in ("epsilon", "delta", "clip_norm", "rate")
        for value in (0.0, -0.5, np.nan, np.inf, "1")
    },
}


@pytest.mark.parametrize("name", CHEATS)
def test_a_cheat_is_refused_and_costs_nothing(table, name):
    change, complaint = CHEATS[name]
    with pytest.raises(gb.Error, match=complaint):
        begin(table, **change(table))
    assert (table.budget.epsilon, table.budget.delta) == (1, 1e-5)
    begin(table)
    assert advance(table) == {"free": (True,)}


def test_columns_of_two_tables_are_refused(table, owner, remote, served):
    other = owner.lend({"x": X}, remote, served, epsilon=1, delta=1e-5)
    with pytest.raises(gb.PolicyError, match="one table under one grant"):
        begin(table, columns=[held(table["x"]), held(other["x"])])


def test_of_a_streamed_table_only_whole_columns_in_order_count_as_sealed(owner):
    with Served("--memory", "8M") as served, served.connect() as box:
        x = np.ones((100_000, 3), "f4")
        table = owner.lend(
            {"x": x, "pad": np.zeros((len(x), 3))}, box, served, epsilon=1, delta=1e-5
        )
        source = source_of(table)
        for rows in (np.zeros(len(x), int), range(len(x) - 1)):
            (fetched,) = source.fetch([0], rows)
            with pytest.raises(gb.PolicyError, match="as they were sealed"):
                begin(table, columns=[fetched.id], rate=0.001)
        begin(table, columns=[source.resident([0])[0].id], rate=0.001)
        assert table.budget.epsilon == 0.5


def test_a_run_is_paid_for_at_once_and_has_no_more_steps_than_that(table):
    assert begin(table)["noise"] == accountant.calibrate(0.5, 0.5, 3, 5e-6)
    assert (table.budget.epsilon, table.budget.delta) == (0.5, 5e-6)
    with pytest.raises(gb.PolicyError, match="starts from public values"):
        advance(table, state=[held(table["x"][:1])])
    for steps in (4, 0, -1):
        with pytest.raises(gb.PolicyError, match="3 steps left"):
            advance(table, steps=steps)
    advance(table, steps=3)
    with pytest.raises(gb.PolicyError, match="0 steps left"):
        advance(table)


def test_runs_add_up_across_connections_and_nothing_refunds(owner, served):
    sealed = owner.seal({"x": X})
    grant = owner.grant(sealed, served, epsilon=1, delta=1e-5)
    for done in range(1, 11):
        with served.connect() as box:
            table = box.load(sealed, grant=grant)
            begin(table, epsilon=0.1, delta=1e-6)
            box._session.connection.notify({"type": "free", "ids": [-1]})
            assert table.budget.epsilon == (10 - done) / 10
    with served.connect() as box, pytest.raises(gb.PolicyError, match=r"has 0\.0 and 0\.0 left"):
        begin(box.load(sealed, grant=grant), epsilon=0.01, delta=1e-12)


@pytest.mark.parametrize("policy", [{}, {"reveal_bytes": 1000}])
def test_a_grant_without_epsilon_allows_no_run(owner, remote, served, policy):
    with pytest.raises(gb.PolicyError, match="no privacy budget"):
        begin(owner.lend({"x": X}, remote, served, **policy))


def test_only_the_noisy_state_loses_its_label(table, remote):
    run = Sums(remote, [table["x"]], lambda row: [row], gb.Privacy(1, 1e-5, 1), 0.5, 2)
    assert np.isfinite(run.step()).all()
    for hidden in (remote._runtime.stored(run.count), table["x"].sum() * 0):
        with pytest.raises(gb.PolicyError, match="only models and statistics"):
            remote.decrypt(hidden)


def test_noise_has_the_stated_deviation_on_every_coordinate(table, remote):
    def gradients(row):
        zeros = gb.broadcast_to(np.float32(0), (20_000, 3))
        return [scatter_add(zeros, constant([0]), row), row.T @ row]

    run = Sums(remote, [table["x"]], gradients, gb.Privacy(1, 1e-5, 0.25), 0.5, 4)
    first, second = (run.step()[0][1:].ravel() for _ in range(2))
    deviation = 0.25 * accountant.calibrate(1.0, 0.5, 4, 1e-5)
    assert (first.std(), second.std()) == pytest.approx((deviation, deviation), rel=0.015)
    assert abs(first.mean()) < 0.02 * deviation
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.02


def test_empty_batches_get_noise_and_are_charged_and_look_alike(owner, remote, served, monkeypatch):
    table = owner.lend({"x": X[:4]}, remote, served, epsilon=1, delta=1e-5)
    wide = lambda row: [gb.tile(row, (2000, 1))]  # noqa: E731
    run = Sums(remote, [table["x"]], wide, gb.Privacy(1, 1e-5, 1), 0.01, 200)
    assert table.budget.epsilon == 0
    replies, request = [], remote._session.connection.request
    monkeypatch.setattr(
        remote._session.connection, "request", lambda m: replies.append(request(m)) or replies[-1]
    )
    deviations, counts = [], {}
    for step in range(200):
        deviations.append(run.step()[0].std())
        counts[str(step)] = remote._runtime.stored(run.count)
    assert deviations == pytest.approx([run.run.noise] * 200, rel=0.06)
    assert {str(reply) for reply in replies[::2]} == {"{'free': (True, False)}"}
    remote.export(counts, path := owner.path())
    assert 0 < sum(count > 0 for count in owner.open(path).values()) < 30


@pytest.mark.parametrize(
    ("epsilon", "delta", "runs"), [(1, 1e-5, 5), (1, 1e-5, 3), (0.7, 3e-6, 7), (10, 1e-6, 11)]
)
def test_equal_parts_of_a_budget_all_run_and_no_more_is_spent(
    owner, remote, served, epsilon, delta, runs
):
    table = owner.lend({"x": X}, remote, served, epsilon=epsilon, delta=delta)
    for _ in range(runs):
        begin(table, epsilon=epsilon / runs, delta=delta / runs)
    assert table.budget.epsilon == table.budget.delta == 0
    with pytest.raises(gb.PolicyError, match="Nothing was spent"):
        begin(table, epsilon=epsilon / runs, delta=delta / runs)


def test_a_run_that_is_cut_down_to_the_budget_gets_the_noise_of_the_budget(
    table, owner, remote, served
):
    with pytest.raises(gb.PolicyError, match="Nothing was spent"):
        begin(table, epsilon=1.00000001, delta=1e-5)
    # Two budgets this close, between which the noise takes one of its steps.
    low, high = 1.0, 1.01
    while high - low > 1e-10:
        middle = (low + high) / 2
        same = accountant.calibrate(middle, 0.5, 3, 1e-5) == accountant.calibrate(1, 0.5, 3, 1e-5)
        low, high = (middle, high) if same else (low, middle)
    table = owner.lend({"x": X}, remote, served, epsilon=low, delta=1e-5)
    noise = begin(table, epsilon=high, delta=1e-5)["noise"]
    assert (
        noise == accountant.calibrate(low, 0.5, 3, 1e-5) > accountant.calibrate(high, 0.5, 3, 1e-5)
    )
    assert table.budget.epsilon == 0
