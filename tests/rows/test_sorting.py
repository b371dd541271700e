"""Sorts, scans and matches of rows, in one block and in many, against pandas."""

import errno
import os

import numpy as np
import pandas as pd
import pytest
from streamed import COLUMNS

from glovebox.rows import blocks, column_sort, source
from glovebox.rows.matching import Side, match
from glovebox.rows.segments import compact, segment_scans, segment_starts
from glovebox.rows.sorting import sort_rows
from glovebox.wire.requests import ReserveRequest

# Rows, and the rows of a block: one block, three passes, and runs that take three passes each.
SIZES = [(1, None), (1000, None), (2200, 1100), (290, 128)]


@pytest.fixture(params=SIZES, ids=str)
def rows(request, monkeypatch):
    count, size = request.param
    if size:
        monkeypatch.setattr(blocks.Job, "block_rows", lambda *_: size)
        # So the larger blocks are dealt in tiles, and the smaller are not.
        monkeypatch.setattr(column_sort, "_MANY_COLUMNS", 2)
        monkeypatch.setattr(column_sort, "_TILE", 32)
    return count


def table(rows):
    random = np.random.default_rng(rows)
    wide = np.iinfo(np.int64)
    return {
        "flag": random.random(rows) < 0.5,
        "small": random.integers(-2, 2, rows, np.int32),
        "long": random.choice([wide.min, wide.max, -1, 0, 2**31, 2**32, -(2**31) - 1], rows),
        "single": random.choice(np.float32([np.nan, -np.inf, np.inf, 0, -0.0, -1.5, 2]), rows),
        "double": random.choice([np.nan, -np.nan, 0, -0.0, -1, 1, 1 + 1e-15, -1e300], rows),
    }


@pytest.mark.parametrize(
    "by",
    [
        {"long": False},
        {"flag": True, "single": True},
        {"double": False, "small": True, "long": True, "single": False},
    ],
    ids=",".join,
)
def test_a_sort_is_stable_and_carries_every_dtype(box, rows, by):
    plain = table(rows)
    order = pd.DataFrame(plain).sort_values(
        list(by), ascending=[not down for down in by.values()], kind="stable"
    )
    plain["wide"] = np.arange(6 * rows).reshape(rows, 2, 3) * 2**30
    secret = {name: box.encrypt(x) for name, x in plain.items()}
    keys = [secret[name] for name in by]
    found = box.decrypt(sort_rows(box._runtime, keys, list(secret.values()), list(by.values())))
    for ours, theirs in zip(found, plain.values(), strict=True):
        assert ours.dtype == theirs.dtype
        assert ours.tobytes() == theirs[order.index].tobytes()


@pytest.mark.parametrize("reverse", [False, True])
def test_scans_stay_in_their_segments(box, rows, reverse):
    random, step = np.random.default_rng(0), -1 if reverse else 1
    key = np.sort(random.choice([*range(9), np.nan], rows))
    x = np.where(random.random(rows) < 0.002, np.nan, random.normal(size=rows))
    columns = [x, x.astype(np.float32), table(rows)["long"] // 2**12]
    starts = segment_starts(box._runtime, [box.encrypt(key)], reverse)
    kinds = {"sum": np.cumsum, "min": np.minimum.accumulate, "max": np.maximum.accumulate}
    kinds["first"] = lambda part: part[:1].repeat(len(part))
    scans = [(kind, column) for kind in kinds for column in columns]
    secret = [(kind, box.encrypt(column)) for kind, column in scans]
    found = box.decrypt(segment_scans(box._runtime, starts, secret, reverse))
    firsts = ~pd.Series(key[::step]).duplicated().to_numpy()
    np.testing.assert_array_equal(box.decrypt(starts)[::step], firsts)
    for ours, (kind, column) in zip(found, scans, strict=True):
        parts = np.split(column[::step], np.flatnonzero(firsts)[1:])
        theirs = np.concatenate(list(map(kinds[kind], parts)))
        assert ours.dtype == column.dtype
        np.testing.assert_allclose(ours[::step], theirs, atol=1e-4)


def test_compaction_keeps_the_order(box):
    keep = table(99)["flag"]
    (found,) = compact(box._runtime, box.encrypt(keep), [box.encrypt(np.arange(99))])
    np.testing.assert_array_equal(box.decrypt(found), np.argsort(~keep, kind="stable"))


@pytest.mark.parametrize(("share", "count_left"), [(1, True), (0.02, False)])
def test_each_row_matches_the_first_usable_row_with_its_key(box, rows, share, count_left):
    random, sides = np.random.default_rng(1), []
    for count in rows, int(rows * share) + 1:
        keys = np.iinfo(np.int64).max - random.integers(0, int(rows * share) + 1, count) ** 3
        sides.append(pd.DataFrame({"key": keys, "usable": random.random(count) < 0.8}))
    left, right = (Side([box.encrypt(x.key.values)], box.encrypt(x.usable.values)) for x in sides)
    numbers = box.encrypt(np.arange(len(sides[1])))
    found = match(box._runtime, left, right, [numbers], count_left)
    kept = [side.key[side.usable] for side in sides]
    first = kept[1].drop_duplicates()
    expected = sides[0].key.map(pd.Series(first.index, first.values)).where(sides[0].usable)
    hits, (values,) = box.decrypt([found.found, found.columns])
    np.testing.assert_array_equal(np.where(hits, values, np.nan), expected)
    assert box.decrypt(found.right_duplicates) == kept[1].duplicated().sum()
    assert not count_left or box.decrypt(found.left_duplicates) == kept[0].duplicated().sum()


def test_a_table_larger_than_the_enclave_is_sorted(cramped, small):
    loaded, names = cramped.load(small), ["row", "town", "flag", "label"]
    found = sort_rows(small._runtime, [loaded["town"]], [loaded[name] for name in names])
    opened = cramped.exported(small, **dict(zip(names, found, strict=True)))
    for name in names:
        np.testing.assert_array_equal(
            opened[name], COLUMNS[name][COLUMNS["town"].argsort(kind="stable")]
        )


@pytest.mark.parametrize(
    "error", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space")], ids=repr
)
def test_a_sort_that_fails_frees_its_files_and_memory(cramped, small, monkeypatch, error):
    loaded, write, calls = cramped.load(small), source.write_all, iter(range(12))

    def failing(file, data):
        if next(calls, None) is None:
            raise error
        write(file, data)

    def state():
        small._session._free_leftovers()  # The cached programs.
        assert loaded.budget
        with cramped.connect() as other:
            session = other._runtime.session
            held = session.call(ReserveRequest(-1, 0)).others
        return held, len(os.listdir("/dev/fd"))

    before = state()
    monkeypatch.setattr(source, "write_all", failing)
    with pytest.raises(type(error)) as caught:  # This keeps the traceback, as a notebook does.
        sort_rows(small._runtime, [loaded["row"]], [loaded["x"]])
    assert state() == before
    assert caught.value is error
