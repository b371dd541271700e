"""Two equal Keras models: one trained by Keras, the other by the enclave."""

import keras
import numpy as np

import glovebox as gb
from glovebox.core import tree
from glovebox.keras.state import as_variables


def rows(count=24, *shape, seed=0):
    return np.random.default_rng(seed).normal(size=(count, *shape)).astype(np.float32)


def classes(count=24, kinds=2, *shape, seed=1):
    return np.random.default_rng(seed).integers(kinds, size=(count, *shape), dtype=np.int32)


def compiled(build, optimizer=keras.optimizers.SGD, loss="mse", **options):
    keras.backend.clear_session(free_memory=False)
    keras.utils.set_random_seed(0)
    model = build()
    options = {name: make() if callable(make) else make for name, make in options.items()}
    # For a few small steps, plain Keras is quicker without tracing.
    model.compile(optimizer(), loss, **{"run_eagerly": True, **options})
    return model


def assert_close(found, expected, tolerance=1e-4):
    assert tree.map_leaves(np.shape, found) == tree.map_leaves(np.shape, expected)
    pairs = zip(keras.tree.flatten(found), keras.tree.flatten(expected), strict=True)
    for ours, theirs in pairs:
        assert np.isfinite(theirs).all()
        np.testing.assert_allclose(ours, theirs, rtol=tolerance, atol=tolerance)


def train_both(box, build, x, y, *, compile=None, callbacks=list, tolerance=1e-4, **fit):
    """Check that the weights and the History agree, and return the two models."""
    fit = {"batch_size": 8, "shuffle": False, "verbose": 0, **fit}
    plain = compiled(build, **compile or {})
    expected = plain.fit(x, y, callbacks=callbacks(), **fit)

    model = compiled(build, **compile or {})
    net = gb.keras.SecretModel(model, box)
    found = net.fit(*tree.map_leaves(box.encrypt, (x, y)), callbacks=callbacks(), **fit)
    assert_close(found.history, expected.history, tolerance)
    assert found.epoch == expected.epoch
    untrained = [weight.read().copy() for weight in as_variables(model.weights)]
    trained = net.to_keras().get_weights()
    for ours, theirs in zip(trained, plain.get_weights(), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance, equal_nan=False)
    if not callbacks():
        moved = max(np.abs(a - b).max() for a, b in zip(trained, untrained, strict=True))
        assert moved > 10 * tolerance, "the weights hardly moved, so their agreement shows little"
    return net, plain


def mlp(outputs=1, activation=None):
    return keras.Sequential(
        [keras.layers.Dense(6, "tanh"), keras.layers.Dense(outputs, activation)]
    )
