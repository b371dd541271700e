"""A shared result is as near to the exact one as docs/workers.md says, or it is NaN."""

import itertools

import keras
import numpy as np
import pytest
from crew import error, keys, normal, rounded_product, serving
from scipy.special import erf, softmax

import glovebox as gb
from glovebox.enclave.shares import numpy_passes, outliers, passes

TILE = 256  # That of `crew.serving`.
WITHOUT_CORE = "import sys; sys.modules['glovebox._native'] = None\n"


def raised(x):
    """The magnitudes, each that is not 0 raised to its typical size."""
    logs = np.ma.log(np.abs(np.float64(x)))
    typical = np.ma.exp(logs.mean(1, keepdims=True) + logs.mean(0) - logs.mean())
    return np.maximum(np.abs(x), typical.filled(0)) * (x != 0)


def in_tiles(x, tile):
    def parts(x, axis):
        step = -(-x.shape[axis] // -(-x.shape[axis] // tile))
        return np.split(x, range(step, x.shape[axis], step), axis)

    return np.block([[raised(part) for part in parts(band, 1)] for band in parts(x, 0)])


def beyond_the_bounds(found, a, b, tile=4096):
    """How many finite results break the worst-case bound, and how many the statistical one."""
    exact, left, right = np.float64(a) @ b, in_tiles(a, tile), in_tiles(b, tile)
    off, spread = np.abs(found - exact), np.sqrt(left**2 @ right**2)
    assert not np.isinf(found).any()
    return np.sum(off > 0.03 * (left @ right)), np.sum(off > 0.02 * np.maximum(spread, abs(exact)))


def wild(random, rows, columns):
    """With some of: skew; wild rows, columns, blocks and entries; and patterns of zeros."""
    x = random.standard_normal((rows, columns))
    x = [x, x, np.abs(x), np.maximum(x, 0), 1 + x / 100, np.sign(x)][random.integers(6)]
    reach = random.choice([1, 3, 6])

    def scales(*shape):
        if random.random() < 0.5:
            return 10 ** random.uniform(-reach, reach, shape)
        return np.where(
            random.random(shape) < random.random(), 10 ** random.uniform(-reach, reach), 1
        )

    def blocks(values):
        down, across = (np.sort(random.integers(8, size=size)) for size in x.shape)
        return values[down][:, across]

    for chance, factor in [
        (0.3, lambda: scales(rows, 1)),
        (0.3, lambda: scales(columns)),
        (0.3, lambda: blocks(scales(8, 8))),
        (0.15, lambda: scales(rows, columns)),
        (0.3, lambda: random.random((rows, columns)) < 10 ** random.uniform(-2.3, 0)),
        (0.3, lambda: blocks(random.random((8, 8)) < 0.4)),
        (0.1, lambda: blocks(np.eye(8))),
        (0.1, lambda: np.tri(rows, columns)),
    ]:
        x = x * factor() if random.random() < chance else x
    return np.float32(np.clip(x, -1e15, 1e15) * (np.abs(x) > 1e-15))


def wild_products(count, inner):
    for seed in range(count):
        random = np.random.default_rng([seed, *inner])
        m, n, k = *random.integers(32, 90, 2), random.choice(inner)
        yield seed, wild(random, m, k), wild(random, k, n)


def wild_tiles():
    for seed, a, b in wild_products(100, [5, 67, 500, 1024, 4096]):
        left, right, out = np.random.default_rng(seed).choice(["C", "F"], 3)
        for parts in (2, 3):
            yield seed, rounded_product(a.copy(left), b.copy(right), parts, out), a, b


@pytest.mark.usefixtures("target")
def test_no_finite_result_is_further_off_than_the_docs_say():
    lost = []
    for seed, found, a, b in wild_tiles():
        assert beyond_the_bounds(found, a, b) == (0, 0), seed
        lost.append(np.isnan(found).mean())
    assert 0 < np.mean(lost) < 0.25


def test_that_test_fails_if_nothing_is_made_nan(monkeypatch):
    monkeypatch.setattr(passes, "kernels", numpy_passes)
    monkeypatch.setattr(numpy_passes, "_TOLERANCE", np.inf)
    with np.errstate(all="ignore"):
        failures = [beyond_the_bounds(*case)[0] > 0 for _, *case in wild_tiles()]
    assert np.mean(failures) > 0.1


@pytest.mark.usefixtures("target")
def test_the_core_and_numpy_find_the_same_bounds():
    """The core's typical sizes are up to 6% lower, which can only widen a bound."""
    for seed, a, _ in wild_products(40, [5, 67, 500]):
        weights = np.random.default_rng(seed).uniform(-0.1, 1, a.shape[1]).clip(0)
        local, other_peak = np.uint8(np.arange(len(weights)) % 9 == 4), (None, 3000.0)[seed % 2]
        scales, bounds = np.empty(len(a)), np.empty((5, len(a)))
        peak = numpy_passes.measure(a, False, weights.copy(), local, 3, other_peak, scales, bounds)
        for order in "CF":
            found = passes.measure(a.copy(order), weights.copy(), local, 3, other_peak)
            np.testing.assert_allclose(found[0], scales)
            np.testing.assert_allclose(found[2], peak)
            np.testing.assert_allclose(found[1][[0, 2, 3]], bounds[[0, 2, 3]])
            assert (found[1][[1, 4]] >= bounds[[1, 4]] * (1 - 1e-9)).all()
            np.testing.assert_allclose(found[1][4].sum(), bounds[4].sum(), 0.1)


@pytest.mark.usefixtures("target")
@pytest.mark.parametrize("k", [1, 8, 63, 64, 65, 511, 4096])
@pytest.mark.parametrize("zeros", [0, 0.3, 0.95, 1])
def test_the_largest_terms_and_the_smallest_that_are_not_zero_are_local(k, zeros):
    random, count = np.random.default_rng(k), min(64, k // 8)
    sizes = random.permutation(1.01 ** np.arange(k) * (np.arange(k) >= zeros * k))
    a = np.float32(random.choice([-1, 1], (19, k)) * sizes)
    b = np.float32(random.normal(size=(k, 1030)) / 1e10)
    start, ranked = min(np.sum(sizes == 0), k - count), np.sort(sizes)
    expected = [*ranked[start : start + count // 4], *ranked[k - count + count // 4 :]]
    for order in "CF":
        local = outliers.choose(a.copy(order), np.ones(k))
        chosen = np.flatnonzero(local)
        assert sorted(sizes[chosen]) == expected
        found = outliers.product(a.copy(order), b.copy(order), local, order == "F")
        exact = a[:, chosen].astype(float) @ b[chosen]
        np.testing.assert_allclose(found, exact, atol=1e-5 * np.abs(exact).max(), rtol=0)


@pytest.mark.usefixtures("target")
def test_finer_steps_for_a_peaked_row_overflow_nothing():
    for k, spread in itertools.product([64, 4096], [1, 2, 5, 11, 12, 13, 40]):
        a, b = np.full((2, k), 1e-5, np.float32), np.ones((k, 2), np.float32)
        a[:, : k // 8 if k == 64 else 48], a[:, -spread:], b[:, 1] = 2, 1, -1
        assert error(rounded_product(a, b), a @ b) < 1.5e-3


@pytest.mark.parametrize("patch", ["", WITHOUT_CORE], ids=["core", "no core"])
def test_the_same_holds_through_workers_and_over_several_tiles(workers, owner, patch):
    shared = []
    with serving([w.address for w in workers], patch=patch) as server, server.connect() as box:
        for seed, a, b in wild_products(24, [200, 530, 700]):
            tables = [{"x": x.T.copy() if seed >> i & 1 else x} for i, x in enumerate([a, b])]
            lent = [owner.lend(t, box, server, open=True, workers=keys(workers)) for t in tables]
            x, w = (t["x"].T if seed >> i & 1 else t["x"] for i, t in enumerate(lent))
            for left, right, third in [(x, b, False), (a, w, False), (x, w, True)]:
                assert beyond_the_bounds(box.decrypt(left @ right), a, b, TILE) == (0, 0), seed
                seen = [len(worker.seen()) for worker in workers]
                assert seen[0] == seen[1] >= seen[2]
                assert bool(seen[2]) == third
                shared.append(seen[0] > 0)
    assert np.reshape(shared, (-1, 3)).mean(0).min() > 0.5, "too many plain operands stayed"


@pytest.mark.usefixtures("target")
@pytest.mark.parametrize("parts", [2, 3])
@pytest.mark.parametrize("amounts", [40, 100, 1000])
def test_outputs_that_ignore_amounts_of_money_are_right_or_nan(parts, amounts):
    a, b = normal(64, 1024), normal(1024, 128) / 32
    a[:, :amounts], b[:amounts, 64:] = 50_000 + 5000 * a[:, :amounts], 0
    found, exact = rounded_product(a, b, parts), np.float64(a) @ b
    assert error(found[:, :64], exact[:, :64]) < 5e-4
    if amounts == 40:
        assert error(found[:, 64:], exact[:, 64:]) < 5e-4
    else:
        assert np.isnan(found[:, 64:]).all()


@pytest.mark.usefixtures("target")
@pytest.mark.parametrize("parts", [2, 3])
def test_a_drowned_block_cannot_hide_among_large_results(parts):
    """Every row and every column of the product is mostly large, and so is most of each operand."""
    a, b, block = normal(64, 1024), normal(1024, 64), np.kron(np.eye(4), np.ones((16, 256))) > 0
    a[~block] *= 50_000
    b[~block.T] = 0
    found, drowned = rounded_product(a, b, parts), np.kron(np.eye(4), np.ones((16, 16))) > 0
    assert beyond_the_bounds(found, a, b) == (0, 0)
    assert np.isnan(found[drowned]).mean() > 0.99


@pytest.mark.usefixtures("target")
@pytest.mark.parametrize("parts", [2, 3])
def test_a_few_tiny_columns_are_right(parts):
    a, b = normal(40, 512), np.eye(512, dtype=np.float32)
    a[:, :10] *= 1e-9
    a[:, 10:40] = 0
    assert np.array_equal(rounded_product(a, b, parts)[:, :40], a[:, :40])


def standardised(x):
    return (x - x.mean(0)) / x.std(0)


@pytest.mark.usefixtures("target")
@pytest.mark.parametrize("parts", [2, 3])
@pytest.mark.parametrize("k", [300, 4096])
def test_ordinary_inputs_give_no_nan_with_dense_weights(parts, k):
    random, x = np.random.default_rng(0), normal(48, k)
    one_hot = np.eye(k)[random.integers(k, size=48)]
    inputs = {
        "normal": x,
        "few rows": x[:4],
        "skewed": standardised(np.exp(2 * x)),
        "one-hot": one_hot,
        "standardised one-hot": (one_hot - 1 / k) * k**0.5,
        "relu": np.maximum(x, 0),
        "rare relu": np.maximum(x - 2.5, 0),
        "gelu": (3 * x - 4) * (1 + erf((3 * x - 4) / 2**0.5)),
        "sigmoid": 1 / (1 + np.exp(8 * x)),
        "softmax": softmax(4 * x, 1),
    }
    for b in (normal(k, 200), np.float32(random.uniform(-1, 1, (k, 200)))):
        for name, a in inputs.items():
            assert error(rounded_product(np.float32(a), b, parts), a @ b) < 1e-3, name


@pytest.mark.parametrize("parts", [2, 3])
def test_normal_and_relu_inputs_give_no_nan_with_sparse_weights(parts):
    x, w, chance = (
        normal(48, 1024),
        normal(1024, 1024),
        np.random.default_rng(0).random((1024,) * 2),
    )
    masks = [chance < 0.5, chance < 0.1, chance < 0.01, np.eye(1024), np.tri(1024)]
    masks.append(np.kron(np.eye(8), np.ones((128, 128))))
    for a, (place, mask) in itertools.product([x, np.maximum(x, 0)], enumerate(masks)):
        with np.errstate(all="ignore"):
            assert error(rounded_product(a, b := np.float32(w * mask), parts), a @ b) < 1e-3, place


@pytest.mark.usefixtures("target")
def test_results_that_cancel_are_not_nan():
    a = normal(300, 300)
    assert np.abs(rounded_product(a, np.linalg.inv(a)) - np.eye(300)).max() < 0.05


@pytest.mark.parametrize("decay", [0, 0.003])
def test_three_workers_do_not_change_how_a_relu_classifier_trains(away, lend, workers, decay):
    """Its gradients come to span many powers of ten. With decay, so do its weights."""
    x = normal(128, 64)
    y, losses = np.int32((x @ normal(64, 4)).argmax(1)), []
    for named in ([], workers):
        keras.utils.set_random_seed(0)
        penalty = keras.regularizers.L2(decay)
        hidden = [keras.layers.Dense(96, "relu", kernel_regularizer=penalty) for _ in range(3)]
        model = keras.Sequential([keras.Input([64]), *hidden, keras.layers.Dense(4, "softmax")])
        model.compile(keras.optimizers.Adam(0.02), "sparse_categorical_crossentropy")
        net, rows = gb.keras.SecretModel(model, away), lend(x, named)
        losses.append(net.fit(rows, y, batch_size=128, epochs=150, verbose=0).history["loss"])
    assert losses[0] == losses[1]
    assert not any(worker.seen() for worker in workers)
    assert np.isfinite(losses).all()
    assert np.array_equal(away.decrypt(net.predict(rows, batch_size=128, verbose=0)).argmax(1), y)


def test_a_plain_operand_that_cannot_be_rounded_stays(away, lend, workers, caplog):
    a, b = normal(40, 200), normal(200, 40)
    b[:100, :20] *= 1e-9
    x = lend(a)
    for _ in range(2):
        assert error(away.decrypt(x @ b), a @ b) < 1e-6
    assert caplog.text.count("too uneven for shares") == 1
    assert not any(worker.seen() for worker in workers)


@pytest.mark.parametrize("paying", [64, 6, 1])
def test_a_dense_layer_with_sealed_weights_is_right_at_any_scales(away, lend, workers, paying):
    a, b = normal(64, 256), normal(256, 64)
    a[:, :100], b[:100, 32:] = 50_000 + 5000 * a[:, :100], 0
    a[paying:, :100] = 0
    model = keras.Sequential([keras.Input([256]), keras.layers.Dense(64, use_bias=False)])
    model.set_weights([b])
    model.compile(keras.optimizers.SGD(0.0), "mse")
    net, x = gb.keras.SecretModel(model, away), lend(a)
    assert np.isnan(away.decrypt(net.predict(x, batch_size=64, verbose=0))[:paying, 32:]).all()
    net.fit(lend(normal(8, 256)), normal(8, 64), verbose=0)  # The same weights, now with a label.
    found = away.decrypt(net.predict(x, batch_size=64, verbose=0))
    assert not workers[2].seen()
    np.testing.assert_allclose(found[:, 32:], np.float64(a) @ b[:, 32:], 0, 1e-4)


def huge_and_small_records():
    """Inputs and cotangents. Only small records reach half of each row and column of `x.T @ g`."""
    x, g, kind = normal(256, 64), normal(256, 64, seed=1), np.arange(256)[:, None] % 4
    half = np.arange(64) // 32
    x *= np.where(kind < 2, 1e6, 1) * (half == kind % 2)
    return x, g * (half == (kind + kind // 2) % 2)


def test_gradients_of_two_secrets_are_right_at_any_scales(away, lend):
    x, g = huge_and_small_records()
    for seed, a, b in [("blocks", x.T, g), *wild_products(24, [67, 200, 530])]:
        left, right = lend(a), lend(b)
        w = lend(np.ones((len(a), b.shape[1]), np.float32))
        exact, terms = np.float64(a) @ b, np.abs(np.float64(a)) @ np.abs(b)
        for loss in gb.sum(left.T @ w * right), gb.sum(w @ right.T * left):
            found = away.decrypt(gb.grad(loss, [w])[0])
            assert (np.abs(found - exact) <= 1e-5 * terms).all(), seed


def test_adam_moves_each_weight_as_keras_does_though_some_records_are_huge(away, lend):
    """Adam divides each element of a gradient by its own size, so none is negligible."""
    x, y = huge_and_small_records()
    model, twin = (
        keras.Sequential([keras.Input([64]), keras.layers.Dense(64, kernel_initializer="zeros")])
        for _ in range(2)
    )
    for each in (model, twin):
        each.compile(keras.optimizers.Adam(0.01), "mse")
    net = gb.keras.SecretModel(model, away)
    for each, rows in [(net, lend(x)), (twin, x)]:
        each.fit(rows, y, batch_size=256, shuffle=False, verbose=0)
    np.testing.assert_allclose(net.to_keras().get_weights()[0], twin.get_weights()[0], 0, 1e-4)


def test_plain_categories_and_secret_labels_train_without_nan(away, lend):
    random = np.random.default_rng(0)
    codes = random.integers(32, size=(256, 4))
    x, y = np.eye(32, dtype=np.float32)[codes].reshape(256, -1), np.int32(codes[:, 0] % 4)
    keras.utils.set_random_seed(0)
    hidden = [keras.layers.Dense(96, "relu") for _ in range(2)]
    model = keras.Sequential([keras.Input([128]), *hidden, keras.layers.Dense(4, "softmax")])
    model.compile(keras.optimizers.Adam(0.02), "sparse_categorical_crossentropy")
    net = gb.keras.SecretModel(model, away)
    net.fit(away.encrypt(x), lend(y), batch_size=256, epochs=100, verbose=0)
    assert all(np.isfinite(weight).all() for weight in net.to_keras().get_weights())


def test_a_gradient_through_a_plain_weight_is_right_or_nan(away, lend, workers):
    g, w = normal(64, 200), normal(40, 200)
    g[:, :100] *= 1e6
    w[20:, :100] = 0
    x = lend(normal(64, 40))
    found = away.decrypt(gb.grad(gb.sum(x @ w * lend(g)), [x])[0])
    assert workers[0].seen()
    assert error(found[:, :20], g @ w[:20].T) < 5e-4
    assert np.isnan(found[:, 20:]).all()
