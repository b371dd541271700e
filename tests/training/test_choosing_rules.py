"""The rules of early stopping and of plateaus decide as Keras's callbacks do, on any figures."""

from types import SimpleNamespace

import keras
import numpy as np
import pytest

from glovebox.training.choosing import Objective, Patience, Plateau

ROUNDS, RUNS = 12, 24


def draw_figures(random):
    """Many runs side by side, with ties, differences of exactly min_delta, NaN and infinities."""
    values = [0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, -0.1, np.nan, np.inf, -np.inf]
    chances = np.array([6] * 8 + [2, 1, 1]) / 52
    return random.choice(values, (ROUNDS, RUNS), p=chances).astype(np.float32)


@pytest.mark.parametrize(
    ("mode", "min_delta", "patience", "baseline"),
    [("min", 0, 0, None), ("max", 0.1, 3, None), ("min", 0.1, 2, 0.3), ("max", 0, 4, 1)],
)
def test_patience_stops_where_keras_does(box, mode, min_delta, patience, baseline):
    figures = draw_figures(np.random.default_rng(patience))
    rule, progress, found = (
        Patience(Objective(mode == "max", min_delta), patience, baseline),
        None,
        [],
    )
    for round, figure in enumerate(figures):
        progress = box.compute(rule.update(progress, round, box.encrypt(figure)))
        found.append(np.broadcast_arrays(*box.decrypt(progress)))
    stops = set()
    for run in range(RUNS):
        callback = keras.callbacks.EarlyStopping("f", min_delta, patience, 0, mode, baseline)
        callback.set_model(model := SimpleNamespace(stop_training=False))
        callback.on_train_begin()
        for round in range(ROUNDS):
            callback.on_epoch_end(round, {"f": float(figures[round, run])})
            best, best_round, wait, _, stop = (column[run] for column in found[round])
            expected = callback.best, callback.best_epoch, callback.wait, model.stop_training
            np.testing.assert_equal((best, best_round, wait, stop), expected)
            if stop:
                stops.add(round)
                break
    assert len(stops) > 1


@pytest.mark.parametrize(
    ("mode", "min_delta", "patience", "cooldown", "min_lr"),
    [
        ("min", 1e-4, 1, 0, 0),
        ("max", 0.1, 2, 2, 0),
        ("min", 0, 0, 1, 0.002),
        ("max", 0, 1, 3, 0.02),
    ],
)
def test_a_plateau_lowers_rates_as_keras_does(box, mode, min_delta, patience, cooldown, min_lr):
    figures = draw_figures(np.random.default_rng(cooldown))
    rule = Plateau(Objective(mode == "max", min_delta), patience, 0.3, cooldown, min_lr)
    progress, rates, found = None, [box.encrypt(np.float32(rate)) for rate in (0.1, 0.01)], []
    for figure in figures:
        progress, rates = box.compute(rule.update(progress, box.encrypt(figure), rates))
        found.append(np.broadcast_arrays(*box.decrypt([*progress, *rates])))
    for run in range(RUNS):
        callback = keras.callbacks.ReduceLROnPlateau(
            "f", 0.3, patience, 0, mode, min_delta, cooldown, min_lr
        )
        both = [SimpleNamespace(name=rate, learning_rate=np.float32(rate)) for rate in (0.1, 0.01)]
        callback.set_model(SimpleNamespace(optimizer=SimpleNamespace(optimizers=both)))
        callback.on_train_begin()
        for round in range(ROUNDS):
            callback.on_epoch_end(round, {"f": float(figures[round, run])})
            for optimizer in both:
                optimizer.learning_rate = np.float32(optimizer.learning_rate)
            expected = [callback.best, callback.wait, callback.cooldown_counter]
            expected += [optimizer.learning_rate for optimizer in both]
            np.testing.assert_equal([column[run] for column in found[round]], expected)
    assert len(set(found[-1][3])) > 1 or min_lr
