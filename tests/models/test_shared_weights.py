"""Trained weights belong to a variable in an enclave, whichever wrapper or function uses it."""

import contextlib
import gc

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from support import Served
from twins import assert_close, compiled, rows

import glovebox as gb
from glovebox.host import runtime_of

X, Y = rows(16, 4), rows(16, 1, seed=2)
FIT = {"batch_size": 8, "shuffle": False, "verbose": 0}
OUTDATED = "from before the enclave trained"
pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def model(*middle, optimizer=lambda: keras.optimizers.Adam(0.1)):
    def build():
        encoder = keras.Sequential([keras.Input((4,)), layers.Dense(3, "tanh")], name="encoder")
        return keras.Sequential(
            [keras.Input((4,)), encoder, *(m() for m in middle), layers.Dense(1)]
        )

    return compiled(build, optimizer)


def trained(box, *middle, data=(X, Y)):
    (net := gb.keras.SecretModel(ours := model(*middle), box)).fit(*data, **FIT)
    return net, ours


def predicted(box, net):
    return box.decrypt(net.predict(X, verbose=0))


@pytest.fixture(scope="module")
def plain():
    (twin := model()).fit(X, Y, **FIT)
    return twin


def test_other_wrappers_and_functions_see_the_trained_weights(box, plain):
    ours, x = trained(box)[1], box.encrypt(X)
    gc.collect()  # The wrapper is gone, and the weights stay.
    encoder, codes = ours.layers[0], plain.layers[0](X).numpy()
    dense = encoder.layers[0]
    assert_close(predicted(box, gb.keras.SecretModel(ours, box)), plain(X).numpy())
    assert_close(predicted(box, gb.keras.SecretModel(encoder, box)), codes)
    assert_close(predicted(box, gb.keras.SecretModel(keras.Sequential([dense]), box)), codes)
    for fn in (dense, lambda x: encoder(x), lambda x: tf.tanh(x @ dense.kernel + dense.bias)):
        for given in (x, X):
            assert_close(box.decrypt(gb.tensorflow.function(fn)(given)).numpy(), codes)
    assert_close(box.decrypt(gb.tanh(x @ dense.kernel + dense.bias)).numpy(), codes)


def test_two_models_train_a_shared_layer_in_turn(box):
    def story(wrap):
        first = model()
        second = keras.Sequential([first.layers[0], layers.Dense(1)])
        second.compile("sgd", "mae", run_eagerly=True)
        nets = [wrap(first), wrap(second)]
        for net in nets * 2:
            net.fit(X, Y, **FIT)
        return nets

    nets = story(lambda m: gb.keras.SecretModel(m, box))
    for net, twin in zip(nets, story(lambda m: m), strict=True):
        assert_close(net.to_keras().get_weights(), twin.get_weights())


def test_a_function_follows_later_training_and_a_tape_differentiates_it(box, plain):
    net, x = gb.keras.SecretModel(ours := model(), box), box.encrypt(X)
    call = gb.tensorflow.function(ours)
    assert_close(box.decrypt(call(x)).numpy(), ours(X).numpy())
    net.fit(X, Y, **FIT)
    assert_close(box.decrypt(call(x)).numpy(), plain(X).numpy())
    with tf.GradientTape(persistent=True) as tape:
        losses = box.decrypt(call(x).sum()), tf.reduce_sum(plain(X))
    found, expected = map(tape.gradient, losses, (ours.weights, plain.weights))
    assert_close([g.numpy() for g in found], [g.numpy() for g in expected])


def test_a_function_in_training_mode_goes_on_from_the_enclaves_seeds_and_statistics(box):
    middle = layers.BatchNormalization, lambda: layers.Dropout(0.5)
    (twin := model(*middle)).fit(X, Y, **FIT)
    net, ours = trained(box, *middle)
    for _ in range(2):
        found = box.decrypt(gb.tensorflow.function(ours)(box.encrypt(X), training=True))
        assert_close(found.numpy(), twin(X, training=True).numpy(), 1e-3)
    assert_close(predicted(box, net), twin(X).numpy(), 1e-3)


def test_the_label_goes_wherever_the_weights_go(owner, remote, served, plain):
    table = owner.lend({"x": X, "y": Y}, remote, served)
    encoder = trained(remote, data=(table["x"], table["y"]))[1].layers[0]
    call, part = gb.tensorflow.function(encoder), gb.keras.SecretModel(encoder, remote)
    for codes in (part.predict(X, verbose=0), call(X)):
        with pytest.raises(gb.PolicyError):
            remote.decrypt(codes)
        remote.export({"codes": codes}, path := owner.path())
        assert_close(owner.open(path)["codes"], plain.layers[0](X).numpy())
    with pytest.raises(gb.PolicyError):
        part.to_keras()
    with pytest.raises(gb.UnsupportedError, match=r"outside tf\.function"):
        tf.function(lambda x: remote.decrypt(call(x)), autograph=False)(X)


def test_a_part_of_a_privately_trained_model_is_sealed_for_the_owner(owner, remote, served):
    table = owner.lend({"x": X, "y": Y}, remote, served, epsilon=1, delta=1e-5)
    net = gb.keras.SecretModel(ours := model(), remote)
    net.fit(table["x"], table["y"], privacy=gb.Privacy(1, 1e-5, 1), **FIT)
    gb.keras.SecretModel(ours.layers[0], remote).save(path := owner.path())
    assert_close(owner.open(path)["model/0"], net.to_keras().get_weights()[0], 0)


def test_a_part_knows_how_its_rows_were_encoded(owner, box):
    table = owner.lend(dict(zip("abcd", X.T, strict=True)), box)
    encoder = trained(box, data=(table.features(list("abcd")), Y))[1].layers[0]
    part = gb.keras.SecretModel(encoder, box)
    for use in (lambda x: part.predict(x, verbose=0), gb.tensorflow.function(lambda x: encoder(x))):
        use(table.features(list("abcd")))
        with pytest.warns(UserWarning, match="another order"):
            use(table.features(list("bacd")))


def test_each_fold_starts_afresh_from_weights_that_the_host_never_saw_change(box):
    ours, results = model(lambda: layers.Dropout(0.5)), []
    initial = ours.get_weights()
    for _ in range(2):
        ours.set_weights(initial)
        (net := gb.keras.SecretModel(ours, box)).fit(X, Y, **FIT)
        results.append(predicted(box, net))
    assert_close(*results, 0)
    with pytest.warns(UserWarning, match="fit continues from those"):
        gb.keras.SecretModel(ours, box).fit(X, Y, **FIT)


def test_an_assignment_after_training_wins_as_in_keras(box):
    def story(wrap):
        net = wrap(own := model())
        head = own.layers[1].get_weights()
        net.fit(X, Y, **FIT)
        own.layers[1].set_weights(head)
        net.fit(X, Y, **FIT)
        own.layers[1].bias.assign([7.0])
        return net

    net = story(lambda m: gb.keras.SecretModel(m, box))
    assert_close(net.to_keras().get_weights(), story(lambda m: m).get_weights())


def test_outdated_weights_are_warned_of_and_do_not_replace_the_trained_ones(box, plain):
    net, ours = trained(box)
    uses = [
        lambda: ours(X),
        lambda: tf.function(ours, autograph=False)(X),
        lambda: keras.models.clone_model(ours).set_weights(ours.get_weights()),
        lambda: ours.set_weights(ours.get_weights()),
    ]
    for use in uses:
        with pytest.warns(UserWarning, match=OUTDATED) as caught:
            use()
        assert {w.filename for w in caught if w.category is UserWarning} == {__file__}
    with pytest.warns(UserWarning, match="enclave keeps its own"):
        assert_close(predicted(box, net), plain(X).numpy())
    assert_close(net.to_keras()(X).numpy(), plain(X).numpy())


def test_a_new_wrapper_says_when_it_starts_from_rewritten_weights(box):
    ours = trained(box)[1]
    with pytest.warns(UserWarning, match=OUTDATED):
        ours.set_weights([2 * weight for weight in ours.get_weights()])
    with pytest.warns(UserWarning, match="that training is lost"):
        found = predicted(box, gb.keras.SecretModel(ours, box))
    assert_close(found, ours(X).numpy())


def test_another_enclave_warns_until_the_weights_are_fetched(box, remote, plain):
    net, ours = trained(box)
    call, other = gb.tensorflow.function(ours), gb.keras.SecretModel(ours, remote)
    uses = [lambda: other.predict(X, verbose=0), lambda: call(remote.encrypt(X))]
    for use in uses:
        with pytest.warns(UserWarning, match="trained in another enclave"):
            use()
    net.to_keras()
    for use in uses:
        assert_close(np.asarray(remote.decrypt(use())), plain(X).numpy())


@pytest.mark.parametrize("copies", [1, 3])
def test_to_keras_brings_the_optimizers_whole_state_or_none(owner, remote, served, plain, copies):
    size = 4 * plain.count_params()
    table = owner.lend({"x": X, "y": Y}, remote, served, reveal_bytes=copies * size)
    net, ours = trained(remote, data=(table["x"], table["y"]))
    short = pytest.warns(UserWarning, match="not the optimizer's state")
    with short if copies == 1 else contextlib.nullcontext():
        assert_close(net.to_keras().get_weights(), plain.get_weights())
    found, expected = ([v.numpy() for v in m.optimizer.variables] for m in (ours, plain))
    if copies == 1:
        expected = [0, 0.1, *map(np.zeros_like, expected[2:])]
    assert_close(found, expected)
    # The host has paid for these weights, so a new wrapper's results cost nothing more.
    assert table.budget.reveal_bytes == 0
    assert_close(predicted(remote, gb.keras.SecretModel(ours, remote)), plain(X).numpy())


def test_dropped_models_make_room_for_new_ones():
    def wide():
        binned = layers.Discretization(num_bins=2)
        parts = [keras.Input((4,)), binned, layers.Normalization(), layers.Dense(100_000)]
        net = gb.keras.SecretModel(model := keras.Sequential(parts), box)
        net.adapt(binned, box.encrypt(X))
        net.adapt(parts[2], X)
        model.compile("sgd", lambda _, y: keras.ops.mean(y, -1))
        net.fit(X[:1], Y[:1], verbose=0)

    with Served("--memory", "12M") as server, server.connect() as box:
        gc.disable()
        try:
            for _ in range(6):  # Each keeps 2 MB.
                wide()
        finally:
            gc.enable()
        gc.collect()
        gc.collect()  # A layer's boundaries go once the layer has.
        assert not runtime_of(box).session.variables
