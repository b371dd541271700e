"""A fit on a pool gives one enclave's forest, whichever members are lost on the way."""

import contextlib

import numpy as np
import pytest
from pool_scoring import LARGE, are_read_by_members, customers, exported, sharding
from pool_stand_in import ThreadPool, grant_to, lend_to
from support import eventually

import glovebox as gb
from glovebox.rows.sharding.costs import always_shard
from glovebox.trees.settings import Settings
from glovebox.trees.sharding import costs, jobs
from glovebox.trees.store import Needs
from glovebox.wire.codec import NoRoomError

SMALL = {"n_estimators": 3, "max_depth": 2, "max_bins": 8, "learning_rate": 0.5, "random_state": 0}
COLUMNS = customers(600)
COLUMNS["x"] = COLUMNS["x"][:, :3]
COLUMNS["rich"] = np.digitize(COLUMNS["x"].sum(1) + (COLUMNS["job"] == "cook"), [-1, 1])


def target(table):
    return table["x"][:, 0] + table["age"] / 30 + (table["job"] == "cook")


def regressor(table, **settings):
    model = gb.trees.BoostingRegressor(**SMALL, **settings)
    return model.fit(features(table), target(table))


def features(table):
    return table.drop(columns=["who", "rich"])


def with_everything(table):
    """Three classes, a split, a filter, weights and an evaluation set."""
    train, held = table[table["age"] > 25].split(0.7, seed=1)
    model = gb.trees.BoostingClassifier(**SMALL, colsample_bytree=0.8, n_classes=3)
    return model.fit(
        features(train), train["rich"], train["age"] / 50, eval_set=(held, held["rich"])
    )


def sampled(table):
    return regressor(table.split(0.8, seed=2)[0], subsample=0.5)


def from_the_lead(table):
    return regressor(table.sort_values("age"), subsample=0.8)


def forest_of(box, model):
    fitted = model._model
    return box.decrypt([*fitted.forest, *([] if fitted.losses is None else [fitted.losses])])


def assert_same_up_to_rounding(found, expected):
    assert (expected[3] > 0).mean() > 0.5  # Most nodes split.
    for ours, theirs in zip(found, expected, strict=True):
        if ours.dtype.kind == "i":
            np.testing.assert_array_equal(ours, theirs)
        else:
            np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5)


@contextlib.contextmanager
def fitting(pool, before=lambda rank, job, args: None, after=lambda rank, job, result: result):
    """Shards whatever can be. Gives a list of the rank, function and arguments of each job."""
    begun = []

    def begin(*job):
        begun.append(job)
        before(*job)

    with pytest.MonkeyPatch.context() as patch, always_shard():
        patch.setattr(pool.threads, "before", begin)
        patch.setattr(pool.threads, "after", after)
        yield begun


def pieces(begun):
    """The rank and the RowShard of each job that bins rows."""
    return [(rank, args[1]) for rank, job, args in begun if job is jobs.add_rows]


@pytest.fixture(scope="module")
def sealed(customers_owner):
    return customers_owner.seal(COLUMNS, id="who")


@pytest.fixture
def load(sealed, customers_owner):
    return lambda box: box.load(sealed, key=customers_owner.key)


@pytest.mark.parametrize("fit", [with_everything, sampled, from_the_lead])
def test_the_forest_is_one_enclaves(box, threads, load, fit):
    with fitting(threads) as begun:
        model = fit(load(threads))
    assert {rank for rank, job, _ in begun if job is jobs.sweep_shard} == {0, 1}
    assert are_read_by_members(pieces(begun)) == (fit is not from_the_lead)
    assert_same_up_to_rounding(forest_of(threads, model), forest_of(box, fit(load(box))))


def test_a_streamed_table_is_binned_once_and_its_predictions_are_sharded(
    box, cramped_threads, customers_owner
):
    pool, sums = cramped_threads, []
    table, alone = (
        x.load(customers_owner.sealed[LARGE], key=customers_owner.key) for x in (pool, box)
    )

    def note(rank, job, result):
        if job is jobs.sweep_shard:
            sums.append(result.parcel.nbytes)
        return result

    with fitting(pool, after=note) as begun:
        model = regressor(table)
    read = [chunk.reads[0].rows for _, piece in pieces(begun) for chunk in piece.chunks]
    assert sorted(row for rows in read for row in rows) == list(range(LARGE))
    # Each member sends the sums of the labels, and then one histogram for each level of each tree.
    assert len(sums) == 3 * (1 + 3 * 2)
    assert max(sums) < 43 * 8 * 2 * 8 + 100
    assert eventually(lambda: not any(seat.state for seat in pool.threads.seats))

    with sharding(pool) as begun:
        found = exported(pool, customers_owner, {"score": model.predict(table)})
    assert are_read_by_members(begun)
    expected = box.decrypt(regressor(alone).predict(alone))
    np.testing.assert_allclose(found["score"], expected, atol=1e-5)


def test_members_spool_the_rows_that_they_cannot_keep(threads, load, monkeypatch):
    def note_spools(rank, job, args):
        if job is jobs.sweep_shard:
            store = threads.threads.seats[rank].state[args[0].scope].stores[args[0]]
            spooled.add(store._columns.spools and store._margins.spools)

    forests = []
    for part in costs.KEPT_PART, 2**60:
        monkeypatch.setattr(jobs, "KEPT_PART", part)
        spooled = set()
        with fitting(threads, note_spools):
            forests.append(forest_of(threads, regressor(load(threads))))
        assert spooled == {part == 2**60}
    np.testing.assert_equal(*forests)


def test_a_fit_that_a_member_has_no_room_for_begins_again_with_less(threads, load):
    def refuse_once(rank, job, args):
        if job is jobs.open_shard:
            parts.append(args[-1])
        if job is jobs.sweep_shard and (rank, args[1].number, parts[-1]) == (1, 3, 1):
            raise NoRoomError("there is no room")

    table, parts = load(threads), []
    with fitting(threads, refuse_once):
        model = regressor(table)
    assert parts == [1, 1, 4, 4]
    assert threads.decrypt(model.score(table, target(table))) > 0.5


def killing(pool, *deaths):
    """Each death is a job, how many of its kind begin before it, and the member that then dies."""
    counts = dict.fromkeys((job for job, _, _ in deaths), 0)

    def before(rank, job, args):
        for wanted, earlier, victim in deaths:
            if job is wanted and rank == victim:
                if counts[job] == earlier:
                    pool.kill(victim)
                counts[job] += 1

    return before


@pytest.mark.parametrize(
    ("fit", "deaths"),
    [
        (with_everything, [(jobs.add_rows, 0, 2), (jobs.sweep_shard, 14, 0)]),
        (from_the_lead, [(jobs.sweep_shard, 4, 2), (jobs.catch_up, 0, 0)]),
    ],
    ids=["one as it bins, and later the lead", "one, and the lead as it takes over and deals"],
)
def test_lost_members_change_no_bit_of_the_forest(load, fit, deaths):
    with ThreadPool(3) as pool:
        table = load(pool)
        with fitting(pool):
            undisturbed = forest_of(pool, fit(table))
        with fitting(pool, killing(pool, *deaths)) as begun:
            np.testing.assert_equal(forest_of(pool, fit(table)), undisturbed)
        assert set(pool.team.lost) == {0, 2}
        assert any(job is jobs.catch_up and rank == 1 for rank, job, _ in begun)
        if fit is from_the_lead:
            with fitting(pool):
                np.testing.assert_equal(forest_of(pool, fit(table)), undisturbed)


def test_a_small_table_is_fitted_on_the_lead(threads, load, caplog, monkeypatch):
    table, begun = load(threads), []
    monkeypatch.setattr(threads.team, "_noted", set())
    monkeypatch.setattr(threads.threads, "before", lambda *job: begun.append(job))
    assert threads.decrypt(regressor(table).score(table, target(table))) > 0.5
    assert "a fit of trees that is too small to gain is not sharded" in caplog.text
    assert not pieces(begun)


@pytest.mark.parametrize(
    ("rows", "limit", "pays"), [(10**5, 2**30, False), (10**7, 2**32, True), (10**5, 2**22, True)]
)
def test_many_rows_pay_and_so_do_those_beyond_the_leads_memory(threads, rows, limit, pays):
    size = costs.FitSize(Settings(), 1, (64,) * 30, 0)
    assert costs.pays(threads.team, size, Needs(rows, 36, 1, 0), limit) == pays


def test_an_evaluation_set_of_one_row_stays_on_the_lead(threads, load):
    x, y = features(table := load(threads)), target(table)
    with fitting(threads) as begun:
        model = gb.trees.BoostingRegressor(**SMALL).fit(x, y, eval_set=(x.head(1), y[:1]))
    assert pieces(begun)
    losses, error = threads.decrypt([model.validation_loss_, model.predict(x)[0] - y[0]])
    assert losses.min() == pytest.approx(error**2, abs=1e-5)


def test_the_forest_is_as_secret_as_the_table_and_costs_no_budget(threads, owner):
    table = lend_to(threads, owner, {"x": COLUMNS["x"]}, reveal_bytes=8)
    with fitting(threads) as begun:
        model = gb.trees.BoostingRegressor(**SMALL).fit(table["x"], table["x"][:, 0])
    assert pieces(begun)
    assert table.budget.reveal_bytes == 8
    with pytest.raises(gb.PolicyError):
        threads.decrypt(model.feature_importances_)


def test_a_table_from_before_it_was_loaded_again_is_fitted_on_the_lead(threads, owner, caplog):
    sealed = owner.seal(COLUMNS, id="who")
    table, _ = (threads.load(sealed, grant=grant_to(threads, owner, sealed)) for _ in range(2))
    with fitting(threads) as begun:
        regressor(table)
    assert not pieces(begun)
    assert "a fit of trees of a table that has since been loaded again" in caplog.text


@pytest.mark.parametrize("forgery", ["another shard's", "an earlier sweep's"])
def test_forged_sums_are_refused_and_members_drop_their_rows(threads, load, forgery):
    table, seen = load(threads), {0: [], 1: []}

    def forge(rank, job, result):
        if job is not jobs.sweep_shard:
            return result
        seen[rank].append(result)
        if (rank, len(seen[rank])) != (1, 4):  # The second tree's root.
            return result
        assert eventually(lambda: len(seen[0]) == 4)
        return seen[0][3] if forgery == "another shard's" else seen[1][1]

    with fitting(threads, after=forge), pytest.raises(gb.IntegrityError, match="sweep 3, shard 1"):
        regressor(table)
    assert eventually(lambda: not any(seat.state for seat in threads.threads.seats))
