"""Measurements give NumPy's sums. The enclave here adds no noise, so that those can be compared."""

import numpy as np
import pandas as pd
import pytest
from privately import Sums, without
from streamed import COLUMNS, LABEL, MEMORY, ROWS, X, split_rows
from support import Owner, Served, fill, record_requests

import glovebox as gb
from glovebox.core.types import BOOL, TensorType
from glovebox.rows.source import Spool
from glovebox.training.measurements import KeyedSum, PrivateCall, deviation
from glovebox.wire.codec import NoRoomError

PRIVACY, GRANT = gb.Privacy(1, 1e-6), {"epsilon": 100, "delta": 1e-3}
RANDOM = np.random.default_rng(0)
PEOPLE = pd.DataFrame(
    {
        "age": RANDOM.integers(18, 90, 500),
        "pay": np.where(RANDOM.random(500) < 0.1, np.nan, RANDOM.random(500)),
        "sex": RANDOM.choice(["female", "male"], 500),
    }
)
FIELDS = [
    {"name": "age", "type": "integer", "constraints": {"required": True}},
    {"name": "pay", "type": "number"},
    {"name": "sex", "type": "string", "categories": ["female", "male"]},
]


@pytest.fixture(scope="module")
def lend(tmp_path_factory):
    owner = Owner(tmp_path_factory.mktemp("measured"))
    server = Served("--memory", str(MEMORY), command=without("noise"))
    with server, server.connect() as box:

        def lend(columns, unit=(), **options):
            sealed = owner.seal(columns, **options)
            return box.load(sealed, grant=owner.grant(sealed, server, **GRANT, **dict(unit)))

        lend.box = box
        yield lend


@pytest.fixture(scope="module")
def people(lend):
    return lend(PEOPLE, schema={"fields": FIELDS})


@pytest.fixture(scope="module")
def large(lend):
    table = lend(COLUMNS)
    assert table["x"]._node.streamed
    return table


def sums(table, *wanted, norm=1e6):
    with PrivateCall(table._runtime, PRIVACY) as call:
        return [noisy.values for noisy in call.measure(wanted, norm=norm)]


def close(found, expected):
    np.testing.assert_allclose(found, expected, rtol=1e-11, atol=1e-9, strict=False)
    assert found.shape == np.shape(expected)


def test_sums_by_key_of_derived_columns_are_float64(people):
    age, decade = PEOPLE["age"].to_numpy(), people["age"] // 10 - 3
    both = gb.stack([people["age"] / 7, people["age"] ** 2 / 7], 1).astype("float64")
    third = people["age"].astype("float64") / 3
    total, counts, wide = sums(
        people, KeyedSum(third), KeyedSum(third > 0, decade, 4), KeyedSum(both, decade, 9)
    )
    close(total, [age.sum() / 3])
    close(counts, np.bincount(age // 10)[3:7])
    assert wide.shape == (9, 2)
    assert wide[:6, 1] == pytest.approx(np.bincount(age // 10, age**2 / 7)[3:], rel=1e-6)


def test_each_sum_keeps_its_own_filter_and_dropped_gaps_spoil_nothing(people):
    women, paid = people[people["sex"] == "female"], people.dropna(subset=["pay"])
    nobody = people[people["age"] > 200]
    found = sums(
        people,
        KeyedSum(women["age"]),
        KeyedSum(paid["pay"], people["sex"], 2),
        KeyedSum(nobody["pay"]),
    )
    close(found[0], [PEOPLE["age"][PEOPLE["sex"] == "female"].sum()])
    close(found[1], PEOPLE.groupby("sex")["pay"].sum().to_numpy())
    close(found[2], [0])


def test_a_row_is_clipped_over_all_its_sums_and_one_with_a_gap_adds_nothing(people):
    rows = PEOPLE[["age", "pay"]].dropna().to_numpy() * [0.01, 1]
    rows /= np.maximum(1, np.linalg.norm(rows, axis=1, keepdims=True) / 0.75)
    found = sums(people, KeyedSum(people["age"] * 0.01), KeyedSum(people["pay"]), norm=0.75)
    assert np.concatenate(found) == pytest.approx(rows.sum(0), rel=2e-6)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_rows_at_the_bound_are_not_shrunk(people, dtype):
    value = np.array(10**-0.5, dtype)
    found = sums(people, *[KeyedSum((people["age"] > 0).astype(dtype) * value)] * 10, norm=1)
    close(np.concatenate(found), [500 * float(value)] * 10)


@pytest.mark.parametrize(
    "rows", [slice(7, 90), slice(None, None, -3), slice(None, None, -1), [9, 2, 400], slice(0)]
)
def test_chosen_rows_keep_their_own_public_values(people, rows):
    age = PEOPLE["age"].to_numpy()[rows]
    weights = np.arange(len(age), dtype=float)
    close(*sums(people, KeyedSum(people["age"][rows] * weights)), [age @ weights])


def test_a_streamed_table_goes_in_chunks(large, lend, monkeypatch):
    requests = record_requests(lend.box, monkeypatch)
    flagged = large[large["flag"]]
    by_label, total = sums(large, KeyedSum(large["x"], large["label"], 4), KeyedSum(flagged["row"]))
    close(by_label, [X[label == LABEL].sum(0, "f8") for label in range(4)])
    close(total, [COLUMNS["row"][COLUMNS["flag"]].sum()])
    assert [request["type"] for request in requests].count("measure_rows") > 3


def test_a_split_and_a_slice_of_a_streamed_table(large, lend, monkeypatch):
    train, _ = large.split(0.8, seed=1)
    close(*sums(large, KeyedSum(train["x"])), [X[split_rows(0.8, 1)[0]].sum(0, "f8")])
    requests = record_requests(lend.box, monkeypatch)
    close(*sums(large, KeyedSum(large["x"][ROWS - 5 :])), [X[-5:].sum(0, "f8")])
    assert [request["type"] for request in requests].count("measure_rows") == 1


def test_a_call_debits_once_and_its_deviations_are_as_predicted(people):
    before = people.budget.epsilon
    with PrivateCall(people._runtime, PRIVACY) as call:
        assert people.budget.epsilon == before
        for limit in range(20, 30):
            (noisy,) = call.measure([KeyedSum(people["age"] > limit)], 0.1, 3)
            close(noisy.values, [(PEOPLE["age"] > limit).sum()])
            assert noisy.deviation == pytest.approx(deviation(PRIVACY, 0.1, 3), rel=1e-12)
        with pytest.raises(gb.PolicyError, match=r"share of 0\.000000 left"):
            call.measure([KeyedSum(people["age"])], 1e-6)
    assert people.budget.epsilon == before - 1
    with pytest.raises(gb.EnclaveError, match="has ended"):
        call.measure([KeyedSum(people["age"])])


def test_a_person_counts_for_at_most_their_rows_and_the_noise_grows_with_that(lend):
    """The table is streamed, and each person's rows are spread over its chunks."""
    who = np.where(np.arange(ROWS) % 2, 0, np.arange(ROWS) % 100)
    table = lend({"who": who, "x": X}, {"person": "who", "max_rows": 300})
    with PrivateCall(table._runtime, PRIVACY) as call:
        (counts,) = call.measure([KeyedSum(table["x"][:, 0] < 99, table["who"], 100)])
    close(counts.values, np.minimum(np.bincount(who, minlength=100), 300))
    assert counts.deviation == pytest.approx(300 * deviation(PRIVACY), rel=1e-12)
    assert counts.deviation == pytest.approx(deviation(PRIVACY, rows_per_unit=300), rel=1e-12)


REFUSED = {
    "a mean": (lambda t: KeyedSum(t["age"] - t["age"].mean()), "mixes the rows"),
    "a sort": (lambda t: KeyedSum(t.sort_values("age")["pay"]), "computed ahead|mixes the rows"),
    "a join": (
        lambda t: KeyedSum(t.merge(t.groupby("sex").agg(n=("age", "count")), on="sex")["n"]),
        "seal the joined table|mixes the rows",
    ),
    "a stratified split": (
        lambda t: KeyedSum(t.split(0.5, stratify="sex")[0]["age"]),
        "plain split|mixes the rows",
    ),
    "scaled features": (lambda t: KeyedSum(t.features(["age"])), "public `ranges`"),
    "a row twice": (lambda t: KeyedSum(t["age"][[3, 3]]), "copied into others"),
    "two rows at once": (lambda t: KeyedSum(t["age"][1:] - t["age"][:-1]), "several stored rows"),
    "float keys": (lambda t: KeyedSum(t["age"], t["pay"], 3), "must be an integer"),
    "no keys": (lambda t: KeyedSum(t["age"], None, 3), "needs keys"),
    "no slot": (lambda t: KeyedSum(t["age"], t["age"], 0), "size"),
    "a scalar": (lambda t: KeyedSum(t["age"].sum()), r"must be \[rows\]"),
    "too many keys": (lambda t: KeyedSum(t["age"], t["age"], 10**7), "bytes"),
}


@pytest.mark.parametrize(("wanted", "remedy"), REFUSED.values(), ids=REFUSED)
def test_a_refusal_spends_nothing(people, wanted, remedy):
    before, one = people.budget, wanted(people)
    with pytest.raises(gb.Error, match=remedy):
        sums(people, one)
    assert people.budget == before


def test_secret_names_and_a_second_table_are_refused(people, lend):
    other = lend(PEOPLE)
    with pytest.raises(gb.PolicyError, match="declare the categories"):
        sums(other, KeyedSum(other["sex"] == "female"))
    with pytest.raises(gb.PolicyError, match="one sealed table"):
        sums(other, KeyedSum(other["age"]), KeyedSum(people["age"]))
    with PrivateCall(people._runtime, PRIVACY) as call:
        call.measure([KeyedSum(people["age"])], 0.5)
        with pytest.raises(gb.PolicyError, match="about one table"):
            call.measure([KeyedSum(other["age"])], 0.5)
    assert other.budget.epsilon == 100


def test_a_round_that_is_refused_for_memory_keeps_its_share(large, lend):
    wanted, before = [KeyedSum(large["x"])], large.budget.epsilon
    with PrivateCall(large._runtime, PRIVACY) as call:
        for paid in (0, 1):
            held = fill(lend.box)
            with pytest.raises(NoRoomError):
                call.measure(wanted, 0.5, 1e3)
            del held
            assert large.budget.epsilon == before - paid
            close(call.measure(wanted, 0.5, 1e3)[0].values, [X.sum(0, "f8")])


@pytest.mark.parametrize("column", ["x", "row"])
def test_with_any_free_memory_a_call_finishes_or_spends_nothing(large, lend, column):
    train, outcomes = large.split(0.8, seed=1)[0], set()
    for free in np.geomspace(MEMORY // 32, MEMORY * 0.8, 12):
        before = large.budget.epsilon
        gap = Spool(lend.box._session, [TensorType((int(free),), BOOL)], 1, 1)
        held = fill(lend.box)
        del gap
        try:
            sums(large, KeyedSum(train[column]))
            spent = 1
        except NoRoomError:
            spent = 0
        del held
        assert large.budget.epsilon == before - spent
        outcomes.add(spent)
    assert outcomes == {0, 1}


def check_noise(table, size=40_000):
    """Each bound is over 6 standard errors wide, so it fails by chance less than once in 1e8."""
    with PrivateCall(table._runtime, PRIVACY) as call:
        (noisy,) = call.measure([KeyedSum(table["age"] > 0, table["age"] * 0, size)], 0.25, 2)
    assert noisy.deviation == pytest.approx(deviation(PRIVACY, 0.25, 2))
    noise = (noisy.values - 500 * (np.arange(size) == 0)) / noisy.deviation
    assert abs(noise[0]) < 6.5
    assert abs(noise.mean()) < 0.032
    assert abs(noise.std() - 1) < 0.023


def test_an_open_grant_gets_the_same_noise(box, owner):
    table = owner.lend(PEOPLE, box)
    check_noise(table)
    assert table.budget.open


def test_an_enclave_without_the_core_measures_too(owner):
    script = (
        "import sys; sys.modules['glovebox._native'] = None; from glovebox.cli.main import main"
    )
    with Served(command=("-c", f"{script}; main(['serve'])")) as server, server.connect() as box:
        check_noise(owner.lend(PEOPLE, box, server, allow_timing=True, **GRANT))


def test_only_training_needs_a_clip_norm(people, lend):
    before = people.budget
    with pytest.raises(gb.Error, match=r"needs a clip_norm, as in gb.Privacy\(1, 1e-06, clip_norm"):
        Sums(lend.box, [people["pay"]], lambda row: [row], PRIVACY)
    assert people.budget == before
