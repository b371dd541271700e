"""A join under the default grant, beside DuckDB's; and a larger one within `--memory 512M`.

Each table has a key and two float64 columns. The right table's keys are distinct, and four fifths
of the left rows have one of them. Both sides start from loaded tables, and end with a stored
result. It needs Linux and `pip install duckdb`, and 3 GB in the temporary folder.
"""

import argparse
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import duckdb
import numpy as np
import pyarrow as pa
from timing import in_turn, machine

import glovebox as gb
from glovebox.core.threads import thread_count
from glovebox.frame.table import Table

KINDS = ("integers", "ids")


def make_tables(rows: int, kind: str) -> list[pa.Table]:
    random = np.random.default_rng(0)
    keys = random.integers(rows * 5 // 4, size=rows), random.permutation(rows * 5 // 4)[:rows]
    tables = []
    for numbers, names in zip(keys, ("ab", "cd"), strict=True):
        key = pa.array(numbers * 7 + 10**11)
        columns = {name: random.normal(size=rows) for name in names}
        tables.append(pa.table({"key": key.cast(pa.string()) if kind == "ids" else key, **columns}))
    return tables


def seal(tables: list[pa.Table], kind: str, folder: Path) -> list[Path]:
    paths = [folder / f"{side}.sealed" for side in ("left", "right")]
    for table, path in zip(tables, paths, strict=True):
        gb.owner.seal(table, folder / "owner.key", path, id=["key"] * (kind == "ids"))
    return paths


@contextmanager
def loaded(paths: list[Path], *flags: str) -> Iterator[tuple[gb.Enclave, list[Table], int]]:
    """A connection to a new `glovebox serve`, the tables in it, and its process id."""
    command = [sys.executable, "-m", "glovebox", "serve", *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            _, _, address, _, fingerprint = server.stdout.readline().split()
            with gb.Enclave.connect(address, trust_key=fingerprint) as box:
                tables = []
                for path in paths:
                    key, grant = path.with_name("owner.key"), path.with_suffix(".grant")
                    gb.owner.grant(path, key, grant, enclave=address, trust_key=fingerprint)
                    tables.append(box.load(path, grant=grant))
                yield box, tables, server.pid
        finally:
            server.kill()


def check(box: gb.Enclave, joined: Table, tables: list[pa.Table], folder: Path) -> None:
    left, right = (
        duckdb.from_arrow(t).set_alias(name) for t, name in zip(tables, "lr", strict=True)
    )
    expected = left.join(right, "key").aggregate("count(*), sum(a * c + b * d)")
    total = gb.sum(joined["a"] * joined["c"] + joined["b"] * joined["d"])
    box.export({"rows": joined.count(), "total": total}, path := folder / "check.sealed")
    found = gb.owner.open(path, folder / "owner.key")
    np.testing.assert_allclose([found["rows"], found["total"]], expected.fetchall()[0], rtol=1e-9)


def peak_megabytes(pid: int) -> float:
    status = Path(f"/proc/{pid}/status").read_text()
    return int(re.search(r"VmHWM:\s+(\d+)", status)[1]) * 1024 / 1e6


def beside_duckdb(rows: int, kind: str, folder: Path, rounds: int) -> list[float]:
    """The seconds of DuckDB's join, of ours, and of ours within 512M."""
    tables = make_tables(rows, kind)
    paths, database = seal(tables, kind, folder), duckdb.connect(config={"threads": thread_count()})
    for name, table in zip(("l", "r"), tables, strict=True):
        database.from_arrow(table).create(name)
    query = "CREATE OR REPLACE TABLE joined AS SELECT * FROM l JOIN r USING (key)"
    with loaded(paths) as (box, ample, _), loaded(paths, "--memory", "512M") as (_, tight, _):
        sides = {
            "DuckDB": lambda: database.execute(query),
            "ample": lambda: ample[0].merge(ample[1], on="key"),
            "512M": lambda: tight[0].merge(tight[1], on="key"),
        }
        seconds = in_turn(sides, rounds)
        check(box, sides["ample"](), tables, folder)
    return list(seconds.values())


def within_memory(rows: int, kind: str, folder: Path) -> tuple[float, float]:
    """The seconds of one join, and the enclave's peak in MB."""
    tables = make_tables(rows, kind)
    with loaded(seal(tables, kind, folder), "--memory", "512M") as (box, (left, right), pid):
        start = time.perf_counter()
        joined = left.merge(right, on="key")
        found = time.perf_counter() - start, peak_megabytes(pid)
        check(box, joined, tables, folder)
    return found


def run(rounds: int, rows: int = 10**6, large: int = 10**7, kinds: tuple[str, ...] = KINDS) -> None:
    print(f"Joins of {rows:,} rows with {rows:,}, on {machine()}\n")
    print(
        f"| Keys | DuckDB | Glovebox | Ratio | At 512M | {large:,} rows at 512M | Times the first "
        "| Times the second | Enclave's peak |\n" + "|---" * 9 + "|"
    )
    with tempfile.TemporaryDirectory() as name:
        gb.owner.keygen((folder := Path(name)) / "owner.key")
        for kind in kinds:
            theirs, ours, tight = beside_duckdb(rows, kind, folder, rounds)
            cells = [
                kind,
                f"{theirs:.3f} s",
                f"{ours:.3f} s",
                f"{ours / theirs:.1f}",
                f"{tight:.3f} s",
            ]
            if large:
                seconds, peak = within_memory(large, kind, folder)
                cells += [f"{seconds:.2f} s", f"{seconds / ours:.1f}", f"{seconds / tight:.1f}"]
                cells.append(f"{peak:.0f} MB")
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--rows", type=int, default=10**6)
    parser.add_argument("--large", type=int, default=10**7, help="the larger size; 0 skips it")
    parser.add_argument("--keys", choices=KINDS, nargs="+", default=KINDS)
    args = parser.parse_args()
    run(args.rounds, args.rows, args.large, tuple(args.keys))
