"""What a user waits for before any work is done."""

import statistics
import subprocess
import sys
import time

import numpy as np

import glovebox as gb

_IMPORT = "import time; t = time.perf_counter(); import {}; print(time.perf_counter() - t)"


def import_seconds(module: str) -> float:
    return float(subprocess.check_output([sys.executable, "-c", _IMPORT.format(module)]))


def start_seconds() -> float:
    start = time.perf_counter()
    with gb.Enclave() as box:
        box.decrypt(box.encrypt(1.0))
        return time.perf_counter() - start


def decrypt_seconds(calls: int) -> list[float]:
    """Each call records its expression anew."""
    with gb.Enclave() as box:
        x, times = box.encrypt(np.ones(10, np.float32)), []
        for _ in range(calls):
            start = time.perf_counter()
            box.decrypt(x * 2 + 1)
            times.append(time.perf_counter() - start)
    return times


def run(rounds: int) -> None:
    turns = [(import_seconds("glovebox"), import_seconds("numpy")) for _ in range(2 * rounds)]
    ours, numpy = zip(*turns, strict=True)
    figures = [
        ("`import glovebox`", ours, "300"),
        ("`import numpy`, which is part of that", numpy, ""),
        ("`gb.Enclave()`, to its first result", [start_seconds() for _ in range(rounds)], "1000"),
        ("`box.decrypt(x * 2 + 1)` of 10 values", decrypt_seconds(400 * rounds), "0.5"),
    ]
    print("| Wait | Median, ms | Target, ms |\n|---|---|---|")
    for name, times, target in figures:
        print(f"| {name} | {1000 * statistics.median(times):.3g} | {target} |")


if __name__ == "__main__":
    run(5)
