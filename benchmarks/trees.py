"""Times boosted trees under the default grant: beside LightGBM, and on ten times the rows.

python benchmarks/trees.py [peer] [scale] [--rows 1000000] [--trees 100] [--rounds 1]

`peer` needs lightgbm. Both sides start from a table that is loaded, and their time includes finding
the bins. `scale` serves an enclave with `--memory 512M`, and needs 1.3 GB in the temporary folder.
"""

import argparse
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from grants import grant
from timing import in_turn, machine

import glovebox as gb
from glovebox.frame.table import Table

COLUMNS, DEPTH, BINS, MEMORY = 30, 6, 64, "512M"
CHECKED_ROWS = 100_000


def made_up(rows: int) -> dict[str, np.ndarray]:
    """The label depends on many columns and their products, so that trees grow to full depth."""
    random = np.random.default_rng(0)
    x = random.standard_normal((rows, COLUMNS), np.float32)
    score = x @ np.linspace(0, 0.5, COLUMNS, dtype=np.float32)
    score += x[:, 0] * x[:, -1] + np.sin(2 * x[:, 1]) + np.abs(x[:, 2]) - 1
    return {"x": x, "label": score > random.logistic(size=rows)}


def fitted(table: Table, trees: int) -> gb.trees.BoostingClassifier:
    model = gb.trees.BoostingClassifier(
        n_estimators=trees, max_depth=DEPTH, max_bins=BINS, verbose=False
    )
    return model.fit(table["x"], table["label"])


def accuracy(box: gb.Enclave, model: gb.trees.BoostingClassifier, table: Table, key: Path) -> float:
    """On the first rows, as the owner opens it."""
    score = model.score(table["x"][:CHECKED_ROWS], table["label"][:CHECKED_ROWS])
    box.export({"accuracy": score}, result := key.with_name("result"))
    found = float(gb.owner.open(result, key)["accuracy"])
    result.unlink()
    return found


def peer(key: Path, rows: int, trees: int, rounds: int) -> None:
    import lightgbm

    columns, models = made_up(rows), {}
    parameters = {
        "objective": "binary",
        "max_depth": DEPTH,
        "num_leaves": 2**DEPTH,
        "max_bin": BINS - 1,
        "lambda_l2": 1,
        "num_threads": os.cpu_count(),
        "verbose": -1,
    }
    gb.owner.seal(columns, key, sealed := key.with_name("peer.sealed"))
    with gb.Enclave() as box:
        table = box.load(sealed, grant=grant(box, sealed, key))

        def ours() -> None:
            models["ours"] = fitted(table, trees)

        def theirs() -> None:
            data = lightgbm.Dataset(columns["x"], columns["label"])
            models["theirs"] = lightgbm.train(parameters, data, trees)

        times = in_turn({"ours": ours, "theirs": theirs}, rounds)
        our_accuracy = accuracy(box, models["ours"], table, key)
    guesses = models["theirs"].predict(columns["x"][:CHECKED_ROWS]) > 0.5
    their_accuracy = np.mean(guesses == columns["label"][:CHECKED_ROWS])
    print(f"\n| {rows:,} rows | Seconds | Accuracy on training rows |\n|---|---|---|")
    print(f"| Glovebox | {times['ours']:.2f} | {our_accuracy:.4f} |")
    print(f"| LightGBM {lightgbm.__version__} | {times['theirs']:.2f} | {their_accuracy:.4f} |")
    print(f"\nRatio: {times['ours'] / times['theirs']:.2f}. Target: 2 with AVX-512, 5 with AVX2.")


@contextmanager
def served(sealed: Path, key: Path) -> Iterator[tuple[gb.Enclave, Table, int]]:
    """A connection to a new enclave, the table in it, and its process id."""
    command = [sys.executable, "-m", "glovebox", "serve", "--memory", MEMORY]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            _, _, address, _, fingerprint = server.stdout.readline().split()
            path = sealed.with_suffix(".grant")
            gb.owner.grant(sealed, key, path, enclave=address, trust_key=fingerprint)
            with gb.Enclave.connect(address, trust_key=fingerprint) as box:
                yield box, box.load(sealed, grant=path), server.pid
        finally:
            server.terminate()


def scale(key: Path, rows: int, trees: int, rounds: int) -> None:
    print(f"\n| Rows, at {MEMORY} | Seconds | Enclave's peak | Accuracy on training rows |")
    print("|---" * 4 + "|")
    medians = []
    for count, repeats in (rows, 3 * rounds), (10 * rows, rounds):
        gb.owner.seal(made_up(count), key, sealed := key.with_name(f"{count}.sealed"))
        with served(sealed, key) as (box, table, pid):
            times = []
            for _ in range(repeats):
                start = time.perf_counter()
                model = fitted(table, trees)
                times.append(time.perf_counter() - start)
            status = Path(f"/proc/{pid}/status").read_text()
            peak = int(re.search(r"VmHWM:\s+(\d+)", status)[1]) / 1024
            score = accuracy(box, model, table, key)
        medians.append(statistics.median(times))
        print(f"| {count:,} | {medians[-1]:.2f} | {peak:.0f} MiB | {score:.4f} |", flush=True)
    print(f"\nRatio: {medians[1] / medians[0]:.1f}. Target: 12.")


def main() -> None:
    parts = {"peer": peer, "scale": scale}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--trees", type=int, default=100)
    parser.add_argument("--rounds", type=int, default=1)
    options = parser.parse_args()
    if unknown := set(options.parts) - set(parts):
        parser.error(f"the parts are peer and scale, not {', '.join(unknown)}")
    print(f"{options.trees} trees of depth {DEPTH}, {COLUMNS} columns, {BINS} bins. {machine()}.")
    with tempfile.TemporaryDirectory() as folder:
        gb.owner.keygen(key := Path(folder, "owner.key"))
        for name in options.parts:
            parts[name](key, options.rows, options.trees, options.rounds)


if __name__ == "__main__":
    main()
