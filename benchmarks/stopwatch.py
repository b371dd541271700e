"""Checks from end to end that the time of a reply tells nothing of a cell, under the default grant.

It starts a `glovebox serve` on loopback, and seals a column of random bits. For each family of ops,
a bit chooses between two inputs on which a variable-time kernel would differ most. The host times
that program on the bit and on its negation, and guesses from which was slower. The first bits are
known to it, and teach it which way round to guess. Run nothing else meanwhile.

The exit status is 1 if the guesses beat chance under the default grant, or if they do not under
--allow-timing for a family whose fast kernels vary.
"""

import argparse
import contextlib
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from timing import machine

import glovebox as gb
from glovebox.core.op import OPS

KNOWN_BITS, PAIRS = 40, 3
CONFIDENCE = 0.999


class Family(NamedTuple):
    """`function` takes one of the two `inputs`, as the bit chooses, and then the `others`."""

    function: Callable[..., gb.Secret]
    inputs: tuple[np.ndarray, np.ndarray]
    others: tuple[np.ndarray, ...] = ()
    # Whether --allow-timing selects a kernel other than the constant-time one.
    has_fast_kernel: bool = True


def families(random: np.random.Generator) -> dict[str, Family]:
    def floats(*shape: int) -> np.ndarray:
        return random.uniform(-1, 1, shape).astype(np.float32)

    def dominant(a: np.ndarray) -> np.ndarray:
        return a + 2 * a.shape[-1] * np.eye(a.shape[-1], dtype=a.dtype)

    x, flags = floats(1 << 16), random.random(1 << 16) < 0.5
    integers, divisors = random.integers(1 << 62, size=1 << 16), random.integers(-9, 9, 1 << 16)
    table, ids = floats(16, 8), random.integers(32, size=1 << 15)  # Half are out of range.
    # Large enough for the blocked kernel with every instruction set. Only that one ends early.
    regular = dominant(floats(24, 129, 129))
    # With over 32 right sides these take the blocked kernel, and swaps are much of its work.
    in_order = dominant(floats(2000, 4, 4))
    shuffled = np.stack([random.permutation(a) for a in in_order])
    return {
        "sin": Family(OPS["sin"](), (x, x * 1e30)),
        "power": Family(lambda x: x**x, (abs(x), x * np.nan)),
        "division": Family(lambda a, b: b // a, (divisors, divisors * 0), (integers,)),
        "sort": Family(gb.argsort, (x, x * 0)),
        "argmax": Family(gb.argmax, (np.sort(x), x * np.nan), has_fast_kernel=False),
        "where": Family(gb.where, (flags, flags & False), (x, -x), has_fast_kernel=False),
        "lookup": Family(lambda ids, table: table[ids], (ids, ids * 0), (table,)),
        "scatter": Family(_scatter, (ids, ids * 0 + 99), (table, floats(len(ids), 8))),
        "pivoting": Family(gb.linalg.solve, (in_order, shuffled), (floats(2000, 4, 48),)),
        "singular": Family(gb.linalg.det, (regular, regular * 0)),
        "switching": Family(_outer_sums, (x[:384], x[:384] * 0), has_fast_kernel=False),
    }


def _outer_sums(x: gb.Secret) -> gb.Secret:
    """The same instructions for any values, but far fewer bits change if all are equal.

    Some processors then run a little faster, and repeating the sum adds that up.
    """
    for _ in range(64):
        x = gb.min(x[:, None] + x, axis=0) - gb.min(x)
    return x


def _scatter(ids: gb.Secret, table: gb.Secret, rows: gb.Secret) -> gb.Secret:
    return OPS["scatter_add"]()(table, ids, rows)


def lead(box: gb.Enclave, family: Family, arrays: list[gb.Secret], bit: gb.Secret) -> float:
    """How many seconds longer the reply takes for the bit than for its negation."""
    sides, times = box.compute([gb.where(bit == x, *arrays[:2]) for x in (1, 0)]), ([], [])
    for turn in range(2 * PAIRS):
        side = (turn + turn // 2) % 2
        result = family.function(sides[side], *arrays[2:])
        start = time.perf_counter()
        box.compute(result)
        times[side].append(time.perf_counter() - start)
    return min(times[0]) - min(times[1])


def right_guesses(box: gb.Enclave, family: Family, column: gb.Secret, bits: np.ndarray) -> int:
    arrays = box.compute([box.encrypt(x) for x in (*family.inputs, *family.others)])
    slower = np.array([lead(box, family, arrays, column[i]) > 0 for i in range(len(bits))])
    agrees = slower == bits
    return int(np.sum(agrees[KNOWN_BITS:] == (agrees[:KNOWN_BITS].mean() >= 0.5)))


def interval(right: int, count: int) -> tuple[float, float]:
    """Wilson's, for the share of right guesses."""
    z = statistics.NormalDist().inv_cdf((1 + CONFIDENCE) / 2)
    middle, half = right + z * z / 2, z * math.sqrt(right * (count - right) / count + z * z / 4)
    return (middle - half) / (count + z * z), (middle + half) / (count + z * z)


@contextlib.contextmanager
def loaded_bits(bits: np.ndarray) -> Iterator[tuple[gb.Enclave, list[gb.Secret]]]:
    """A new server, and the bits in it under the default grant and under one that allows timing."""
    command = [sys.executable, "-m", "glovebox", "serve", "--listen", "127.0.0.1:0"]
    with contextlib.ExitStack() as stack:
        quiet = os.environ | {"OMP_NUM_THREADS": "1"}  # More threads would only add noise.
        server = subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=quiet)
        stack.enter_context(server)
        stack.callback(server.kill)
        _, _, address, _, fingerprint = server.stdout.readline().split()
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        box = stack.enter_context(gb.Enclave.connect(address, trust_key=fingerprint))
        gb.owner.keygen(key := folder / "key")
        columns = []
        for allowed in False, True:
            table, grant = folder / f"{allowed}.sealed", folder / f"{allowed}.grant"
            gb.owner.seal({"bit": bits}, key, table)
            where = {"enclave": address, "trust_key": fingerprint}
            gb.owner.grant(table, key, grant, **where, allow_timing=allowed)
            columns.append(box.load(table, grant=grant)["bit"])
        yield box, columns


def main() -> int:
    random = np.random.default_rng()
    every = families(random)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=every, action="append")
    parser.add_argument("--bits", type=int, default=500, help="to guess for each family and grant")
    options = parser.parse_args()
    if options.bits < 20:
        parser.error("--bits must be at least 20, or no result could be told from chance")
    # As many ones as zeros, so that a constant guess is right half the time.
    bits = np.concatenate([random.permutation(n) % 2 for n in (KNOWN_BITS, options.bits)])
    print(f"{machine()}. Right guesses of {options.bits} bits, with {CONFIDENCE:.1%} intervals.\n")
    print("| Family | Default grant | `--allow-timing` | |\n|---|---|---|---|")
    failed = False
    with loaded_bits(bits) as (box, columns):
        for name in options.only or every:
            family, cells, leaks = every[name], [], []
            for column in columns:
                right = right_guesses(box, family, column, bits)
                low, high = interval(right, options.bits)
                cells.append(f"{right / options.bits:.1%} ({low:.0%} to {high:.0%})")
                leaks.append(not low <= 0.5 <= high)
            note = "" if family.has_fast_kernel else "Both grants run the same kernel"
            if leaks != [False, family.has_fast_kernel]:
                failed = True
                note = "LEAKS" if leaks[0] or leaks[1] else "MISSES the fast kernel's leak"
            print(f"| {name} | {' | '.join(cells)} | {note} |", flush=True)
    return failed


if __name__ == "__main__":
    sys.exit(main())
