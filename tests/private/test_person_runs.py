"""Private training with a person as the unit: the sampler, the grant's guards, and an audit."""

import dataclasses
import tracemalloc

import numpy as np
import pytest
from leaks.lies import with_fields
from pool_stand_in import ThreadPool, grant_to
from privately import Sums
from scipy import stats
from support import Served

import glovebox as gb
from glovebox.cli.main import main
from glovebox.enclave.dp.sampling import Sampler
from glovebox.enclave.stopping import Stop
from glovebox.sealed import grant as grants
from glovebox.sealed.files import read_header
from glovebox.sealed.owner_grant import encode_policy
from glovebox.sealed.person_grant import encode_grant_file, read_grant_file
from glovebox.wire.requests import LoadRequest, ReserveRequest

NUMBERS = np.array([7, -1, 0, 7, 3, 7, -1, 0, 7, 9, 3, 0], "i4")
BY_PERSON = {"epsilon": 1, "delta": 1e-6, "person": "who", "max_rows": 3}


def is_binomial(counts, trials, chances):
    """Each count fails by chance less than once in 10^9."""
    low, high = stats.binom.interval(1 - 1e-9, trials, chances)
    return np.all((low <= counts) & (counts <= high))


@pytest.mark.parametrize("guarded", [False, True])
@pytest.mark.parametrize("rows", [range(12), [11, 1, 8, 4, 0, 2], [5], [1, 6]], ids=str)
def test_each_person_is_sampled_alone_and_gives_one_random_row(rows, guarded):
    rows, steps = np.array(rows), 4000
    batches = Sampler(len(rows), 0.4, steps, len(rows), guarded, NUMBERS[rows]).draw(Stop())
    taken = (batches[:, :, None] == np.arange(len(rows))).sum(1)
    numbers = NUMBERS[rows]
    sizes = (numbers[:, None] == numbers).sum(1)
    assert is_binomial(taken.sum(0), steps, 0.4 / sizes * (numbers >= 0))
    by_person = taken @ (numbers[:, None] == np.unique(numbers[numbers >= 0]))
    assert by_person.max(initial=0) <= 1
    together = by_person.T @ by_person
    assert is_binomial(together, steps, np.where(np.eye(len(together)), 0.4, 0.16))


def test_the_sampler_keeps_within_its_bytes():
    sampler = Sampler(20_000, 0.01, 10, 300, True, np.arange(20_000, dtype="i4") // 3)
    tracemalloc.start()
    sampler.draw(Stop())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < sampler.bytes + (40 << 10), "beside Python's own objects"


def visits():
    """1,000 persons with one row, 1,000 with six, and 500 rows of nobody. `kind` says which."""
    who = np.concatenate([np.arange(1000), np.arange(1000, 2000).repeat(6), np.full(500, np.nan)])
    kind = np.eye(3, dtype="f4").repeat([1000, 6000, 500], 0)
    return {"who": who, "kind": kind}


def test_a_step_takes_one_row_of_each_person_among_the_hosts_rows(owner, served, remote):
    table = owner.lend(visits(), remote, served, **BY_PERSON | {"epsilon": 8, "delta": 2e-6})
    for rows, persons in (slice(None), [1000, 1000, 0]), (slice(400, 4000), [600, 500, 0]):
        sums = Sums(remote, [table["kind"][rows]], lambda row: [row], gb.Privacy(4, 1e-6, 1))
        assert sums.step()[0][0] == pytest.approx(persons, abs=7 * sums.run.noise)


def test_each_member_of_a_pool_gets_the_persons_from_one_copy(owner, capsys):
    sealed = owner.seal(visits())
    with ThreadPool(2) as pool:
        grant = grant_to(pool, owner, sealed, **BY_PERSON | {"epsilon": 8, "delta": 2e-6})
        assert grant.stat().st_size < 4 * 7500 + 1000
        table = pool.load(sealed, grant=grant)
        assert (table.budget.epsilon, table.budget.person, table.budget.max_rows) == (8, "who", 3)
        for _ in range(2):
            sums = Sums(pool, [table["kind"]], lambda row: [row], gb.Privacy(4, 1e-6, 1))
            assert sums.step()[0][0] == pytest.approx([1000, 1000, 0], abs=7 * sums.run.noise)
    assert not main(["inspect", str(grant)])
    assert "a pool of 2 enclaves" in capsys.readouterr().out


def fit_keras(box, x, y, privacy):
    import keras

    layer = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
    model = keras.Sequential([keras.Input((3,)), layer])
    model.compile(keras.optimizers.SGD(1.0), "mean_absolute_error")
    net = gb.keras.SecretModel(model, box)
    net.fit(x, y, batch_size=7500, verbose=0, privacy=privacy)
    return net.to_keras().get_weights()[0][:, 0]


def fit_torch(box, x, y, privacy):
    import torch

    model = torch.nn.Linear(3, 1, bias=False)
    torch.nn.init.zeros_(model.weight)
    model.to(gb.torch.device(box))
    optimizer, loss = torch.optim.SGD(model.parameters(), 1.0), torch.nn.L1Loss()
    gb.torch.fit_private(model, loss, optimizer, [x, y], batch_size=7500, privacy=privacy)
    return model.cpu().weight.detach().numpy()[0]


@pytest.mark.parametrize("fit", [fit_keras, fit_torch])
def test_a_framework_gets_the_sum_over_persons_divided_by_the_rows(
    owner, served, remote, fit, caplog
):
    columns = visits() | {"y": np.ones((7500, 1), "f4")}
    table = owner.lend(columns, remote, served, **BY_PERSON | {"epsilon": 4})
    table = table[(table["who"] < 300) | (table["who"] >= 1000)]
    weights = fit(remote, table["kind"], table["y"], gb.Privacy(4, 1e-6, 1))
    assert caplog.text.count("at most one row for each 'who'") == 1
    # The noise's deviation is below 1.5.
    assert weights * 7500 == pytest.approx([300, 1000, 0], abs=10)


def parts_of(path):
    with open(path, "rb") as stream:
        return read_grant_file(stream, 1 << 16)


def test_a_host_cannot_leave_out_alter_or_swap_the_persons(owner, served, remote):
    sealed, path = owner.seal(visits()), owner.path()
    grant, persons = parts_of(whole := owner.grant(sealed, served, **BY_PERSON))
    _, others = parts_of(owner.grant(sealed, served, **BY_PERSON | {"max_rows": 6}, again=True))
    for wrong in others, persons[:-4], persons[:3], bytes([persons[0] ^ 1]) + persons[1:]:
        path.write_bytes(b"".join(encode_grant_file(grant, wrong)))
        with pytest.raises(gb.IntegrityError, match="grant is cut short or altered"):
            remote.load(sealed, grant=path)
    path.write_bytes(whole.read_bytes()[: -len(persons)])
    with pytest.raises(gb.IntegrityError, match="bad grant"):
        remote.load(sealed, grant=path)

    path.write_bytes(grant)
    table, privacy = remote.load(sealed, grant=path), gb.Privacy(1, 1e-6, 1)
    with pytest.raises(gb.PolicyError, match="whole grant file"):
        Sums(remote, [table["kind"]], lambda row: [row], privacy)
    assert table.budget.epsilon == 1
    Sums(remote, [remote.load(sealed, grant=whole)["kind"]], lambda row: [row], privacy)
    assert table.budget.epsilon == 0


def test_a_header_with_a_forged_row_count_cannot_cut_the_persons_short(owner, served, remote):
    sealed = owner.seal(visits())
    grant, persons = parts_of(owner.grant(sealed, served, **BY_PERSON))
    with open(sealed, "rb") as stream:
        forged = with_fields(read_header(stream).raw, rows=1)
    with pytest.raises(gb.IntegrityError, match="grant is cut short or altered"):
        remote._session.call(LoadRequest(forged, grant, [-1, -2], True, persons))


def test_an_enclave_that_does_not_know_persons_refuses_the_policy(monkeypatch):
    known = [x for x in dataclasses.fields(grants.Policy) if x.name not in ("person", "max_rows")]
    monkeypatch.setattr(grants, "fields", lambda _: known)
    with pytest.raises(gb.UnsupportedError, match="does not know"):
        grants.parse_policy(encode_policy(grants.Policy(epsilon=1.0, delta=1e-6, person="who")))


def test_the_persons_count_against_the_enclaves_memory(owner, served):
    sealed = owner.seal({"who": np.arange(200_000, dtype="i4")})
    grant = owner.grant(sealed, served, **BY_PERSON)
    with served.connect() as box, served.connect() as other:

        def used():
            return other._session.call(ReserveRequest(-1, 0)).others

        before = used()
        table = box.load(sealed, grant=grant)
        assert used() - before > 2 * 4 * len(table)


EPSILON, DELTA, TRIALS, STEPS = 1.0, 1e-5, 60, 2
IGNORING_PERSONS = """
from glovebox.enclave.dp import persons
persons.numbers_of = lambda store, label: None
from glovebox.cli.main import main
main(["serve"])
"""


def observe(owner, served, planted):
    """What a host sees that looks for one person of 1,000 rows, all of which count."""
    who, x = np.arange(1020).clip(999), np.zeros((1020, 2), "f4")
    x[1000:, 0], x[:1000, 1], who[1000:] = 0.5, 1000 * planted, np.arange(20)
    budget = {"epsilon": TRIALS * EPSILON, "delta": TRIALS * DELTA, "max_rows": 1000}
    privacy, scores = gb.Privacy(EPSILON, DELTA, 1), []
    with served.connect() as box:
        table = owner.lend({"who": who, "x": x}, box, served, **BY_PERSON | budget)
        for _ in range(TRIALS):
            run = Sums(box, [table["x"]], lambda row: [row], privacy, 0.9, STEPS)
            scores.append(sum(run.step()[0][0, 1] for _ in range(STEPS)))
    return np.array(scores)


def audit(owner, served):
    """A lower bound on epsilon, by Clopper and Pearson's intervals. Each errs once in 10^7."""
    absent, present = (observe(owner, served, planted) for planted in (False, True))
    bounds = [0]
    for threshold in 1, 8, 100:
        hits, alarms = (present > threshold).sum(), (absent > threshold).sum()
        least = stats.beta.ppf(1e-7, hits, TRIALS - hits + 1) if hits else 0
        most = stats.beta.ppf(1 - 1e-7, alarms + 1, TRIALS - alarms) if alarms < TRIALS else 1
        bounds.append(np.log(max(least - DELTA, 1e-9) / most))
    return max(bounds)


def test_an_audit_of_a_planted_person_finds_no_more_than_was_spent(owner, served):
    assert audit(owner, served) <= EPSILON


def test_the_audit_flags_a_build_that_ignores_persons(owner):
    with Served(command=("-c", IGNORING_PERSONS)) as served:
        assert audit(owner, served) > EPSILON
