"""A person as the unit: what `grant` and a run cost, and three ways to use a person's rows."""

import argparse
import functools
import tempfile
import time
from pathlib import Path

import numpy as np
import peak_memory
from grants import grant
from scipy.special import expit
from timing import in_turn, machine

import glovebox as gb
from glovebox.enclave.dp import accountant

PERSONS, MEAN_ROWS, FEATURES, BATCH, EPOCHS, DELTA = 5000, 5, 50, 512, 10, 1e-6
WAYS = ("one row, as Glovebox does", "the mean of their rows", "every row, N times the noise")


def visits(random, truth):
    """Each person's number of rows, and all rows. Half of a feature's variance is the person's."""
    sizes = random.geometric(1 / MEAN_ROWS, PERSONS)
    x = random.normal(size=(PERSONS, FEATURES)).repeat(sizes, 0)
    x = (x + random.normal(size=x.shape)) / np.sqrt(2 * FEATURES)
    return sizes, x, random.random(len(x)) < expit(x @ truth)


def clipped(gradients):
    return gradients / np.maximum(1, np.linalg.norm(gradients, axis=1, keepdims=True))


def noisy_sum(way, random, gradients, starts, counts, max_rows, noise):
    """Of the sampled persons, whose chosen rows are `counts` from `starts` on."""
    if way == WAYS[0]:
        terms = clipped(gradients(starts + random.integers(counts)))
    else:
        firsts = np.cumsum(counts) - counts
        rows = gradients((starts - firsts).repeat(counts) + np.arange(counts.sum()))
        if way == WAYS[1]:
            terms = clipped(np.add.reduceat(rows, firsts) / counts[:, None])
        else:
            terms, noise = clipped(rows), noise * max_rows
    return terms.sum(0) + random.normal(0, noise, FEATURES)


def simulate(way, max_rows, adam, learning_rate, seed):
    """A logistic regression's accuracy and log loss on new persons, at epsilon 1, in NumPy."""
    random = np.random.default_rng(seed)
    truth = random.normal(0, 3, FEATURES)
    (sizes, x, y), (_, x_test, y_test) = visits(random, truth), visits(random, truth)
    starts, counts = np.cumsum(sizes) - sizes, np.minimum(sizes, max_rows)
    rate, steps = BATCH / len(x), EPOCHS * -(-len(x) // BATCH)
    noise = accountant.calibrate(1, rate, steps, DELTA)
    weights, first, second = np.zeros((3, FEATURES))

    def gradients(rows):
        return (expit(x[rows] @ weights) - y[rows])[:, None] * x[rows]

    for step in range(1, steps + 1):
        taken = random.random(PERSONS) < rate
        total = noisy_sum(way, random, gradients, starts[taken], counts[taken], max_rows, noise)
        update = total / BATCH
        if adam:
            first, second = 0.9 * first + 0.1 * update, 0.999 * second + 0.001 * update**2
            update = first / (1 - 0.9**step) / np.sqrt(second / (1 - 0.999**step))
        weights -= learning_rate * update
    loss = np.logaddexp(0, np.where(y_test, -1, 1) * (x_test @ weights)).mean()
    return ((x_test @ weights > 0) == y_test).mean() * 100, loss


def compare_ways():
    settings = [(10, True, 0.03), (100, True, 0.03), (10, False, 2), (10, False, 10)]
    print("Accuracy in % and log loss, for (max_rows, Adam or not, learning rate) in", settings)
    for way in WAYS:
        found = [np.mean([simulate(way, *x, seed) for seed in range(5)], 0) for x in settings]
        print(f"{way:30}", *(f"{accuracy:.1f}, {loss:.3f} |" for accuracy, loss in found))


def grant_by_person(sealed, key):
    with gb.Enclave() as box:
        start = time.perf_counter()
        path = grant(box, sealed, key, epsilon=1, delta=1e-9, person="who", max_rows=10)
        print(f"grant: {time.perf_counter() - start:.1f} s, {path.stat().st_size / 1e6:.0f} MB")


def time_grant(folder, key, rows):
    who = np.random.default_rng(0).integers(rows // MEAN_ROWS, size=rows)
    gb.owner.seal({"who": who}, key, sealed := folder / "large.sealed", id="who")
    before, peak = peak_memory.of_new_process(functools.partial(grant_by_person, sealed, key))
    print(f"Its memory for {rows:,} rows: {peak - before:.0f} MB beside the imports")


def time_training(folder, key, rounds):
    import keras

    random = np.random.default_rng(0)
    sizes, x, y = visits(random, random.normal(0, 3, FEATURES))
    columns = {"who": np.arange(PERSONS).repeat(sizes), "x": x.astype("f4"), "y": y.astype("f4")}
    units, sides = {"rows": {}, "persons": {"person": "who", "max_rows": 10}}, {}
    with gb.Enclave() as box:
        for name, unit in units.items():
            gb.owner.seal(columns, key, sealed := folder / f"{name}.sealed")
            table = box.load(sealed, grant=grant(box, sealed, key, epsilon=99, delta=1e-4, **unit))
            layers = [keras.layers.Dense(64, "relu"), keras.layers.Dense(1, "sigmoid")]
            model = keras.Sequential([keras.Input((FEATURES,)), *layers])
            model.compile("adam", "binary_crossentropy")
            sides[name] = functools.partial(
                gb.keras.SecretModel(model, box).fit,
                table["x"],
                table["y"],
                batch_size=BATCH,
                epochs=EPOCHS,
                verbose=0,
                privacy=gb.Privacy(1, DELTA, 1),
            )
        for name, seconds in in_turn(sides, rounds).items():
            print(f"A private fit on {len(x):,} rows that protects {name}: {seconds:.2f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["ways", "grant", "fit"])
    parser.add_argument("--rows", type=int, default=10_000_000, help="for the part `grant`")
    parser.add_argument("--rounds", type=int, default=3, help="for the part `fit`")
    options = parser.parse_args()
    print(machine())
    with tempfile.TemporaryDirectory() as name:
        gb.owner.keygen(key := Path(name) / "owner.key")
        if options.part == "ways":
            compare_ways()
        elif options.part == "grant":
            time_grant(Path(name), key, options.rows)
        else:
            time_training(Path(name), key, options.rounds)


if __name__ == "__main__":
    main()
