"""Times a private `describe` of a streamed table beside the plain one, both in constant time.

Each column of ten million rows takes 80 MB in the temporary folder. The plain one needs more there.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from grants import grant
from timing import in_turn, machine

import glovebox as gb

PRIVACY = gb.Privacy(1, 1e-6)


def seal(rows: int, columns: int, key: Path, path: Path) -> None:
    """Numbers with a declared range, which may have gaps."""
    random = np.random.default_rng(0)
    cells = {f"x{place}": random.normal(50, 10, rows) for place in range(columns)}
    limits = {"minimum": 0, "maximum": 100}
    fields = [{"name": name, "type": "number", "constraints": limits} for name in cells]
    gb.owner.seal(cells, key, path, schema={"fields": fields})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=10_000_000)
    parser.add_argument("--columns", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, gb.Enclave() as box:
        key, path, result = (Path(folder, name) for name in ("key", "table", "result"))
        gb.owner.keygen(key)
        seal(options.rows, options.columns, key, path)
        default = box.load(path, grant=grant(box, path, key))
        private = box.load(path, grant=grant(box, path, key, epsilon=100, delta=1e-4))
        moments = ["count", "mean", "std"]
        sides = {
            ("`describe`", "plain"): lambda: box.export(default.describe(), result),
            ("`describe`", "private"): lambda: private.describe(privacy=PRIVACY),
            ("Without quartiles", "plain"): lambda: box.export(default.agg(moments), result),
            ("Without quartiles", "private"): lambda: private.agg(moments, privacy=PRIVACY),
        }
        times = in_turn(sides, options.rounds)
    print(f"{options.rows:,} rows of {options.columns} columns, on {machine()}\n")
    print("| Call | Plain, s | Private, s | Ratio |\n|---|---|---|---|")
    for name in dict.fromkeys(name for name, _ in times):
        plain, own = times[name, "plain"], times[name, "private"]
        print(f"| {name} | {plain:.2f} | {own:.2f} | {own / plain:.2f} |")


if __name__ == "__main__":
    main()
