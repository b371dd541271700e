"""Aggregates over a table that is larger than its enclave, against NumPy."""

import numpy as np
import pytest
from streamed import CLASSES, LABEL, X, split_rows
from support import record_requests

import glovebox as gb
from glovebox.host import runtime_of
from glovebox.rows.aggregate import Aggregate, aggregate


def mean_by_group(values, groups):
    """Its partial result is a dict."""

    def partial(values, groups):
        members = gb.one_hot(groups, CLASSES).astype(float)
        return {"sum": members.T @ values, "count": members.sum(0)}

    return Aggregate(
        [values, groups],
        partial,
        combine=lambda a, b: {name: a[name] + b[name] for name in a},
        finish=lambda total: total["sum"] / total["count"][:, None],
    )


def spread(values):
    """Its partial result is a pair, each half with its own way to combine."""
    return Aggregate(
        [values],
        partial=lambda rows: (rows.min(), rows.max()),
        combine=lambda a, b: (gb.minimum(a[0], b[0]), gb.maximum(a[1], b[1])),
        finish=lambda total: total[1] - total[0],
    )


def test_several_aggregates_take_one_pass(cramped, small, monkeypatch):
    table = cramped.load(small, open=True)
    requests = record_requests(small, monkeypatch)
    both = [mean_by_group(table["x"] * 2, table["label"]), spread(table["x"][:, 3])]
    means, width = small.decrypt(aggregate(runtime_of(small), both))
    expected = [2 * X[group == LABEL].mean(0, dtype=float) for group in range(CLASSES)]
    np.testing.assert_allclose(means, expected, 1e-9, 1e-12)
    assert width == np.ptp(X[:, 3])
    windows = [request["rows"] for request in requests if request["type"] == "fetch"]
    assert len(windows) > 1
    assert sum(windows) == len(X)


def test_it_takes_the_rows_of_a_part_and_no_others(cramped, small):
    part, _ = cramped.load(small, open=True).split(0.3, seed=1)
    (means,) = aggregate(runtime_of(small), [mean_by_group(part["x"], part["label"])])
    rows, _ = split_rows(0.3, 1)
    expected = [X[rows][LABEL[rows] == group].mean(0, dtype=float) for group in range(CLASSES)]
    np.testing.assert_allclose(small.decrypt(means), expected, 1e-9, 1e-12)


def test_the_answer_keeps_the_label_of_the_rows(cramped, small):
    (width,) = aggregate(runtime_of(small), [spread(cramped.load(small)["x"])])
    with pytest.raises(gb.PolicyError):
        small.decrypt(width)
    assert cramped.exported(small, width=width)["width"] == np.ptp(X)


def test_inputs_with_different_rows_are_refused(box):
    values = box.encrypt(X[:10])
    with pytest.raises(gb.ShapeError, match="the same rows"):
        aggregate(runtime_of(box), [spread(values), spread(values[:5])])
