"""Keras's fit on a pool of two one-thread enclaves, beside one such enclave, on a local Ray.

Run it with no route out: python tests/isolated.py python benchmarks/pool_training.py
"""

import argparse
import math
import os
import tempfile
import time
from contextlib import ExitStack, nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import keras
import numpy as np
from grants import grant
from timing import in_turn, machine

import glovebox as gb
from glovebox.host import runtime_of
from glovebox.training.parallel import jobs
from glovebox.training.parallel.costs import always_split

FEATURES, WIDTHS = 64, (1024, 1024, 896)
BATCHES = 16_384, 4096, 2048, 512
TARGET = 1.5
# What the estimate assumes of the network: 10 Gbit/s.
NETWORK_SECONDS_PER_MB = 0.0008


class Side(NamedTuple):
    box: gb.Enclave
    table: Any


def network(side: Side, widths: tuple[int, ...]) -> Any:
    layers = [keras.layers.Dense(width, "relu") for width in widths]
    model = keras.Sequential([keras.Input((FEATURES,)), *layers, keras.layers.Dense(1)])
    model.compile("adam", "mse")
    return gb.keras.SecretModel(model, side.box)


def fit_seconds(
    sides: list[Side], nets: list[Any], batch: int, steps: int, rounds: int
) -> list[float]:
    """On each side, a whole shuffled fit. Only the largest batch is split by the pool's choice."""

    def call(side: Side, net: Any) -> Any:
        x, y = (side.table[name][: batch * steps] for name in "xy")
        return lambda: net.fit(x, y, batch_size=batch, verbose=0)

    calls = {str(at): call(*pair) for at, pair in enumerate(zip(sides, nets, strict=True))}
    with always_split() if batch < BATCHES[0] else nullcontext():
        return list(in_turn(calls, rounds, pause=0.05).values())


def two_row_seconds(sides: list[Side], nets: list[Any], rounds: int) -> tuple[float, float, float]:
    """A step on one enclave, and what the pool adds to each step and to each call of fit."""
    few, many = 2, 22
    short, long = (fit_seconds(sides, nets, 2, steps, rounds) for steps in (few, many))
    alone, pooled = ((b - a) / (many - few) for a, b in zip(short, long, strict=True))
    return alone, pooled - alone, short[1] - short[0] - few * (pooled - alone)


def job_seconds(pool: gb.Enclave, count: int = 500) -> float:
    """What the driver takes for each job, when it has many to hand out."""
    team, start = runtime_of(pool).team, time.perf_counter()
    team.wait([team.submit(at % 2, jobs.forget_replica, "none") for at in range(count)])
    return (time.perf_counter() - start) / count


def run(sides: list[Side], steps: int, rounds: int) -> None:
    nets = [network(side, WIDTHS) for side in sides]
    size = 4e-6 * sum((a + 1) * b for a, b in zip((FEATURES, *WIDTHS), (*WIDTHS, 1), strict=True))
    print(f"\n{size:.1f} MB of weights, Adam, the default grant\n")
    print("| Batch | One enclave, ms a step | Pool of two, ms | Speed-up |\n|---|---|---|---|")
    times = {}
    for batch in BATCHES:
        one, two = (whole / steps for whole in fit_seconds(sides, nets, batch, steps, rounds))
        print(f"| {batch:,} | {1e3 * one:.0f} | {1e3 * two:.0f} | {one / two:.2f} |", flush=True)
        times[batch] = one, two
    one, two = times[BATCHES[0]]
    print(f"\nThe target of {TARGET} is {'met' if one / two >= TARGET else 'MISSED'}.")

    # On two rows, nearly all that a pool adds to a step is its exchange.
    _, fixed, _ = two_row_seconds(sides, [network(side, ()) for side in sides], rounds)
    update, exchange, per_call = two_row_seconds(sides, nets, rounds)
    per_mb, per_job = (exchange - fixed) / size, job_seconds(sides[1].box)
    print(f"An exchange: {1e3 * fixed:.1f} ms, and {1e3 * per_mb:.1f} ms for each MB.")
    print(f"Sending out the state and getting it back: {1e3 * per_call:.0f} ms.")
    print(f"The update: {1e3 * update:.1f} ms. The driver: {1e3 * per_job:.2f} ms for each job.")

    print("\nAn estimate\n\n| Machines | Batch | ms a step | Speed-up |\n|---|---|---|---|")
    for machines, batch in (8, 16_384), (64, 16_384), (8, 262_144), (64, 262_144):
        work, exchanges = (one - update) * batch / BATCHES[0], 2 * math.ceil(math.log2(machines))
        sent = 2 * size * (machines - 1) / machines
        step = work / machines + update + exchanges * fixed
        step += sent * (per_mb + NETWORK_SECONDS_PER_MB)
        step = max(step, machines * (exchanges + 1) * per_job)
        print(f"| {machines} | {batch:,} | {1e3 * step:.0f} | {(work + update) / step:.1f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--steps", type=int, default=6, help="in each timed call of fit")
    options = parser.parse_args()
    print(machine())
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        key, sealed, roster, shared = (folder / name for name in ("key", "t", "roster", "grant"))
        x = (
            np.random.default_rng(0)
            .normal(size=(options.steps * BATCHES[0], FEATURES))
            .astype("f4")
        )
        gb.owner.keygen(key)
        gb.owner.seal({"x": x, "y": np.sin(x[:, 0])}, key, sealed)
        os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"
        box = stack.enter_context(gb.Enclave())
        pool = stack.enter_context(gb.ray.Pool(2, num_cpus=1))
        gb.owner.grant(sealed, key, shared, trust_key=pool.write_roster(roster), roster=roster)
        alone = Side(box, box.load(sealed, grant=grant(box, sealed, key)))
        run([alone, Side(pool, pool.load(sealed, grant=shared))], options.steps, options.rounds)


if __name__ == "__main__":
    main()
