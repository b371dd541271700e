"""How often the 95% interval of each kind of private figure holds the true value, on Adult."""

import argparse
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import adult_table
import numpy as np
import pandas as pd
from adult_table import RANGES

import glovebox as gb
from glovebox.frame.table import Table

PRIVACY = gb.Privacy(1, 1e-6)
# For each kind of figure: whether each of its intervals holds the true value.
Held = dict[str, np.ndarray]


def holds(found: pd.DataFrame, truth: pd.Series) -> np.ndarray:
    """`truth` has the name of a column of `found`, and some of its index."""
    low, high = (found.loc[truth.index, f"{truth.name}_{end}"] for end in ("low", "high"))
    return ((low <= truth) & (truth <= high)).to_numpy()


def calls(table: Table, rows: pd.DataFrame) -> Iterator[Callable[[], Held]]:
    """Each makes one call that spends all of PRIVACY."""
    described, quartiles = rows.describe(), ["25%", "50%", "75%"]
    tied = [name for name in RANGES if name != "fnlwgt"]

    def describe() -> Held:
        found = table.describe(privacy=PRIVACY)

        def of(labels: list[str], names: list[str]) -> np.ndarray:
            return np.concatenate([holds(found, described.loc[labels, name]) for name in names])

        return {
            "`describe`: means": of(["mean"], list(RANGES)),
            "`describe`: standard deviations": of(["std"], list(RANGES)),
            "`describe`: quartiles of a column with few ties": of(quartiles, ["fnlwgt"]),
            "`describe`: quartiles of columns with heavy ties": of(quartiles, tied),
        }

    def one(kind: str, call: Callable[[], pd.DataFrame], truth: pd.Series) -> Callable[[], Held]:
        return lambda: {kind: holds(call(), truth)}

    yield describe
    for kind, normalize in ("counts", False), ("proportions", True):
        yield one(
            f"`value_counts`: {kind}",
            lambda n=normalize: table.value_counts("education", normalize=n, privacy=PRIVACY),
            rows["education"].value_counts(normalize=normalize).rename(index=str),
        )
    in_bins = np.histogram(rows["age"], 10, RANGES["age"])[0]
    yield one(
        "`histogram`",
        lambda: table.histogram("age", 10, privacy=PRIVACY).reset_index(drop=True),
        pd.Series(in_bins, name="count"),
    )
    yield one(
        "`quantile` of a column with few ties",
        lambda: table.quantile("fnlwgt", [0.1, 0.5, 0.9], privacy=PRIVACY),
        rows["fnlwgt"].quantile([0.1, 0.5, 0.9]),
    )
    yield one(
        "The mean of a derived column, in a filtered table",
        lambda: (
            table[table["sex"] == "Female"]
            .assign(x=table["age"] - table["education_num"])
            .loc[:, ["x"]]
            .mean(privacy=PRIVACY, ranges={"x": (0, 90)})
        ),
        rows[rows["sex"] == "Female"].eval("age - education_num").agg(["mean"]).rename("x"),
    )
    wanted = {how: ("hours", how) for how in ("count", "sum", "mean")}
    by_job = rows.groupby("occupation", observed=False).agg(**wanted).rename(index=str)
    is_large = by_job["count"] > 100

    def group_by() -> Held:
        found = table.groupby("occupation").agg(**wanted, privacy=PRIVACY)
        return {
            "`groupby`: counts": holds(found, by_job["count"]),
            "`groupby`: sums": holds(found, by_job["sum"]),
            "`groupby`: means of groups of 149 rows or more": holds(
                found, by_job["mean"][is_large]
            ),
            "`groupby`: the mean of a group of 9 rows": holds(found, by_job["mean"][~is_large]),
        }

    yield group_by


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", help="adult.data")
    parser.add_argument("--runs", type=int, default=1000)
    options = parser.parse_args()
    rows = adult_table.read(options.train)
    print("| Figure | Intervals in a run | That held, % | The lowest and highest figure's |")
    print("|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder, gb.Enclave() as box:
        for call in calls(adult_table.load(box, rows, Path(folder)), rows):
            runs = [call() for _ in range(options.runs)]
            for kind in runs[0]:
                each = 100 * np.mean([run[kind] for run in runs], 0)
                spread = f"{each.min():.1f} to {each.max():.1f}"
                print(f"| {kind} | {len(each)} | {each.mean():.1f} | {spread} |", flush=True)


if __name__ == "__main__":
    main()
