"""Windows over a series are made a batch at a time, however they are written."""

import tracemalloc

import keras
import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from streamed import LABEL, MEMORY, ROWS, X
from support import record_requests
from twins import compiled

import glovebox as gb
from glovebox.core.secret import type_of
from glovebox.rows.feed import Feed
from glovebox.rows.rowwise import RowWise

STEPS = 6
ORDER = np.random.default_rng(0).permutation(ROWS - STEPS + 1)


def in_keras_order(x, steps=STEPS):
    return sliding_window_view(x, steps, axis=0).mT


def shifted(x, stop):
    return [x[step : stop + step] for step in range(STEPS)]


# Each works on an array and on a Secret.
IDIOMS = {
    "NumPy's order": lambda x: sliding_window_view(x, STEPS, axis=0),
    "swapped": lambda x: sliding_window_view(x, STEPS, 0).swapaxes(1, 2),
    "of both axes": lambda x: sliding_window_view(x, (STEPS, 48))[:, 0],
    "of one column": lambda x: sliding_window_view(x[:, 3], 300)[..., None],
    "of one step": lambda x: in_keras_order(x, 1),
    "of a part, scaled": lambda x: in_keras_order(x[100:-7] * 2 + x[0]),
    "backwards": lambda x: in_keras_order(x[::-1]),
    "with a stride and a gap": lambda x: in_keras_order(x, 13)[::5, ::3],
    "chosen": lambda x: in_keras_order(x)[ORDER],
    "of chosen rows": lambda x: in_keras_order(x[ORDER]),
    "of windows": lambda x: sliding_window_view(sliding_window_view(x[:, :9], 3, 0), 4, 0),
    "less their last step": lambda x: in_keras_order(x) - x[STEPS - 1 :, None],
    "flattened": lambda x: in_keras_order(x).reshape(-1, STEPS * 48),
    "an index": lambda x: x[np.arange(ROWS - STEPS)[:, None] + np.arange(STEPS)],
    "an index with an edge": lambda x: x[(np.arange(ROWS)[:, None] - np.arange(4)).clip(0), :9],
    "shifted slices": lambda x: np.stack(shifted(x, ROWS - STEPS + 1), 1),
    "shifted slices, last": lambda x: np.stack(shifted(x, ROWS - 9), -1),
    "many shifted slices": lambda x: np.stack([x[i : i - 600, 0] for i in range(0, 600, 2)], 1),
    "stacked windows": lambda x: np.stack([x[i : i + 40] for i in range(0, ROWS - 40, 30)]),
}


@pytest.fixture(scope="module", params=["streamed", "resident"])
def series(request, cramped, box):
    if request.param == "resident":
        yield box, box.load(cramped.sealed, key=cramped.owner.key)
    else:
        with cramped.connect() as small:
            yield small, cramped.load(small, open=True)


@pytest.mark.parametrize("idiom", IDIOMS.values(), ids=IDIOMS)
def test_any_batch_holds_numpys_windows(series, idiom):
    box, table = series
    windows, expected = idiom(table["x"]), idiom(X)
    assert windows.shape == expected.shape
    plan = RowWise([windows])
    made_whole = [*plan.shared, *(leaf.value for leaf in plan.leaves)]
    assert max(type_of(value).nbytes for value in made_whole) <= X.nbytes
    positions = np.array([len(expected) - 1, 0, 1, 500, 499, 77])
    (batch,) = Feed(box._runtime, plan).open(positions).take(0, (2, 3))
    found = box.decrypt(box._runtime.stored(batch))
    np.testing.assert_allclose(found, expected[positions.reshape(2, 3)], atol=1e-6, strict=True)


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_stacked_slices_keep_their_own_gradients(box, axis):
    x = box.encrypt(X[:9, :2])
    parts = shifted(x, 4)
    weights = np.arange(48, dtype=np.float32).reshape(np.stack(shifted(X[:, :2], 4), axis).shape)
    stacked = gb.stack(parts, axis)
    np.testing.assert_array_equal(box.decrypt(stacked), np.stack(shifted(X[:, :2], 4), axis))
    found, of_part = box.decrypt(gb.grad(gb.sum(stacked * weights), [x, parts[2]]))
    expected = np.zeros((9, 2))
    for step in range(STEPS):
        expected[step : step + 4] += weights.take(step, axis)
    np.testing.assert_array_equal(found, expected)
    np.testing.assert_array_equal(of_part, weights.take(2, axis))


def test_slices_that_are_not_evenly_shifted_are_stacked_as_they_are(box):
    def stacks(x, y):
        uneven, other = [x[0:4], x[1:5], x[3:7]], [x[0:4], y[1:5]]
        return [np.stack(p, 1) for p in (uneven, other, [x[0:4, 0], x[1:5, 1]], [x[2:6], x[1:5]])]

    found = box.decrypt(stacks(box.encrypt(X[:9]), box.encrypt(X[9:18])))
    for ours, theirs in zip(found, stacks(X[:9], X[9:18]), strict=True):
        np.testing.assert_array_equal(ours, theirs)


def forecaster():
    return keras.Sequential(
        [keras.Input((STEPS, 48)), keras.layers.Flatten(), keras.layers.Dense(1)]
    )


def test_a_forecaster_learns_from_windows_of_a_streamed_table_as_in_keras(cramped, small):
    table = cramped.load(small, open=True)
    x, y = gb.sliding_window_view(table["x"][:-1], STEPS, axis=0).mT, table["x"][STEPS:, 0]
    assert type_of(x).nbytes > 6 * MEMORY
    plain_x, plain_y = in_keras_order(X[:-1]), X[STEPS:, 0]
    options = {"batch_size": 64, "verbose": 0}
    plain = compiled(forecaster, run_eagerly=False)
    expected = plain.fit(plain_x, plain_y, shuffle=False, validation_split=0.1, **options)
    net = gb.keras.SecretModel(compiled(forecaster), small)
    found = net.fit(x, y, shuffle=False, validation_split=0.1, **options)
    np.testing.assert_allclose(found.history["val_loss"], expected.history["val_loss"], 1e-4)
    kernel, bias = plain.get_weights()
    np.testing.assert_allclose(net.to_keras().get_weights()[0], kernel, atol=1e-4)
    opened = cramped.exported(small, score=net.predict(x, **options), some=x[:, :, :8])
    scores = plain_x.reshape(len(x), -1) @ kernel + bias
    np.testing.assert_allclose(opened["score"], scores, atol=1e-4)
    np.testing.assert_array_equal(opened["some"], plain_x[:, :, :8])


@pytest.mark.parametrize("chosen", [slice(None), ORDER[:5000]], ids=["all", "some"])
def test_a_shuffled_epoch_has_each_window_once_with_its_target(series, chosen):
    box, table = series
    rows = gb.sliding_window_view(table["row"], STEPS)[chosen]
    secrets = [rows, in_keras_order(table["x"])[chosen][:, -1, 0], table["label"][5:][chosen]]
    feed = Feed(box._runtime, RowWise(secrets))
    chunks = [box.decrypt([*map(box._runtime.stored, c)]) for c in feed.chunks(feed.shuffled(32))]
    windows, last, label = map(np.concatenate, zip(*chunks, strict=True))
    starts = windows[:, 0]
    np.testing.assert_array_equal(np.sort(starts), np.sort(np.arange(ROWS - 5)[chosen]))
    np.testing.assert_array_equal(windows, starts[:, None] + np.arange(STEPS))
    np.testing.assert_array_equal(last, X[starts + 5, 0])
    np.testing.assert_array_equal(label, LABEL[starts + 5])
    assert set(label[:64]) == set(LABEL)


def test_a_row_is_fetched_once_for_all_the_windows_that_hold_it(cramped, small, monkeypatch):
    x = cramped.load(small, open=True)["x"]
    requests = record_requests(small, monkeypatch)
    means = small.decrypt(gb.sliding_window_view(x, 10, axis=0).mean((1, 2)))
    np.testing.assert_allclose(means, np.convolve(X.mean(1), np.ones(10) / 10, "valid"), atol=1e-6)
    assert sum(r["rows"] for r in requests if r["type"] == "fetch") < 1.1 * ROWS


@pytest.mark.parametrize("name", ["swapped", "backwards", "an index", "with a stride and a gap"])
def test_a_shuffle_reads_few_rows_twice_and_stays_in_its_room(cramped, small, monkeypatch, name):
    feed = Feed(small._runtime, RowWise([IDIOMS[name](cramped.load(small)["x"])]))
    requests = record_requests(small, monkeypatch)
    for positions in feed.shuffled(32):
        feed.open(positions)
    fetched = [r["rows"] for r in requests if r["type"] == "fetch"]
    assert max(fetched) * X[0].nbytes <= feed.sizes.window
    assert sum(fetched) < 1.3 * ROWS
    assert len(fetched) < 3 * X.nbytes / feed.sizes.window


def test_the_host_holds_no_row_number_for_each_step_of_each_window(box):
    windows = gb.sliding_window_view(box.encrypt(np.arange(200_000.0)), 1000)
    tracemalloc.start()
    try:
        feed = Feed(box._runtime, RowWise([windows]))
        (positions,) = feed.shuffled(8)
        (batch,) = feed.open(positions).take(0, (8,))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 8 << 20
    found = box.decrypt(box._runtime.stored(batch))
    np.testing.assert_array_equal(found, positions[:8, None] + np.arange(1000))


def test_windows_of_categories_are_still_categories(owner, box):
    names = np.array(["rain", "sun", "fog", "sun", "sun", "rain"])
    windows = gb.sliding_window_view(owner.lend({"sky": names}, box)["sky"], 3)
    box.export({"sky": windows}, path := owner.path())
    np.testing.assert_array_equal(owner.open(path)["sky"], sliding_window_view(names, 3))
    with pytest.raises(gb.ShapeError, match="3 categories"):
        gb.nn.embedding_lookup(np.eye(2), windows)


@pytest.mark.parametrize("name", ["swapped", "an index", "shifted slices"])
def test_a_private_run_refuses_windows(cramped, box, name):
    x = IDIOMS[name](box.load(cramped.sealed, key=cramped.owner.key)["x"])
    net = gb.keras.SecretModel(compiled(forecaster), box)
    with pytest.raises(gb.PolicyError, match="mixes the rows"):
        net.fit(x, x[:, 0, 0], privacy=gb.Privacy(1, 1e-6, 1), verbose=0)


def test_windows_within_a_row_mix_no_rows(cramped, box):
    x = box.load(cramped.sealed, key=cramped.owner.key)["x"]
    plan = RowWise([gb.sliding_window_view(x, 5, axis=1)], through_computed=True)
    assert plan.of_one_table().columns == [0]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [((3,), "axis=0"), ((10, 0), "1 to 9 entries"), ((0, 0), "not 0"), ((2.5, 0), "plain integer")],
)
def test_mistakes_are_named(box, arguments, cause):
    with pytest.raises(gb.ShapeError, match=cause):
        gb.sliding_window_view(box.encrypt(X[:9]), *arguments)


def test_idioms_that_need_plain_values_name_the_remedy(box):
    x = box.encrypt(X[:20])
    with pytest.raises(gb.UnsupportedError, match=r"gb\.sliding_window_view"):
        keras.utils.timeseries_dataset_from_array(x[:-3], x[3:], 3)
    with pytest.raises(gb.UnsupportedError, match=r"gb\.stack"):
        np.array([x[i : i + 3] for i in range(5)])


def test_a_scorer_refuses_windows(cramped, box):
    x = in_keras_order(box.load(cramped.sealed, key=cramped.owner.key)["x"])
    with pytest.raises(gb.UnsupportedError, match="window"):
        gb.keras.SecretModel(compiled(forecaster), box).export_scorer(x, cramped.owner.path())
