"""Edges and binned rows, against NumPy and pandas."""

import numpy as np
import pandas as pd
import pytest
from streamed import TOWN, X

import glovebox as gb
from glovebox.errors import TableError
from glovebox.trees import sample
from glovebox.trees.bins import GAP, find_bins
from glovebox.trees.inputs import read_examples, read_features, runtime_among

LARGEST = np.finfo(np.float32).max


def bins_of(x, max_bins=64, ranges=None, y=None, weights=None):
    features = read_features(x)
    y = np.zeros(features.rows) if y is None else y
    return find_bins(read_examples(features, y, weights, None), max_bins, ranges)


def unpacked(words, columns):
    cells = np.ascontiguousarray(words).view(np.uint8)
    assert not cells[:, columns:].any()
    return cells[:, :columns].astype(int)


def binned(box, bins, x, names=None):
    features = read_features(x, names, runtime_among(bins.edges))
    return unpacked(box.decrypt(bins.apply(features)), features.width)


def searched(edges, x):
    """What XGBoost's comparisons give."""
    x = x.clip(-LARGEST, LARGEST).astype(np.float32)
    found = [np.searchsorted(own, column, "right") for own, column in zip(edges, x.T, strict=True)]
    return np.where(np.isnan(x), GAP, 1 + np.array(found).T)


def cut(box, values, max_bins=64):
    """The bin of each value of one column."""
    x = box.encrypt(values[:, None])
    return binned(box, bins_of(x, max_bins), x)[:, 0]


def ranks(values):
    return np.unique(values, return_inverse=True)[1] + 1


@pytest.mark.parametrize("max_bins", [3, 64, 256])
def test_bins_hold_equal_numbers_of_rows_and_follow_the_edges(box, max_bins):
    random = np.random.default_rng(0)
    x = random.lognormal(size=(max_bins - 1) * 20 * 5).reshape(-1, 5) * [1, -1, 1e-20, 1e20, 1]
    x = np.concatenate([x, np.full((100, 5), np.nan)])
    bins = bins_of(box.encrypt(x), max_bins)
    edges = box.decrypt(bins.edges)
    assert edges.dtype == np.float32
    assert edges.shape == (5, max_bins - 2)
    assert not box.decrypt(bins.origins).any()
    for column in binned(box, bins, x).T:
        counts = np.bincount(column)
        assert counts[GAP] == 100
        assert len(counts) == max_bins
        assert (counts[1:] == 20).all()
    below = np.nextafter(edges.T, np.float32(-np.inf))
    new = np.concatenate([x, edges.T, below, np.outer([np.inf, -np.inf, 1e300, 0], np.ones(5))])
    np.testing.assert_array_equal(binned(box, bins, new), searched(edges, new))


@pytest.mark.parametrize(
    "values",
    [
        np.repeat(np.arange(63), np.arange(1, 64) ** 2 // 50 + 1),
        np.array([True, False, True]),
        np.array([5, -3, 5, 2**31 - 1], np.int32),
        np.array([-np.inf, -1, 0, -0.0, 1, np.inf], np.float32),
        np.array([1, np.nextafter(np.float32(1), np.float32(2))], np.float32),
        1_700_000_000_000 + np.array([0, 1, 1, 2, 50]),
        np.full(9, 2.5),
        np.array([7.0]),
    ],
)
def test_few_distinct_values_get_a_bin_each(box, values):
    np.testing.assert_array_equal(cut(box, values), ranks(values))


def test_a_dominant_value_has_one_bin_to_itself_and_the_rest_share_the_others(box):
    random = np.random.default_rng(1)
    values = np.concatenate([np.zeros(11_500), random.normal(size=1000)])
    found = cut(box, values)
    assert (found == found[0]).sum() == 11_500
    others = np.delete(np.bincount(found), [GAP, found[0]])
    assert len(others) == 62
    assert others.max() <= 18


def test_many_frequent_values_leave_a_long_tail_its_share_of_bins(box):
    frequent = np.repeat(np.arange(40), 100)
    values = np.concatenate([frequent, np.arange(40) + 0.5, np.linspace(50, 99, 2000)])
    found = cut(box, values)
    assert len(np.unique(found[:4000])) == 40
    assert len(np.unique(found[-2000:])) >= 22


def test_a_column_of_gaps_has_no_edges(box):
    x = box.encrypt(np.full((10, 2), np.nan))
    bins = bins_of(x)
    assert np.isposinf(box.decrypt(bins.edges)).all()
    assert binned(box, bins, np.array([[np.nan, np.inf]])).tolist() == [[GAP, 1]]


def test_only_a_column_that_float32_would_merge_gets_an_origin(box, owner):
    start, seconds = np.datetime64("2024-03-01T12:00:00"), np.arange(630)
    frame = pd.DataFrame(
        {
            "minutes": start + seconds,
            "bursts": start + seconds // 10 + seconds // 320 * 7 * 86400,
            "years": start + seconds * 100_003,
            "small": 100_000 + seconds % 5,
            "noisy": np.resize([0.1 + 0.2, 0.3, 0.3, 0.5], 630),
        }
    )
    table = owner.lend(frame, box)
    bins = bins_of(table)
    assert (box.decrypt(bins.origins) != 0).tolist() == [True, True, False, False, False]
    found = binned(box, bins, table)
    for column in found[:, :3].T:
        assert np.bincount(column)[1:].tolist() == [10] * 63
    np.testing.assert_array_equal(binned(box, bins, frame), found)


def test_rows_that_do_not_count_move_no_edge(box, owner):
    random = np.random.default_rng(2)
    x, kind = random.normal(size=900), random.integers(0, 4, 900)
    table = owner.lend({"x": np.where(kind > 0, 100 + x, x), "kind": kind}, box)
    kept = table[table["kind"] != 1].drop(columns=["kind"])
    bins = bins_of(kept, y=np.where(kind == 2, np.nan, 1), weights=kind != 3)
    alone = bins_of(box.encrypt(x[kind == 0]))
    np.testing.assert_array_equal(*box.decrypt([bins.edges, alone.edges]))


@pytest.mark.parametrize(
    ("keep", "tolerance"),
    [
        (None, 0.001),
        # A slot has 3 or 4 rivals, and 3.39 on average.
        (lambda row: row >= 0, (4 / 3.39 - 1) / 7),
        (lambda row: row % 256 == 0, 0.002),
        (lambda row: (row > 150_000) & (row < 150_700), 0.002),
    ],
)
def test_a_sample_of_a_large_sorted_table_is_even(box, keep, tolerance):
    row = np.arange(200_000)
    x = box.encrypt(row[:, None].astype(np.float32))
    kept = row if keep is None else row[keep(row)]
    edges = box.decrypt(bins_of(x, 8, weights=keep and keep(row)).edges)[0]
    shares = np.bincount(np.searchsorted(edges, kept, "right")) / len(kept)
    np.testing.assert_allclose(shares, 1 / 7, atol=tolerance)


def test_a_streamed_table_gets_the_bins_of_a_resident_one(box, cramped, small, monkeypatch):
    monkeypatch.setattr(sample, "SAMPLE_ROWS", 3**8)
    found, resident = [], box.load(cramped.sealed, key=cramped.owner.key)
    for enclave, table in ((box, resident), (small, cramped.load(small, open=True))):
        rows = table.assign(x=table["x"][:, :11])[table["flag"]].loc[:, ["x", "town"]]
        bins = bins_of(rows, 16)
        words = cramped.exported(enclave, words=bins.apply(read_features(rows)))["words"]
        found.append([*enclave.decrypt([bins.edges, bins.categories[11].bins]), words])
    for resident, streamed in zip(*found, strict=True):
        np.testing.assert_array_equal(streamed, resident)
    edges, towns, words = found[1]
    expected = np.column_stack([searched(edges[:11], X[:, :11]), towns[TOWN]])
    np.testing.assert_array_equal(unpacked(words, 12), expected)


JOBS = np.array(["nurse", "clerk", "welder", None, "actor", "clerk"])


@pytest.mark.parametrize("publish", [(), ("train",), ("train", "new")])
def test_categories_of_another_table_are_matched_by_name(box, owner, publish):
    frames = {
        "train": pd.DataFrame({"job": JOBS, "age": np.arange(6)}),
        "new": pd.DataFrame({"age": 3, "job": ["welder", "baker", None, "nurse", "clerk"]}),
    }
    train, new = (
        box.load(owner.seal(frame, publish=["job"] * (name in publish)), key=owner.key)
        for name, frame in frames.items()
    )
    bins, names = bins_of(train), ("job", "age")
    assert bins.categorical.tolist() == [True, False]
    nurse, clerk, welder, gap, actor, clerk_again = binned(box, bins, train)[:, 0]
    assert (gap, clerk_again) == (GAP, clerk)
    assert len({GAP, nurse, clerk, welder, actor}) == 5
    assert max(nurse, clerk, welder, actor) < bins.sizes(read_features(train))[0]
    expected = [[job, 4] for job in (welder, GAP, GAP, nurse, clerk)]
    assert binned(box, bins, new, names).tolist() == expected
    assert binned(box, bins, frames["new"], names).tolist() == expected
    assert binned(box, bins, new.assign(job=None), names)[:, 0].tolist() == [GAP] * 5


def test_an_unseen_code_is_a_gap(box, owner):
    first = owner.seal({"job": ["a", "b", "c"]})
    second = owner.seal({"job": ["c", "new", "a"]}, like=first)
    train, new = (box.load(path, key=owner.key) for path in (first, second))
    assert binned(box, bins_of(train), new)[:, 0].tolist() == [3, GAP, 1]


def test_plain_numbers_find_the_categories_that_they_name(box, owner):
    table = box.load(owner.seal({"zip": [10, 20, 30]}, categorical=["zip"]), key=owner.key)
    new = pd.DataFrame({"zip": [30, np.nan, 10, 11]})
    assert binned(box, bins_of(table), new)[:, 0].tolist() == [3, GAP, 1, GAP]


def test_the_most_frequent_categories_of_the_kept_rows_get_the_bins(box, owner):
    sizes = np.random.default_rng(3).permutation(30) + 1
    town = pd.Series([*np.repeat([f"town {n}" for n in range(30)], sizes), *[None] * 99])
    favourite = town.value_counts().index[0]
    table = owner.lend(pd.DataFrame({"town": town, "n": 1.5}), box)
    found = binned(box, bins_of(table[table["town"] != favourite], 8), table)[:, 0]
    bins = {name: place + 1 for place, name in enumerate(town.value_counts().index[1:8])}
    np.testing.assert_array_equal(found, town.map(bins).fillna(GAP))


def test_a_join_s_columns_are_binned_with_its_gaps(box, owner):
    left = owner.lend({"key": [1, 2, 3, 4], "x": [0.5, 0.1, 0.3, 0.2]}, box)
    right = owner.lend({"key": [4, 2, 9], "job": ["b", "a", "c"], "n": [7, 5, 6]}, box)
    both = left.merge(right, on="key", how="left").sort_values("key").drop(columns=["key"])
    found = binned(box, bins_of(both), both)
    assert found.T.tolist() == [[4, 1, 3, 2], [GAP, 1, GAP, 2], [GAP, 1, GAP, 2]]


def test_public_ranges_give_even_bins(box, owner):
    columns = {"n": np.arange(1, 5), "x": [0.0, 2.4, 2.5, 9], "t": 1.7e9 + np.arange(4.0)}
    ranges = {"n": (1, 4), "x": (0, 10), "t": (1.7e9, 1.7e9 + 4)}
    table = box.load(owner.seal(columns, range=ranges), key=owner.key)
    bins = bins_of(table, 5, "schema")
    assert box.decrypt(bins.edges).tolist() == [[2, 3, 4], [2.5, 5, 7.5], [1, 2, 3]]
    assert binned(box, bins, table).T.tolist() == [[1, 2, 3, 4], [1, 1, 2, 4], [1, 2, 3, 4]]
    mixed = box.decrypt(bins_of(table, 5, {"x": (0, 4)}).edges)
    assert mixed[:2].tolist() == [[1.5, 2.5, 3.5], [1, 2, 3]]
    with pytest.raises(TableError, match="declared no range for 'm'"):
        bins_of(table.assign(m=table["n"] * 2), 5, "schema")


def test_columns_of_another_kind_or_number_are_refused(box, owner):
    table = owner.lend({"job": ["a", "b"], "n": [1, 2]}, box)
    bins = bins_of(table)
    with pytest.raises(TableError, match=r"'job' holds numbers, and .* fitted on categories"):
        binned(box, bins, table.assign(job=table["n"]))
    with pytest.raises(TableError, match=r"'n' holds categories, and .* fitted on numbers"):
        binned(box, bins, table.assign(n=table["job"]))
    with pytest.raises(gb.ShapeError, match="fitted on 2 columns, and these rows have 3"):
        binned(box, bins, np.zeros((2, 3)))


def test_a_matrix_that_was_encoded_otherwise_gets_a_warning(box, owner):
    first, second = (owner.lend({"a": [1.0, n], "b": [3.0, 4]}, box) for n in (2, 9))
    bins = bins_of(first.features(["a", "b"]))
    with pytest.warns(UserWarning, match="not scaled alike"):
        binned(box, bins, second.features(["a", "b"]))
    with pytest.warns(UserWarning, match="in another order"):
        binned(box, bins, first.features(["b", "a"]))
    with pytest.warns(UserWarning, match="in another order"):
        binned(box, bins_of(first[["b", "a"]]), first)
