import keras
import numpy as np
import pytest
from keras import callbacks
from twins import assert_close, compiled, mlp, rows, train_both

import glovebox as gb

X, Y = rows(24, 4), rows(24, 1, seed=2)


class Diary(callbacks.Callback):
    """Notes every hook that is called, with its arguments."""

    def __init__(self):
        super().__init__()
        self.entries = []
        hooks = [name for name in dir(self) if name.startswith(("on_train", "on_test", "on_epoch"))]
        for hook in hooks:
            setattr(self, hook, lambda *args, hook=hook, logs=None: self.note(hook, *args, logs))

    def note(self, hook, *args):
        self.entries.append({hook: [dict(a) if isinstance(a, dict) else a for a in args if a]})


def test_hooks_are_called_as_keras_calls_them(box):
    diaries = []

    def diary():
        diaries.append(Diary())
        return diaries[-1:]

    train_both(box, mlp, X, Y, callbacks=diary, epochs=2, batch_size=7, validation_split=0.25)
    assert len(diaries[0].entries) == 26
    assert_close(diaries[1].entries, diaries[0].entries)


def built():
    (model := mlp()).build((None, 4))
    return model


class StopAtBatch(callbacks.Callback):
    def on_train_batch_end(self, batch, logs=None):
        self.model.stop_training = batch == 1


class ShrinkWeights(callbacks.Callback):
    def on_train_batch_begin(self, batch, logs=None):
        kernel = self.model.layers[0].kernel
        kernel.assign(kernel * 0.9)
        self.model.optimizer.learning_rate = 0.1 / (1 + int(self.model.optimizer.iterations))


STEERING = {
    "early stopping": lambda: callbacks.EarlyStopping(
        patience=1, mode="max", restore_best_weights=True
    ),
    "schedule": lambda: callbacks.LearningRateScheduler(lambda epoch, rate: rate * 2),
    "plateau": lambda: callbacks.ReduceLROnPlateau("loss", patience=1, mode="max"),
    "stop in an epoch": StopAtBatch,
    "assigning": ShrinkWeights,
}


@pytest.mark.parametrize("callback", STEERING.values(), ids=STEERING)
def test_callbacks_steer_training_as_in_keras(box, callback):
    options = {"epochs": 4, "validation_data": (X, Y)}
    _, steered = train_both(box, built, X, Y, callbacks=lambda: [callback()], **options)
    (free := compiled(built)).fit(X, Y, batch_size=8, shuffle=False, verbose=0, epochs=4)
    assert np.abs(free.get_weights()[0] - steered.get_weights()[0]).max() > 1e-3


def test_a_checkpoint_holds_the_trained_weights(box, tmp_path):
    net = gb.keras.SecretModel(compiled(mlp), box)
    saver = callbacks.ModelCheckpoint(tmp_path / "model.keras")
    net.fit(X, Y, epochs=2, verbose=0, callbacks=[saver, callbacks.CSVLogger(tmp_path / "log")])
    saved = keras.models.load_model(tmp_path / "model.keras")
    assert_close(saved(X).numpy(), box.decrypt(net.predict(X, verbose=0)), 1e-6)
    assert (tmp_path / "log").read_text().startswith("epoch,loss")


def test_the_progress_bar_shows_the_figures_of_the_history(box, capsys):
    history = gb.keras.SecretModel(compiled(mlp), box).fit(X, Y, batch_size=7, epochs=2)
    shown = capsys.readouterr().out
    assert "Epoch 2/2" in shown
    assert "4/4" in shown
    assert f"loss: {history.history['loss'][-1]:.4f}" in shown


def test_an_error_in_a_callback_leaves_the_steps_before_it(box):
    def interrupt(batch, logs):
        if batch == 1:
            raise KeyboardInterrupt

    net = gb.keras.SecretModel(compiled(mlp), box)
    stop = callbacks.LambdaCallback(on_train_batch_end=interrupt)
    with pytest.raises(KeyboardInterrupt):
        net.fit(X, Y, batch_size=8, shuffle=False, verbose=0, callbacks=[stop])
    (plain := compiled(mlp)).fit(X[:16], Y[:16], batch_size=8, shuffle=False, verbose=0)
    assert_close(net.to_keras().get_weights(), plain.get_weights())


@pytest.mark.parametrize("swap_on_epoch", [False, True])
def test_validation_on_averaged_weights(box, swap_on_epoch):
    options = {"optimizer": lambda: keras.optimizers.Adam(0.05, use_ema=True, ema_momentum=0.8)}
    swap = lambda: [callbacks.SwapEMAWeights(swap_on_epoch)]  # noqa: E731
    train_both(box, built, X, Y, compile=options, callbacks=swap, epochs=3, validation_split=0.3)


def test_a_callback_may_hold_the_model_or_any_variable_itself(box):
    def story(wrap):
        scale, seen = keras.Variable(1.0, trainable=False), []
        model = compiled(built, loss=lambda truth, x: scale * keras.ops.square(x - truth))
        kernel = model.layers[0].kernel
        closures = callbacks.LambdaCallback(
            on_epoch_begin=lambda epoch, logs: scale.assign(epoch + 1.0),
            on_train_batch_end=lambda batch, logs: kernel.assign(kernel * 0.9),
            on_epoch_end=lambda epoch, logs: seen.append(model.get_weights()),
        )
        options = {"batch_size": 8, "epochs": 3, "shuffle": False, "verbose": 0}
        return wrap(model).fit(X, Y, callbacks=[closures], **options).history, seen

    assert_close(story(lambda model: gb.keras.SecretModel(model, box)), story(lambda model: model))
