"""The errors of private means and counts on Adult, beside OpenDP's for the same budget.

Both sides protect adding or removing one row, take the row count as public, and have the same
ranges and categories. For OpenDP too, values are centred on their range, a column of two
categories is one sum, and counts are moved to add up to the row count. Its noise is the
least that its own accountant passes for all of a workload's queries together, and its budget is
divided among them so as to give the least error.
"""

import argparse
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import adult_table
import numpy as np
import opendp.prelude as dp
import pandas as pd
from adult_table import CATEGORICAL, RANGES

import glovebox as gb
from glovebox.frame.table import Table

dp.enable_features("contrib")
NUMERIC, AGE_EDGES = list(RANGES), np.linspace(*RANGES["age"], 11)
# A count's error enters a group's mean times the centred mean, whose square is 1/3 if it could be
# anywhere in the range. Both sides divide the budget by that.
COUNT_IMPORTANCE = 1 + 1 / 3


class Query(NamedTuple):
    """An OpenDP transformation, its data, and how much its squared error counts."""

    transformation: dp.Transformation
    data: np.ndarray
    importance: float = 1

    @property
    def sensitivity(self) -> float:
        return self.transformation.map(1)


class Peer:
    """Answers with OpenDP's Gaussian noise, composed in zCDP, or with its Laplace noise."""

    def __init__(self, privacy: gb.Privacy, gaussian: bool) -> None:
        self._privacy, self.gaussian = privacy, gaussian
        # Shares in proportion to this power of the importances give the least squared error.
        self._power = 1 / 2 if gaussian else 1 / 3

    def total(self, values: np.ndarray, low: int, high: int, importance: float = 1) -> Query:
        """Centred integers. OpenDP would take a sum of floats to be twice as sensitive."""
        numbers = dp.vector_domain(dp.atom_domain(bounds=(low - high, high - low), T="i64"))
        centred = 2 * np.array(values, np.int64) - low - high
        return Query(dp.t.make_sum(numbers, dp.symmetric_distance()), centred, importance)

    def counts(self, codes: np.ndarray, size: int, importance: float = 1) -> Query:
        space = dp.vector_domain(dp.atom_domain(T="i32")), dp.symmetric_distance()
        metric = "L2Distance<i32>" if self.gaussian else "L1Distance<i32>"
        counter = dp.t.make_count_by_categories(*space, list(range(size)), False, metric)
        return Query(counter, np.array(codes, np.int32), importance)

    def as_one(self, queries: Sequence[Query]) -> list[Query]:
        """The queries, which together then claim as much of the budget as one does."""
        whole = sum(query.importance**self._power for query in queries) ** (1 / self._power)
        return [query._replace(importance=query.importance / whole) for query in queries]

    def prepare(self, queries: Sequence[Query]) -> Callable[[], list[np.ndarray]]:
        """A function that gives fresh noisy answers, each divided by its query's sensitivity."""

        def is_enough(scale: float) -> bool:
            chains = [query.transformation >> self._noise(query, scale) for query in queries]
            return self._epsilon(sum(chain.map(1) for chain in chains)) <= self._privacy.epsilon

        scale = dp.binary_search(is_enough, bounds=(0.5, 1000.0))
        # The exact answers are the same in every run.
        parts = [
            (self._noise(query, scale), query.transformation(query.data), query.sensitivity)
            for query in queries
        ]
        return lambda: [np.array(noise(exact)) / unit for noise, exact, unit in parts]

    def _noise(self, query: Query, scale: float) -> dp.Measurement:
        space, share = query.transformation.output_space, query.importance**self._power
        if self.gaussian:
            return dp.m.make_gaussian(*space, scale * query.sensitivity / share**0.5)
        return dp.m.make_laplace(*space, scale * query.sensitivity / share)

    def _epsilon(self, spent: float) -> float:
        """Epsilons add up, and so do zCDP's rhos. OpenDP converts a rho by way of a measurement."""
        if not self.gaussian:
            return spent
        space = dp.atom_domain(T=float, nan=False), dp.absolute_distance(T=float)
        alike = dp.m.make_gaussian(*space, (2 * spent) ** -0.5)
        return dp.c.make_zCDP_to_approxDP(alike).map(1.0).epsilon(self._privacy.delta)


class Workload(NamedTuple):
    """Each side's answers and the `truth` are flat. Means are in percent of their range."""

    truth: np.ndarray
    ours: Callable[[Table, gb.Privacy], np.ndarray]
    queries: Callable[[Peer], list[Query]]
    # From the noisy answers to those queries.
    estimate: Callable[[list[np.ndarray]], np.ndarray]


def percent(values: pd.Series, name: str) -> np.ndarray:
    low, high = RANGES[name]
    return (np.asarray(values, float) - low) / (high - low) * 100


def means(rows: pd.DataFrame, names: list[str]) -> Workload:
    def ours(table: Table, privacy: gb.Privacy) -> np.ndarray:
        found = table.loc[:, names].mean(privacy=privacy)
        return np.concatenate([percent(found[name], name) for name in names])

    return Workload(
        np.array([percent(rows[name], name).mean() for name in names]),
        ours,
        lambda peer: [peer.total(rows[name], *RANGES[name]) for name in names],
        lambda sums: 50 + 50 * np.array(sums) / len(rows),
    )


def adding_up(noisy: np.ndarray, total: int) -> np.ndarray:
    """Counts from noisy ones, or from the noisy difference of two."""
    counts = np.array([-noisy, noisy]) / 2 if noisy.ndim == 0 else noisy
    return counts - counts.mean() + total / len(counts)


def counts(codes: list[np.ndarray], ours: Callable[..., np.ndarray]) -> Workload:
    exact = list(map(np.bincount, codes))

    def queries(peer: Peer) -> list[Query]:
        return [
            peer.total(own, 0, 1, 1 / 2) if size == 2 else peer.counts(own, size, size - 1)
            for own, size in zip(codes, map(len, exact), strict=True)
        ]

    def estimate(noisy: list[np.ndarray]) -> np.ndarray:
        return np.concatenate([adding_up(own, len(codes[0])) for own in noisy])

    return Workload(np.concatenate(exact), ours, queries, estimate)


def group_by(rows: pd.DataFrame, key: str, name: str) -> Workload:
    """Each group's count, and then each group's mean."""
    groups, codes = rows.groupby(key, observed=False)[name], rows[key].cat.codes.to_numpy()
    size, centred = groups.ngroups, percent(rows[name], name) / 50 - 1

    def ours(table: Table, privacy: gb.Privacy) -> np.ndarray:
        found = table.groupby(key).agg(n=(name, "count"), mean=(name, "mean"), privacy=privacy)
        return np.r_[found["n"], percent(found["mean"], name)]

    def queries(peer: Peer) -> list[Query]:
        # A row is in one group, which OpenDP's core cannot see. So this tells it the sensitivity.
        numbers = dp.vector_domain(dp.atom_domain(T=float, nan=False))
        metric = dp.l2_distance(T=float) if peer.gaussian else dp.l1_distance(T=float)
        spaces = numbers, dp.symmetric_distance(), numbers, metric
        sums = dp.t.make_user_transformation(*spaces, lambda x: np.bincount(codes, x), float)
        return [peer.counts(codes, size, COUNT_IMPORTANCE), Query(sums, centred)]

    def estimate(noisy: list[np.ndarray]) -> np.ndarray:
        found = adding_up(noisy[0], len(rows))
        return np.r_[found, 50 + 50 * np.clip(noisy[1] / np.maximum(found, 1), -1, 1)]

    return Workload(np.r_[groups.count(), percent(groups.mean(), name)], ours, queries, estimate)


def both(first: Workload, second: Workload, split: int) -> Workload:
    """All means, and then all counts. Each side composes them at once, with half for each."""

    def ours(table: Table, privacy: gb.Privacy) -> np.ndarray:
        asked = dict.fromkeys(NUMERIC, "mean") | dict.fromkeys(CATEGORICAL, "value_counts")
        found = table.agg(asked, privacy=privacy)["value"]
        return np.r_[*(percent(found[name], name) for name in NUMERIC), found.to_numpy()[split:]]

    return Workload(
        np.r_[first.truth, second.truth],
        ours,
        lambda peer: [*peer.as_one(first.queries(peer)), *peer.as_one(second.queries(peer))],
        lambda noisy: np.r_[first.estimate(noisy[:split]), second.estimate(noisy[split:])],
    )


def workloads(rows: pd.DataFrame) -> list[tuple[Workload, dict[str, slice | np.ndarray]]]:
    """Each with the names of its parts, which have units of their own."""
    everything, numeric, jobs = slice(None), len(NUMERIC), rows["occupation"].nunique()
    all_means = means(rows, NUMERIC)
    all_counts = counts(
        [rows[name].cat.codes.to_numpy() for name in CATEGORICAL],
        lambda table, privacy: table.histogram(CATEGORICAL, privacy=privacy)["count"].to_numpy(),
    )
    histogram = counts(
        [np.digitize(rows["age"], AGE_EDGES[1:-1])],
        lambda table, privacy: table.histogram("age", 10, privacy=privacy)["count"].to_numpy(),
    )

    def over_50(table: Table, privacy: gb.Privacy) -> np.ndarray:
        (found,) = table[table["age"] > 50].count(privacy=privacy)["count"]
        return np.array([len(table) - found, found])

    one_count = counts([(rows["age"] > 50).to_numpy(int)], over_50)
    # One job has 9 rows. We give NaN for its mean, and OpenDP's is mostly noise.
    large = jobs + np.flatnonzero(rows["occupation"].value_counts(sort=False) > 100)
    in_groups = {"A group-by: 15 counts": slice(jobs), "and the 14 larger groups' means": large}
    at_once = {
        "All means and counts: the means": slice(numeric),
        "and the counts": slice(numeric, None),
    }
    return [
        (all_means, {"The means of all 6 numeric columns": everything}),
        (all_counts, {"The counts of all 9 category columns": everything}),
        (both(all_means, all_counts, numeric), at_once),
        (group_by(rows, "occupation", "hours"), in_groups),
        (means(rows, ["hours"]), {"One mean": everything}),
        (one_count, {"One count": everything}),
        (histogram, {"One histogram of 10 bins": everything}),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", help="adult.data")
    parser.add_argument("--runs", type=int, default=300)
    parser.add_argument("--delta", type=float, default=1e-6)
    options = parser.parse_args()
    dp.enable_features("honest-but-curious")  # For the one transformation of our own.
    rows, privacy = adult_table.read(options.train), gb.Privacy(1, options.delta)
    print(f"Root mean squared errors over {options.runs:,} runs\n")
    print("| Queries | Glovebox | OpenDP, Gaussian | OpenDP, Laplace |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder, gb.Enclave() as box:
        table, runs = adult_table.load(box, rows, Path(folder)), range(options.runs)
        for workload, parts in workloads(rows):
            sides = [[workload.ours(table, privacy) for _ in runs]]
            for peer in Peer(privacy, gaussian=True), Peer(privacy, gaussian=False):
                answer = peer.prepare(workload.queries(peer))
                sides.append([workload.estimate(answer()) for _ in runs])
            squares = (np.array(sides) - workload.truth) ** 2
            for name, part in parts.items():
                errors = np.sqrt(squares[:, :, part].mean((1, 2)))
                print(f"| {name} | {' | '.join(f'{x:#.3g}' for x in errors)} |", flush=True)


if __name__ == "__main__":
    main()
