"""Secrets with a row mask, against NumPy on the kept rows. The dropped rows hold NaN."""

import numpy as np
import pytest
from streamed import LABEL
from streamed import X as STREAMED

import glovebox as gb
from glovebox.ops.masks import mask_of, masked, unmasked

RANDOM = np.random.default_rng(0)
KEEP = np.array([0, 1, 1, 0, 1, 0, 1, 1, 0], bool)
X = np.where(KEEP[:, None], RANDOM.uniform(0.5, 2, (9, 3)), np.nan)
W, IDS = RANDOM.uniform(0.5, 1, (3, 2)), RANDOM.integers(0, 3, (9, 2))

AS_NUMPY = {
    "elementwise": lambda x: np.where(x > 1, np.log(x), -x) + x[:, :1],
    "along the columns": lambda x: np.sort(x, 1).cumsum(1) / x.sum(1, keepdims=True),
    "a layer": lambda x: x @ W,
    "transposed": lambda x: (x.T * 2)[1:],
    "flattened": lambda x: x.reshape(-1),
    "side by side": lambda x: np.concatenate([x, np.stack([x[:, 0], x[:, 2]], 1)], 1),
    "one below the other": lambda x: np.concatenate([x, np.ones((2, 3)), 2 * x]),
    "reversed": lambda x: x[::-1],
    "sum": lambda x: [x.sum(), x.sum(0), x.T.sum(1, keepdims=True), (x > 1).sum(0)],
    "mean": lambda x: [x.mean(), x.mean(0), x.reshape(-1).mean(), x.astype("int64").mean(0)],
    "spread": lambda x: [x.var(0), x.std(), x.std(0, ddof=1), x.T.var(1, ddof=2)],
    "extremes": lambda x: [x.min(0), (-x).max(), (x * 9).astype("int32").min(), (x > 9).max()],
    "truth": lambda x: [np.all(x > 0), np.any(x != x), (x > 0).min(0)],
    "prod": lambda x: [x.prod(0), x.prod(), x.prod(1)],
    "cumsum": lambda x: [x.cumsum(0), x.cumsum()],
    "centred": lambda x: (x - x.mean(0)) / x.std(0),
    "products over rows": lambda x: [x.T @ x, x[:, 0] @ x, np.einsum("ni,nj->ij", x, x @ W)],
    "least squares": lambda x: np.linalg.solve(x.T @ x, x.T @ x[:, :1] ** 2),
}


@pytest.fixture
def x(box):
    return masked(box.encrypt(X), box.encrypt(KEEP))


def assert_same(found, expected):
    pairs = zip(found, expected, strict=True) if type(expected) is list else [(found, expected)]
    for ours, theirs in pairs:
        np.testing.assert_allclose(ours, theirs, rtol=1e-9, strict=True)


@pytest.mark.parametrize("function", AS_NUMPY.values(), ids=AS_NUMPY)
def test_it_is_numpy_on_the_kept_rows(box, x, function):
    assert_same(box.decrypt(function(x)), function(X[KEEP]))


def test_positions_count_all_rows(box, x):
    rows = np.array([8, 4, 4, 0, 1])
    assert_same(box.decrypt(x[2:7]), X[2:7][KEEP[2:7]])
    assert_same(box.decrypt([x[rows], x[box.encrypt(rows)]]), [X[[4, 4, 1]]] * 2)
    assert_same(box.decrypt(x[:1].sum(0)), np.zeros(3))
    assert_same(box.decrypt([x.argmax(0), x.argmin()]), [np.nanargmax(X, 0), np.nanargmin(X)])
    assert box.decrypt((x[:, 0] * -np.inf).argmax()) == 1
    within = np.take_along_axis(X, IDS, 1)[KEEP]
    assert_same(box.decrypt(gb.take_along_axis(x, IDS, 1)), within)


def test_a_filter_that_keeps_no_row(box):
    x = masked(box.encrypt(X[:, 0]), box.encrypt(KEEP) & False)
    found = box.decrypt([x.sum(), x.prod(), x @ x, x.argmax(), gb.any(x), gb.all(x)])
    assert found == [0, 1, 0, len(X), False, True]
    assert np.isnan(box.decrypt([x.mean(), x.var(), x.std(ddof=1), x.min(), x.max()])).all()
    assert box.decrypt(x.astype("int32").max()) == np.iinfo(np.int32).min
    assert box.decrypt(x.cumsum()).shape == (0,)


REFUSED = {
    "sort": lambda x: gb.sort(x, 0),
    "argsort": lambda x: gb.argsort(x[:, 0]),
    "one cell": lambda x: x[1, 1],
    "one row for all": lambda x: x - x[1],
    "windows": lambda x: gb.sliding_window_view(x, 2, axis=0),
    "pairs of rows": lambda x: x @ x.T,
    "rows cut up": lambda x: x.T.reshape(-1),
    "a square of rows": lambda x: gb.linalg.inv(x[:3]),
}


@pytest.mark.parametrize("function", REFUSED.values(), ids=REFUSED)
def test_what_cannot_skip_a_row_is_refused(x, function):
    with pytest.raises(gb.UnsupportedError, match=r"filtered table.*sort_values"):
        function(x)


def test_masks_pair_up_only_if_one_implies_the_other(box):
    a = box.encrypt(np.arange(9.0))
    wide, again, other = masked(a, a > 2), masked(a, a > 2), masked(a, a < 7)
    narrow = masked(wide, wide < 7)
    assert box.decrypt((wide + again + a).sum()) == 3 * sum(range(3, 9))
    assert box.decrypt([narrow @ wide, (other * narrow).sum()]) == [9 + 16 + 25 + 36] * 2
    assert box.decrypt(wide[[1, 5]] + again[[1, 5]]).tolist() == [10]
    for mixed in (lambda: wide + other, lambda: wide @ other, lambda: wide[1:] - wide[:-1]):
        with pytest.raises(gb.UnsupportedError, match="filtered differently"):
            mixed()


def test_computing_keeps_the_mask(box, x):
    for computed in box.compute([2 * x, gb.stop_gradient(2 * x)]):
        assert_same(box.decrypt(computed.mean(0)), 2 * X[KEEP].mean(0))
    assert_same(box.decrypt([mask_of(x), unmasked(x)]), [KEEP, X])
    assert mask_of(x.sum(0)) is None


LOSSES = {
    "mean": lambda x, w: gb.log(x @ w).mean(),
    "divided": lambda x, w: (w[:, 0] / x).sum() + (x ** w[:, 1]).var(),
    "extremes": lambda x, w: (x @ w).max(0).sum() * (x @ w).min(),
    "normalised": lambda x, w: gb.tanh((x @ w - (x @ w).mean(0)) / (x @ w).std(0))[:, 0].prod(),
    "scans": lambda x, w: gb.nn.softmax((x @ w).cumsum(0), 0)[::-1, 1].var(),
    "products": lambda x, w: (x.T @ gb.exp(x @ w)).sum(),
    "a lookup": lambda x, w: (w[(x[:, 0] > 1).astype("int32")] * x[:, :2]).mean(),
    "second order": lambda x, w: gb.square(gb.grad(gb.exp(x @ w).mean(), w)).sum(),
}


@pytest.mark.parametrize("loss", LOSSES.values(), ids=LOSSES)
def test_gradients_are_those_of_the_kept_rows(box, x, loss):
    w, kept = box.encrypt(W), box.encrypt(X[KEEP])
    found, expected = (box.decrypt(gb.grad(loss(rows, w), [rows, w])) for rows in (x, kept))
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-8, atol=1e-12, equal_nan=False)


def test_a_gradient_skips_rows_that_were_dropped_after_the_weights_were_used(box):
    w, keep = box.encrypt(W), box.encrypt(KEEP)
    late = gb.grad(masked(gb.exp(box.encrypt(X) @ w), keep).mean(), w)
    expected = gb.grad(gb.exp(box.encrypt(X[KEEP]) @ w).mean(), w)
    assert_same(*box.decrypt([late, expected]))

    y = box.encrypt(np.nan_to_num(X, nan=1)) @ w
    both = gb.grad(masked(y, keep).sum() + masked(y, ~keep).sum() + y.sum(), w)
    assert_same(*box.decrypt([both, gb.grad(2 * y.sum(), w)]))


def test_reductions_stream(cramped, small):
    table = cramped.load(small, open=True)
    x, kept = masked(table["x"], table["label"] == 2), STREAMED[LABEL == 2].astype(float)
    found = small.decrypt([x.mean(0), x.std(0), x.max(0), x.T @ x / 1000])
    expected = [kept.mean(0), kept.std(0), kept.max(0), kept.T @ kept / 1000]
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5)
    best = np.where(LABEL[:, None] == 2, STREAMED, -np.inf).argmax(0)
    assert small.decrypt(x.argmax(0)).tolist() == best.tolist()
