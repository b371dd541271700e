"""Times the two kernels of boosted trees on each instruction set, on 1,000,000 x 30 binned rows."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from timing import in_turn, machine

from glovebox.core import native
from glovebox.core.threads import thread_count

ROWS, COLUMNS, BINS, DEPTH = 1_000_000, 30, 64, 6
NODES = 1, 2, 4, 8, 16, 32


def milliseconds(kernels: Any) -> list[float]:
    """Of a histogram for each of NODES, and then of the leaves of one tree."""
    random, inner = np.random.default_rng(0), 2**DEPTH - 1
    binned = random.integers(0, BINS, (ROWS, 32), np.uint8).view(np.int32)
    terms = random.standard_normal((ROWS, 2), np.float32)
    calls: dict[str, Callable[[], object]] = {}
    for nodes in NODES:
        inputs = binned, random.integers(0, nodes, ROWS, np.int32), terms, (BINS,) * COLUMNS
        out = np.empty((nodes, COLUMNS, BINS, 2))
        calls[f"{nodes}"] = functools.partial(kernels.tree_histogram, *inputs, out, thread_count())
    shapes = (1, inner), (1, inner, BINS // 32), (1, inner + 1), (ROWS, 1)
    arrays = [random.integers(0, COLUMNS, shape, np.int32) for shape in shapes]
    calls["leaves"] = functools.partial(kernels.tree_leaves, binned, *arrays, thread_count())
    return [1000 * seconds for seconds in in_turn(calls, 3, pause=0).values()]


def main() -> None:
    print(f"{machine()}\n")
    print("| Kernels | Histogram of", " | ".join(map(str, NODES)), "nodes | Leaves |")
    for kernels in native.module().targets:
        cells = " | ".join(f"{time:.1f}" for time in milliseconds(kernels))
        print(f"| {kernels.__name__.split('.')[-1]} | {cells} |")


if __name__ == "__main__":
    main()
