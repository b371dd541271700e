"""Clients that train in one enclave share its memory, and none dies for lack of it."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import keras
import numpy as np
import pytest
from support import Served, fill
from twins import assert_close, compiled, mlp

import glovebox as gb

QUIET = {"batch_size": 2000, "shuffle": False, "verbose": 0}


def model():
    built = compiled(mlp, run_eagerly=False)
    built.build((None, 49))
    return built


def test_eight_clients_train_on_a_54_mb_table_in_256_mb(owner):
    x = np.random.default_rng(0).standard_normal((270_000, 49), np.float32)
    sealed, plain = owner.seal({"x": x, "y": x[:, 0]}), model()
    plain.fit(x, x[:, 0], epochs=2, **QUIET)
    with Served("--memory", "256M") as server, ExitStack() as stack:
        grant, together = owner.grant(sealed, server, open=True), threading.Barrier(8, timeout=300)
        boxes = [stack.enter_context(server.connect()) for _ in range(8)]
        nets = [gb.keras.SecretModel(model(), box) for box in boxes]

        def train(box, net):
            together.wait()
            table = box.load(sealed, grant=grant)
            together.wait()
            net.fit(table["x"], table["y"], epochs=2, **QUIET)
            box.export({"score": net.predict(table["x"], 2000, verbose=0)}, path := owner.path())
            return path

        with ThreadPoolExecutor(8) as threads:
            paths = list(threads.map(train, boxes, nets))
        for net, path in zip(nets, paths, strict=True):
            assert_close(net.to_keras().get_weights(), plain.get_weights())
            assert_close(owner.open(path)["score"][::1000], plain(x[::1000]).numpy())


@pytest.mark.parametrize("validated", [False, True])
def test_a_private_fit_ends_with_its_model_though_another_client_fills_the_memory(owner, validated):
    x = np.random.default_rng(0).standard_normal((4000, 49), np.float32)
    with Served("--memory", "32M") as server, server.connect() as box, server.connect() as other:
        table = owner.lend({"x": x, "y": x[:, 0]}, box, server, epsilon=8, delta=1e-5)
        net, ballast, data = gb.keras.SecretModel(model(), box), [], (table["x"], table["y"])
        crowd = keras.callbacks.LambdaCallback(
            on_epoch_begin=lambda *_: ballast.extend(fill(other))
        )
        net.fit(
            *data,
            batch_size=200,
            epochs=20,
            verbose=0,
            validation_data=data if validated else None,
            callbacks=[crowd],
            privacy=gb.Privacy(8, 1e-5, 3),
        )
        ballast.extend(fill(other))
        errors = [np.mean((np.ravel(m(x)) - x[:, 0]) ** 2) for m in (net.to_keras(), model())]
        assert errors[0] < errors[1] / 2
        assert table.budget.epsilon == 0
