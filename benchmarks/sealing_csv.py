"""Time and memory of sealing a CSV file, beside pyarrow's read of it, and how both sizes scale."""

import argparse
import subprocess
import sys
import tempfile
import timeit
from functools import partial
from itertools import count
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
from timing import in_turn, machine

import glovebox as gb

ROWS = 1_040_000
JOBS = ["nurse", "clerk", "welder", "bus driver", "teacher", "farmer", "software engineer", ""]

# Linux counts a parent's memory in its child's ru_maxrss, but not in VmHWM.
PEAK = """
import sys, glovebox as gb
source, key, output, *schema = sys.argv[1:]
gb.owner.seal(source, key, output, **({"schema": schema[0]} if schema else {}))
print(next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")))
"""


def mixed(rows: int) -> dict[str, object]:
    """Whole numbers, decimals, gaps, booleans, dates and categories: 101 bytes a row."""
    random = np.random.default_rng(0)
    return {
        "number": np.arange(rows),
        "age": random.integers(18, 90, rows),
        "visits": random.poisson(3, rows),
        "pay": pa.array(random.lognormal(10, 1, rows).round(2), mask=random.random(rows) < 0.05),
        "height": random.normal(170, 10, rows).round(1),
        "score": random.normal(size=rows),
        "risk": random.random(rows).round(6),
        "member": random.random(rows) < 0.3,
        "joined": np.datetime64("2000-01-01") + random.integers(0, 9000, rows),
        "job": random.choice(JOBS, rows),
        "town": random.choice([f"Town number {n}" for n in range(2000)], rows),
        "zone": random.choice(["north", "south", "east", "west"], rows),
    }


def wide(columns: int) -> dict[str, object]:
    random = np.random.default_rng(0)
    return {f"c{index}": random.normal(size=2000).round(3) for index in range(columns)}


def run(rounds: int) -> None:
    with tempfile.TemporaryDirectory() as name:
        folder, numbers = Path(name), count()
        gb.owner.keygen(key := folder / "owner.key")

        def output() -> Path:
            """A new name each time: freeing an old file's blocks is no part of writing one."""
            return folder / f"{next(numbers)}.sealed"

        def measure(table: dict[str, object], memory: bool = False) -> dict[str, float]:
            path, schema = folder / "table.csv", folder / f"{next(numbers)}.json"
            options = pyarrow.csv.WriteOptions(quoting_style="none")
            pyarrow.csv.write_csv(pa.table(table), path, options)
            gb.owner.schema(path, schema)
            sides = {
                "pyarrow": partial(pyarrow.csv.read_csv, path),
                "without": lambda: gb.owner.seal(path, key, output()),
                "with": lambda: gb.owner.seal(path, key, output(), schema=schema),
            }
            found = in_turn(sides, rounds) | {"MB": path.stat().st_size / 1e6}
            # Read after read, pyarrow reuses its pages instead of asking the system for new ones.
            found["repeated"] = min(timeit.repeat(sides["pyarrow"], number=1, repeat=3))
            for side, more in {"without": [], "with": [schema]}.items() if memory else ():
                command = [sys.executable, "-c", PEAK, path, key, output(), *more]
                found[f"peak {side}"] = int(subprocess.check_output(command)) * 1024 / 1e6
            for sealed in folder.glob("*.sealed"):
                sealed.unlink()
            return found

        large = measure(mixed(ROWS), memory=True)
        scaling = {
            f"{ROWS // 10:,} rows, then {ROWS:,}": (measure(mixed(ROWS // 10)), large),
            "2,000 rows of 500 columns, then 5,000": (measure(wide(500)), measure(wide(5000))),
        }

    sides = "without", "with"
    print(f"Sealing a CSV file of {large['MB']:.0f} MB and {ROWS:,} rows, on {machine()}\n")
    print("| Work | Seconds | Times pyarrow's | Peak memory |\n|---|---|---|---|")
    print(f"| `pyarrow.csv.read_csv` | {large['pyarrow']:.2f} | 1 | |")
    repeated = large["repeated"]
    print(
        f"| the same, best of 3 in a row | {repeated:.2f} | {repeated / large['pyarrow']:.1f} | |"
    )
    for side in sides:
        print(
            f"| `seal`, {side} a schema | {large[side]:.2f} | {large[side] / large['pyarrow']:.1f} "
            f"| {large[f'peak {side}']:.0f} MB |"
        )
    print("\n| Ten times the size | Schema | Seconds | Ratio |\n|---|---|---|---|")
    for title, (small, big) in scaling.items():
        for side in sides:
            ratio = big[side] / small[side]
            print(f"| {title} | {side} | {small[side]:.2f}, then {big[side]:.2f} | {ratio:.1f} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    run(parser.parse_args().rounds)
