"""Callbacks that choose by hidden figures act in the enclave, and end where Keras's would."""

import csv

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops
from keras.callbacks import (
    EarlyStopping,
    LambdaCallback,
    LearningRateScheduler,
    ModelCheckpoint,
    ReduceLROnPlateau,
    TerminateOnNaN,
)
from own_steps import Adversarial
from support import Owner, record_requests
from twins import assert_close, compiled, mlp, rows

import glovebox as gb
from glovebox.cli.main import main
from glovebox.keras.checkpoint import named_variables

X, Y = rows(12, 4), rows(12, 1, seed=2)
FIT = {"batch_size": 6, "shuffle": False, "verbose": 0, "epochs": 9}
BATCHES = tf.data.Dataset.from_tensor_slices((X.reshape(2, 6, 4), Y.reshape(2, 6, 1)))
STEPS, NAN = 2, float("nan")
# The validation score of each epoch, whatever the weights. It is lowest in the fourth.
SCORES = [5, 4, 4, 3, NAN, 3, 6, 2, 7]
SCORE = {"monitor": "val_score", "mode": "min"}


class CountsSteps(layers.Layer):
    def build(self, shape):
        self.steps = self.add_weight((), "zeros", trainable=False)

    def call(self, x, training=False):
        if training:
            self.steps.assign_add(1.0)
        return x


class Twins:
    """One model under the default grant and one in plain Keras, which can both start again."""

    def __init__(self, box, table, owner, **adam):
        self.box, self.owner, self.data = box, owner, (table["x"], table["y"])
        self.plain, self.model = self._make(adam), self._make(adam)
        self.net = gb.keras.SecretModel(self.model, box)
        self._first = [variable.read().copy() for variable in self._variables(self.plain)]
        self.net.evaluate(*self.data, batch_size=6, verbose=0, decrypt=False)
        self.net.set_weights([w + 0 * table["y"][0, 0] for w in self.net.get_weights()])
        self.net.save(path := owner.path())
        self._start = path

    @staticmethod
    def _make(adam):
        counter = CountsSteps()

        def build():
            stack = [counter, layers.Dense(5, use_bias=False), layers.BatchNormalization()]
            return keras.Sequential([keras.Input((4,)), *stack, layers.Dropout(0.3), mlp()])

        def score(truth, predicted):
            epoch = (ops.cast(counter.steps, "int32") - 1) // STEPS % len(SCORES)
            return ops.take(np.float32(SCORES), epoch) + 0 * truth

        options = {"metrics": [score], "run_eagerly": False, "jit_compile": False}
        return compiled(build, lambda: keras.optimizers.Adam(0.05, **adam), **options)

    @staticmethod
    def _variables(model):
        return named_variables(model).values()

    def restart(self):
        for variable, value in zip(self._variables(self.plain), self._first, strict=True):
            variable.assign(value)
        self.net.restore(self._start)
        return self

    def fit(self, callbacks, **options):
        """Check all that the model holds, and the history. Returns the latter, as opened."""
        options = {**FIT, **options}
        self.theirs, self.ours = callbacks(), callbacks()
        expected = self.fit_plain(self.theirs, **options)
        shown = self.net.fit(*self.data, validation_data=self.data, callbacks=self.ours, **options)
        assert shown.history == {}
        self.assert_same_variables()
        found = self.opened(self.net.sealed_history)
        kept = ~found.get("after_stop", np.zeros(len(found["epoch"]), bool))
        assert list(found["epoch"][kept]) == expected.epoch
        assert set(found) - {"epoch", "after_stop", "best"} == set(expected.history)
        for name, values in expected.history.items():
            own = found[name][kept]
            own = own if len(own) == len(values) else own[~np.isnan(found["val_loss"][kept])]
            np.testing.assert_allclose(own, values, 1e-4, err_msg=name)
        return found

    def fit_plain(self, callbacks, **options):
        """On ready batches, since Keras takes long to slice arrays in each epoch."""
        options = {**FIT, **options, "batch_size": None}
        return self.plain.fit(BATCHES, validation_data=BATCHES, callbacks=callbacks, **options)

    def assert_same_variables(self):
        self.net.save(path := self.owner.path())
        found = self.owner.open(path)
        for name, variable in named_variables(self.plain).items():
            np.testing.assert_allclose(found[name], variable.read(), 1e-4, 1e-5, err_msg=name)

    def opened(self, secrets):
        self.box.export(secrets, path := self.owner.path())
        return self.owner.open(path)


@pytest.fixture(scope="module")
def make_twins(served, tmp_path_factory):
    owner = Owner(tmp_path_factory.mktemp("choosing"))
    with served.connect() as box:
        table = owner.lend({"x": X, "y": Y}, box, served)
        yield lambda **adam: Twins(box, table, owner, **adam)


@pytest.fixture(scope="module")
def shared(make_twins):
    return make_twins()


@pytest.fixture
def twins(shared):
    return shared.restart()


def stopping(patience=2, **options):
    return EarlyStopping(patience=patience, **SCORE | options)


def best_of(patience=2, **options):
    return stopping(patience, restore_best_weights=True, **options)


def plateau(patience=1, **options):
    return ReduceLROnPlateau(factor=0.5, patience=patience, **SCORE | options)


def decay():
    return LearningRateScheduler(lambda epoch, rate: rate * 0.9 if epoch else rate)


class SetsRate(keras.callbacks.Callback):
    def on_epoch_end(self, epoch, logs=None):
        if epoch in (2, 7):
            self.model.optimizer.learning_rate = 0.01 * epoch


class Preset(EarlyStopping):
    def __init__(self):
        super().__init__(patience=2, **SCORE)


# The callbacks, the last epoch that Keras runs, and the best one.
CASES = {
    "a stop": (lambda: [stopping()], 5, 3),
    "a tie is no improvement": (lambda: [best_of(1)], 2, 1),
    "the best weights": (lambda: [best_of()], 5, 3),
    "no stop": (lambda: [best_of(9)], 8, 7),
    "a stop in the last epoch": (lambda: [best_of(1, start_from_epoch=6)], 8, 7),
    "the highest": (lambda: [best_of(6, mode="max")], 8, 8),
    "min_delta": (lambda: [best_of(min_delta=1.5)], 2, 0),
    "a baseline": (lambda: [best_of(4, baseline=1)], 4, 3),
    "NaN first": (lambda: [best_of(3, start_from_epoch=4)], 7, 4),
    "a subclass with presets": (lambda: [Preset()], 5, 3),
    "two that restore": (lambda: [best_of(9, mode="max"), best_of()], 5, 3),
    "two in the other order": (lambda: [best_of(), best_of(9, mode="max")], 5, 0),
    "one that never starts": (lambda: [best_of(), best_of(start_from_epoch=6)], 5, 3),
    "a plateau, then a stop": (lambda: [plateau(), stopping()], 5, 3),
    "a stop, then a plateau": (lambda: [best_of(), plateau(cooldown=2, min_lr=0.02)], 5, 3),
    "a schedule and a stop": (lambda: [decay(), best_of()], 5, 3),
    "a schedule on a secret rate": (lambda: [plateau(), decay(), stopping()], 5, 3),
    "a rate set before a plateau": (lambda: [SetsRate(), plateau(), stopping()], 5, 3),
    "a rate set after a plateau": (lambda: [plateau(), SetsRate(), stopping()], 5, 3),
}


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(("callbacks", "last", "best"), CASES.values(), ids=CASES)
def test_under_the_default_grant_the_model_ends_as_in_keras(twins, callbacks, last, best):
    history = twins.fit(callbacks)
    assert list(history["after_stop"]) == [epoch > last for epoch in range(9)]
    assert list(np.flatnonzero(history["best"])) == [best]
    assert np.isfinite(history["loss"]).all()


def test_the_direction_is_found_from_the_monitors_name(twins):
    history = twins.fit(lambda: [EarlyStopping(restore_best_weights=True), ReduceLROnPlateau()])
    assert history["best"].argmax() == history["val_loss"][~history["after_stop"]].argmin()
    with pytest.raises(ValueError, match="mode='max'"):
        twins.net.fit(*twins.data, callbacks=[decay(), EarlyStopping("learning_rate")], **FIT)


@pytest.mark.filterwarnings("ignore:.*conditioned on metric")
def test_epochs_without_validation_do_not_count(twins):
    history = twins.fit(lambda: [plateau(), best_of(1)], validation_freq=2)
    assert list(np.isnan(history["val_loss"])) == [epoch % 2 == 0 for epoch in range(9)]
    assert history["after_stop"].sum() == 3


def test_averaged_weights_are_those_of_the_stop(make_twins):
    twins = make_twins(use_ema=True, ema_momentum=0.7)
    twins.fit(lambda: [stopping()])
    twins.restart().fit(lambda: [best_of()])


def test_the_callbacks_attributes_are_secrets_with_keras_values(twins, caplog):
    twins.fit(lambda: [stopping(), plateau(2, cooldown=3)])
    assert "All 9 epochs run" in caplog.text
    names = ["best", "wait", "best_epoch", "stopped_epoch"], ["best", "wait", "cooldown_counter"]
    for ours, theirs, own in zip(twins.ours, twins.theirs, names, strict=True):
        found = twins.opened({name: getattr(ours, name) for name in own})
        assert found == {name: getattr(theirs, name) for name in own}
    with pytest.raises(gb.UnsupportedError, match="cannot branch"):
        bool(twins.ours[0].stopped_epoch > 0)


def test_a_second_fit_goes_on_from_the_stop_with_the_secret_rate(twins):
    twins.fit(lambda: [plateau(), best_of()])
    history = twins.fit(lambda: [decay(), plateau(), best_of()], initial_epoch=3, epochs=8)
    assert list(history["epoch"]) == [3, 4, 5, 6, 7]
    twins.net.save(saved := twins.owner.path())

    for model in twins.plain, twins.model:
        model.optimizer.learning_rate = 0.05  # As it was at first, which the host last knew.
    twins.fit(list, epochs=1)
    assert float(twins.model.optimizer.learning_rate) == np.float32(0.05)

    twins.net.restore(saved)
    assert np.isnan(twins.model.optimizer.learning_rate)


@pytest.mark.parametrize("read", [float, lambda rate: rate, lambda rate: rate.numpy()])
def test_a_rate_that_is_computed_from_a_secret_one_is_refused(twins, read):
    twins.fit(lambda: [plateau()], epochs=4)
    optimizer = twins.model.optimizer
    optimizer.learning_rate = read(optimizer.learning_rate) * 0.1
    with pytest.raises(gb.PolicyError, match="computed from the old one"):
        twins.net.fit(*twins.data, **FIT)
    twins.fit(list, epochs=1)


def test_a_rate_that_may_have_come_from_the_nan_is_pointed_out(twins):
    twins.fit(lambda: [plateau()], epochs=4)
    for model in twins.plain, twins.model:
        model.optimizer.learning_rate = max(0.04, float(model.optimizer.learning_rate) / 2)
    with pytest.warns(UserWarning, match="read and then set"):
        twins.fit(list, epochs=1)


@pytest.mark.filterwarnings("ignore:These weights were trained in another enclave")
def test_a_secret_rate_does_not_train_in_another_enclave(twins, box):
    twins.fit(lambda: [plateau()], epochs=4)
    with pytest.raises(gb.ShapeError, match="learning rate is NaN"):
        gb.keras.SecretModel(twins.model, box).fit(X, Y, **FIT)


@pytest.mark.parametrize("epoch", [4, 7])
def test_ctrl_c_before_or_after_the_stop_leaves_what_keras_would(twins, epoch):
    def callbacks():
        def interrupt(batch, logs):
            if next(steps) == STEPS * epoch:
                raise KeyboardInterrupt

        steps = iter(range(99))
        return [plateau(), best_of(), LambdaCallback(on_train_batch_end=interrupt)]

    try:
        twins.fit_plain(callbacks())
    except KeyboardInterrupt:
        assert epoch == 4
    with pytest.raises(KeyboardInterrupt):
        twins.net.fit(*twins.data, validation_data=twins.data, callbacks=callbacks(), **FIT)
    twins.assert_same_variables()
    assert len(twins.net.sealed_history["loss"]) == epoch


class Talkative(EarlyStopping):
    def on_epoch_end(self, epoch, logs=None):
        super().on_epoch_end(epoch, logs)


REFUSED = {
    "no such monitor": (lambda: [EarlyStopping("acc")], "'acc'.*Monitor one of loss, score"),
    "no validation": (lambda: [ReduceLROnPlateau()], "'val_loss'.*Pass validation_data"),
    "a subclass": (lambda: [Talkative("loss")], "overrides on_epoch_end. Use Keras's"),
    "the best checkpoint": (
        lambda: [ModelCheckpoint("best.keras", "loss", save_best_only=True)],
        r"restore_best_weights=True.*net\.save",
    ),
    "an error for NaN": (lambda: [TerminateOnNaN(raise_error=True)], "Leave out raise_error"),
    "a schedule that looks": (
        lambda: [plateau(monitor="loss"), LearningRateScheduler(lambda _, r: max(r / 2, 1e-3))],
        "gb.maximum",
    ),
}


@pytest.mark.parametrize(("callbacks", "words"), REFUSED.values(), ids=REFUSED)
def test_what_cannot_act_in_the_enclave_is_refused_before_the_first_step(twins, callbacks, words):
    with pytest.raises(gb.Error, match=words):
        twins.net.fit(*twins.data, callbacks=callbacks(), **FIT)
    twins.assert_same_variables()


def linear(**options):
    def build():
        return keras.Sequential([keras.Input((4,)), layers.Dense(1)])

    return compiled(build, **{"optimizer": lambda: keras.optimizers.SGD(0.9)} | options)


def weights_of(net, box, owner):
    box.export({str(i): w for i, w in enumerate(net.get_weights())}, path := owner.path())
    return list(owner.open(path).values())


def test_a_plateau_cannot_set_a_scheduled_rate(owner, remote, served):
    table = owner.lend({"x": X, "y": Y}, remote, served)
    schedule = keras.optimizers.schedules.CosineDecay(0.1, 9)
    net = gb.keras.SecretModel(linear(optimizer=lambda: keras.optimizers.SGD(schedule)), remote)
    with pytest.raises(gb.ShapeError, match="follows a schedule"):
        net.fit(table["x"], table["y"], callbacks=[ReduceLROnPlateau("loss")], **FIT)
    with pytest.raises(gb.ShapeError, match="call fit first"):
        remote.export(net.sealed_history, owner.path())


@pytest.mark.parametrize("policy", [{}, {"reveal_bytes": 99}], ids=["hidden", "revealed"])
def test_terminate_on_nan_keeps_the_weights_of_the_batch_that_overflowed(
    owner, remote, served, policy
):
    def loss(truth, predicted):  # Infinite beyond a bound, with a finite gradient.
        error = ops.square(truth - predicted)
        return error + ops.where(error > 300, np.inf, 0.0)

    options = {**FIT, "batch_size": 5, "epochs": 6}
    expected = (plain := linear(loss=loss)).fit(X, Y, callbacks=[TerminateOnNaN()], **options)
    assert 0 < expected.epoch[-1] < 5
    assert int(plain.optimizer.iterations) % 3, "it should stop within an epoch"
    table = owner.lend({"x": X, "y": Y}, remote, served, **policy)
    net, reveal = gb.keras.SecretModel(linear(loss=loss), remote), bool(policy)
    found = net.fit(
        table["x"], table["y"], callbacks=[TerminateOnNaN()], reveal_logs=reveal, **options
    )
    assert found.epoch == (expected.epoch if reveal else list(range(6)))
    assert_close(weights_of(net, remote, owner), plain.get_weights())
    remote.export(net.sealed_history, path := owner.path())
    history = owner.open(path)
    kept = history["loss"][~history["after_stop"]]
    np.testing.assert_allclose(kept, expected.history["loss"], 1e-4)


def test_revealed_logs_stop_for_real_and_restore_hidden_weights(owner, remote, served):
    def callbacks():
        return [ReduceLROnPlateau("loss", 0.9, 1), Talkative("loss", 0, 2, 0, "min", None, True)]

    expected = (plain := linear()).fit(X, Y, callbacks=callbacks(), **FIT)
    table = owner.lend({"x": X, "y": Y}, remote, served, reveal_bytes=100)
    net = gb.keras.SecretModel(linear(), remote)
    found = net.fit(table["x"], table["y"], callbacks=callbacks(), reveal_logs=True, **FIT)
    assert_close(found.history, expected.history)
    assert len(found.epoch) < 9
    assert_close(weights_of(net, remote, owner), plain.get_weights())
    remote.export(net.sealed_history, path := owner.path())
    history = owner.open(path)
    assert history["best"].argmax() == np.argmin(expected.history["loss"])
    assert_close(list(history["learning_rate"]), expected.history["learning_rate"])
    assert table.budget.reveal_bytes == 100 - 4 * len(found.epoch)


def test_hidden_choices_spend_no_bytes_and_to_keras_gets_the_rate(owner, remote, served):
    def callbacks():
        return [ReduceLROnPlateau("loss", 0.9, 1), EarlyStopping("loss", patience=2)]

    (plain := linear()).fit(X, Y, callbacks=callbacks(), **FIT)
    table = owner.lend({"x": X, "y": Y}, remote, served, reveal_bytes=100)
    net = gb.keras.SecretModel(linear(), remote)
    net.fit(table["x"], table["y"], callbacks=callbacks(), **FIT)
    assert table.budget.reveal_bytes == 100
    model = net.to_keras()
    assert_close(model.get_weights(), plain.get_weights())
    assert float(model.optimizer.learning_rate) == float(plain.optimizer.learning_rate) < 0.89


def test_a_private_run_refuses_hidden_choices_and_has_a_history(owner, remote, served):
    table = owner.lend({"x": X, "y": Y}, remote, served, epsilon=2.0, delta=1e-5)
    net, privacy = gb.keras.SecretModel(linear(), remote), gb.Privacy(1.0, 1e-6, 1.0)
    for callback in EarlyStopping("loss"), ReduceLROnPlateau("loss"), TerminateOnNaN():
        with pytest.raises(gb.PolicyError, match="private weights hidden again"):
            net.fit(table["x"], table["y"], callbacks=[callback], privacy=privacy, **FIT)
    assert table.budget.epsilon == 2.0
    net.fit(table["x"], table["y"], callbacks=[decay()], privacy=privacy, **FIT)
    remote.export(net.sealed_history, path := owner.path())
    history = owner.open(path)
    assert_close(history["learning_rate"], 0.9 ** np.arange(1, 10))
    assert history["loss"].shape == (9,)
    assert np.isfinite(net.to_keras().get_weights()[0]).all()


def test_a_value_that_a_callback_assigns_after_the_stop_is_pointed_out(owner, remote, served):
    table, scale = owner.lend({"x": X, "y": Y}, remote, served), keras.Variable(1.0, name="scale")
    net = gb.keras.SecretModel(linear(loss=lambda y, p: scale * ops.square(y - p)), remote)
    anneal = LambdaCallback(on_epoch_begin=lambda epoch, logs: scale.assign(1 / (1 + epoch)))
    with pytest.warns(UserWarning, match="assigned to scale"):
        net.fit(table["x"], table["y"], callbacks=[anneal, EarlyStopping("loss")], **FIT)


def test_the_owner_opens_a_long_history_as_one_row_for_each_epoch(owner, remote, served):
    table, options = owner.lend({"x": X, "y": Y}, remote, served), {**FIT, "epochs": 75}
    gentle = {"optimizer": keras.optimizers.SGD, "run_eagerly": False, "jit_compile": False}
    expected = linear(**gentle).fit(BATCHES, epochs=75, shuffle=False, verbose=0).history["loss"]
    net, data = gb.keras.SecretModel(linear(**gentle), remote), (table["x"], table["y"])
    callbacks = [EarlyStopping("loss", patience=75)]
    net.fit(*data, validation_data=data, validation_freq=[70], callbacks=callbacks, **options)
    remote.export(net.sealed_history, path := owner.path())
    opened = owner.path().with_suffix(".csv")
    main(["open", str(path), "--key", str(owner.key), "-o", str(opened)])
    table = list(csv.DictReader(opened.read_text().splitlines()))
    assert list(table[0]) == ["epoch", "loss", "val_loss", "after_stop", "best"]
    assert [row["epoch"] for row in table] == list(map(str, range(75)))
    assert_close([float(row["loss"]) for row in table], expected)
    assert [row["epoch"] for row in table if row["val_loss"] not in ("", "nan")] == ["69"]


def test_a_metric_for_each_class_is_in_the_history_but_cannot_be_monitored(owner, remote, served):
    table = owner.lend({"x": X, "y": np.float32(X[:, :2] > 0)}, remote, served)
    net = gb.keras.SecretModel(compiled(lambda: mlp(2), metrics=[keras.metrics.F1Score()]), remote)
    with pytest.raises(gb.ShapeError, match=r"shape \(2,\). Monitor a single number"):
        net.fit(table["x"], table["y"], callbacks=[EarlyStopping("f1_score", mode="max")], **FIT)
    net.fit(table["x"], table["y"], **FIT)
    remote.export(net.sealed_history, path := owner.path())
    opened = path.with_suffix(".csv")
    main(["open", str(path), "--key", str(owner.key), "-o", str(opened)])
    assert np.loadtxt(opened, delimiter=",", skiprows=1).shape == (9, 4)


def test_a_gan_stops_with_both_its_optimizers(owner, remote, served):
    def train(wrap, x):
        keras.utils.set_random_seed(0)
        model = wrap(Adversarial())
        stop = EarlyStopping("maker", min_delta=9, patience=1, mode="min")
        model.fit(x, callbacks=[stop], **{**FIT, "epochs": 4})
        return model

    table = owner.lend({"x": X}, remote, served)
    train(lambda model: gb.keras.SecretModel(model, remote), table["x"]).save(path := owner.path())
    plain = train(lambda model: setattr(model, "run_eagerly", True) or model, X)
    assert int(plain.for_maker.iterations) == 2 * STEPS
    expected = [variable.read() for variable in named_variables(plain).values()]
    assert_close(list(owner.open(path).values()), expected)


def test_streamed_rows_stop_early_and_copies_that_cannot_fit_are_refused(
    cramped, small, monkeypatch
):
    def model(width):
        def build():
            return keras.Sequential([keras.Input((48,)), layers.Dense(width), layers.Dense(1)])

        return gb.keras.SecretModel(compiled(build, keras.optimizers.Adam), small)

    table = cramped.load(small)
    data, callbacks = (table["x"], table["x"][:, :1]), [best_of(0, monitor="loss", mode="max")]
    (net := model(2)).fit(*data, batch_size=500, epochs=3, verbose=0, callbacks=callbacks)
    history = cramped.exported(small, **net.sealed_history)
    assert list(history["after_stop"]) == [False, False, True]

    requests = record_requests(small, monkeypatch)
    with pytest.raises(gb.EnclaveError, match=r"copies of the model's.*serve --memory"):
        model(2200).fit(*data, batch_size=4, verbose=0, callbacks=callbacks)
    assert not [request for request in requests if request.get("loop")]


def test_weights_are_set_whole_or_not_at_all(box):
    net = gb.keras.SecretModel(linear(), box)
    kernel, bias = box.decrypt(net.get_weights())
    with pytest.raises(gb.ShapeError, match="got 1 weights, and the model has 2"):
        net.set_weights([kernel])
    with pytest.raises(gb.ShapeError, match=r"weight 1 \(.*bias\) has shape \(1,\), not \(2,\)"):
        net.set_weights([2 * kernel, np.zeros(2)])
    assert_close(box.decrypt(net.get_weights()), [kernel, bias], 0)
    net.set_weights([box.encrypt(kernel) * 2, [3.0]])
    assert_close(box.decrypt(net.predict(X, verbose=0)), X @ (2 * kernel) + 3)
    assert_close(net.to_keras().get_weights(), [2 * kernel, bias + 3])
