"""Times group-bys under the default grant, in turn with DuckDB's on the same cores.

python benchmarks/groups.py [--rows 1000000] [--rounds 5]      It needs duckdb and pandas.

Both start from a table that is loaded, and end with a result that is computed and in order. DuckDB
has the categories as an ENUM, which is its fastest type for them. Every answer is checked.
"""

import argparse
import tempfile
from pathlib import Path

import duckdb
import numpy as np
import pandas as pd
from grants import grant
from timing import in_turn, machine

import glovebox as gb
from glovebox.frame.table import Table

TARGET = 3
SUMS, EXTREMES = ("count", "sum", "mean"), ("min", "max")
# The key, what it holds, the statistics, and whether the target is for this case.
CASES = [
    ("few", "10 categories", SUMS, True),
    ("many", "1,000 categories", SUMS, True),
    ("few", "10 categories", EXTREMES, False),
    ("many", "1,000 categories", EXTREMES, False),
    ("person", "ids, 10 rows for each", SUMS, False),
]


def made_up(rows: int) -> pd.DataFrame:
    random = np.random.default_rng(0)

    def names(count: int) -> pd.Categorical:
        return pd.Categorical.from_codes(
            random.integers(count, size=rows), [f"N{n:07}" for n in range(count)]
        )

    pay = np.where(random.random(rows) < 0.05, np.nan, random.normal(3000, 500, rows))
    person = names(max(rows // 10, 1)).astype(str)
    return pd.DataFrame({"few": names(10), "many": names(1000), "person": person, "pay": pay})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    frame, duck = made_up(options.rows), duckdb.connect()
    duck.from_df(frame).create("staff")
    print(f"{options.rows:,} rows. {machine()}. DuckDB {duckdb.__version__}.\n")
    print("| Key | Statistics | Glovebox, ms | DuckDB, ms | Ratio | Target |\n" + "|---" * 6 + "|")
    with tempfile.TemporaryDirectory() as folder, gb.Enclave() as box:
        key, sealed, result = (Path(folder, name) for name in ("key", "staff", "result"))
        gb.owner.keygen(key)
        gb.owner.seal(frame, key, sealed, id="person")
        table = box.load(sealed, grant=grant(box, sealed, key))
        for by, title, statistics, has_target in CASES:
            selected = ", ".join(f"{name}(pay) as {name}" for name in statistics)
            query = f"select {by}, {selected} from staff group by {by} order by {by}"

            def ours(by: str = by, statistics: tuple[str, ...] = statistics) -> Table:
                return box.compute(table.groupby(by)["pay"].agg(statistics))

            def theirs(query: str = query) -> dict[str, np.ndarray]:
                return duck.execute(query).fetchnumpy()

            box.export(ours(), result)
            found, expected = gb.owner.open(result, key), theirs()
            result.unlink()
            assert list(found[by]) == list(expected[by])
            for name in statistics:
                np.testing.assert_allclose(found[name], np.ma.filled(expected[name], found[name]))
            times = in_turn({"ours": ours, "theirs": theirs}, options.rounds, pause=0.05)
            print(
                f"| {title} | {', '.join(statistics)} | {1e3 * times['ours']:.1f} | "
                f"{1e3 * times['theirs']:.1f} | {times['ours'] / times['theirs']:.1f} | "
                f"{TARGET if has_target else ''} |"
            )


if __name__ == "__main__":
    main()
