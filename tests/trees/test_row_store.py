"""Fits on more rows than one chunk, or than the enclave holds."""

import numpy as np
import pytest
from plain_boosting import CATEGORICAL, SIZES, fit, made_up, margins_of
from support import record_requests

import glovebox as gb
from glovebox.core.secret import constant
from glovebox.trees import boosting, store
from glovebox.trees.losses import SquaredLoss
from glovebox.trees.steps import TargetSums
from glovebox.wire.codec import NoRoomError
from glovebox.wire.requests import ReserveRequest

OPTIONS = {"n_estimators": 2, "max_depth": 2, "subsample": 0.7, "random_state": 0}


def held_by_others(box):
    session = box._session
    reply = session.call(ReserveRequest(id := next(session.ids), 0))
    session.dropped.append(id)
    return reply.others


def kinds(requests):
    return [request["type"] for request in requests]


@pytest.mark.parametrize(
    ("classes", "rows", "spools"),
    [(2, 30_001, 0), (2, 200_003, 1), (5, 170_000, 4)],
    ids=["chunks", "spooled columns", "spooled margins"],
)
def test_memory_does_not_change_the_trees(box, small, monkeypatch, classes, rows, spools):
    train, held = made_up(classes, rows, weighted=True), made_up(classes, 1000, seed=1)
    whole, losses = fit(box, train, classes, SIZES, CATEGORICAL, held, **OPTIONS)
    requests = record_requests(small, monkeypatch)
    found, found_losses = fit(small, train, classes, SIZES, CATEGORICAL, held, **OPTIONS)
    assert kinds(requests).count("spool") == spools
    np.testing.assert_array_equal(found.columns, whole.columns)
    np.testing.assert_array_equal(found.sets, whole.sets)
    np.testing.assert_allclose(
        margins_of(found, held.bins), margins_of(whole, held.bins), atol=1e-5
    )
    np.testing.assert_allclose(found_losses, losses, rtol=1e-5)


def test_a_streamed_and_filtered_table_gives_the_trees_of_a_resident_one(box, cramped, small):
    forests = []
    resident = box.load(cramped.sealed, key=cramped.owner.key)
    for side, table in (box, resident), (small, cramped.load(small, open=True)):
        table = table.assign(first=table["x"][:, 0])[table["flag"]]
        model = gb.trees.BoostingRegressor(**OPTIONS, max_bins=16)
        model.fit(table[["first", "town", "label"]], table["x"][:, 1] + table["row"] / 10_000)
        forests.append(side.decrypt(list(model._model.forest)))
    assert forests[0][3].all()  # Every node splits.
    for expected, found in zip(*forests, strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-5)


def test_a_small_table_takes_few_round_trips(box, monkeypatch):
    requests, done = record_requests(box, monkeypatch), []
    fit(box, made_up(2), 2, SIZES, CATEGORICAL, progress=done.append, max_depth=3)
    assert len(requests) < 20
    assert done[-1] == 100


def test_more_rounds_define_no_more_programs(small, monkeypatch):
    requests, marks = record_requests(small, monkeypatch), []
    rows, options = made_up(None, 30_001), {"n_estimators": 6, "max_depth": 2}
    forest, _ = fit(
        small, rows, None, SIZES, progress=lambda _: marks.append(len(requests)), **options
    )
    defined = [request for request in requests[marks[0] : marks[-1]] if request.get("define")]
    assert not defined
    assert marks[-1] - marks[0] > 5 * 2 * 2  # Each level has a pass over several chunks.
    assert len(forest.gains) == 6
    assert (np.diff(forest.gains[:, 0]) < 0).all()


def test_finished_rounds_are_joined_in_order(small, monkeypatch):
    rows, options = made_up(None, 30_001), {"n_estimators": 6, "max_depth": 1}
    expected, _ = fit(small, rows, None, SIZES, **options)
    monkeypatch.setattr(boosting, "_MOST_PIECES", 3)
    np.testing.assert_array_equal(fit(small, rows, None, SIZES, **options)[0].gains, expected.gains)


def test_spooled_rows_come_back_when_reading_has_freed_its_memory(box, monkeypatch):
    runtime, values = box._runtime, np.arange(100, dtype=np.float32)
    rows = store.RowStore(runtime, 100, 1, store.Room(30, 800, 400, later=500))
    for piece in np.split(values, [7, 95]):
        rows.add([constant(piece[:, None], np.int32), constant(piece)])
    rows.finish()
    requests = record_requests(box, monkeypatch)
    weight, total = runtime.values(rows.sweep(TargetSums(SquaredLoss()), None))
    assert (weight, total[0]) == (100, values.sum())
    assert "fetch" not in kinds(requests)


def test_a_fit_that_kept_too_many_rows_begins_again(small, monkeypatch):
    """Kernels on many threads need more memory than the host expects. A ballast plays that part."""
    rows, options = made_up(2, 200_000, weighted=True), {"n_estimators": 2, "max_depth": 1}
    done = []

    def needing_more(rounds):
        done.append(rounds)
        small._runtime.upload(np.zeros(900_000, bool))

    forest, _ = fit(small, rows, 2, SIZES, progress=needing_more, **options)
    assert done == [1, 1, 2]
    assert forest.gains.all()


@pytest.mark.parametrize("when", ["filling", "sweeping"])
def test_an_interrupt_frees_everything(cramped, small, monkeypatch, when):
    files, open_file = [], store.Spool

    def spool(*args):
        files.append(open_file(*args))
        if when == "filling":
            raise KeyboardInterrupt
        return files[-1]

    def interrupt(done):
        raise KeyboardInterrupt

    monkeypatch.setattr(store, "Spool", spool)
    with pytest.raises(KeyboardInterrupt) as caught:
        fit(small, made_up(2, 200_000, weighted=True), 2, SIZES, progress=interrupt, **OPTIONS)
    assert files
    assert when == "filling" or all(own._output.closed for own in files)
    files.clear()
    small._session._free_leftovers()  # The cached programs.
    held_by_others(small)
    with cramped.connect() as other:
        assert held_by_others(other) < 10_000
    assert caught.value.__traceback__


def test_histograms_that_cannot_fit_are_refused_with_the_remedy(small):
    with pytest.raises(NoRoomError, match=r"too little memory for these trees.*max_depth"):
        fit(small, made_up(2), 2, SIZES, max_depth=12)
    assert fit(small, made_up(2), 2, SIZES, **OPTIONS)[0].gains.any()
