"""A DeepCrossing training step on a sealed table, beside plain Keras's on the same rows."""

import argparse
import functools
import tempfile
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from timing import in_turn, machine

import glovebox as gb
from glovebox.cli.deep_crossing import deep_crossing

# The shape of Criteo's click logs.
CATEGORIES, NUMBERS, VOCABULARY = 26, 13, 500
STEPS = {32: 150, 512: 30}


def sealed_table(box: gb.Enclave, rows: int) -> tuple[list[gb.Secret], gb.Secret]:
    random = np.random.default_rng(0)
    columns = {
        f"c{i}": random.integers(VOCABULARY, size=rows, dtype="i4") for i in range(CATEGORIES)
    }
    columns |= {f"n{i}": random.normal(size=rows) for i in range(NUMBERS)}
    columns["label"] = random.integers(2, size=rows)
    with tempfile.TemporaryDirectory() as folder:
        key, sealed = Path(folder, "owner.key"), Path(folder, "table.sealed")
        gb.owner.keygen(key)
        gb.owner.seal(columns, key, sealed)
        table = box.load(sealed, key=key)
    numbers = table.features([f"n{i}" for i in range(NUMBERS)])
    return [*(table[f"c{i}"] for i in range(CATEGORIES)), numbers], table["label"]


def model(optimizer: str, xla: bool = False) -> keras.Model:
    keras.utils.set_random_seed(0)
    built = deep_crossing([VOCABULARY] * CATEGORIES, NUMBERS)
    built.compile(optimizer, "binary_crossentropy", jit_compile=xla)
    return built


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    tf.get_logger().setLevel("ERROR")
    print(f"{machine()}; TensorFlow {tf.__version__}, Keras {keras.__version__}")
    print("| Batch | Optimizer | Glovebox, ms | Keras, ms | Keras with XLA, ms | Ratio |")
    print("|---|---|---|---|---|---|")
    with gb.Enclave() as box:
        for batch, steps in STEPS.items():
            secret = sealed_table(box, batch * steps)
            plain = box.decrypt(secret)
            for optimizer in ("SGD", "Adam"):
                sides = {
                    "ours": (gb.keras.SecretModel(model(optimizer), box), secret),
                    "keras": (model(optimizer), plain),
                    "xla": (model(optimizer, xla=True), plain),
                }
                runs = {
                    name: functools.partial(net.fit, *data, batch_size=batch, verbose=0)
                    for name, (net, data) in sides.items()
                }
                ours, *peers = (1000 * time / steps for time in in_turn(runs, rounds).values())
                cells = [f"{time:.1f}" for time in (ours, *peers)] + [f"{ours / min(peers):.2f}"]
                print(f"| {batch} | {optimizer} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
