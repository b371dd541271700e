"""A fit of boosted trees on a pool of one-thread enclaves, beside one such enclave.

This starts a local Ray cluster, so run it as `python tests/isolated.py python THIS_FILE`.
"""

import argparse
import functools
import os
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
from grants import grant
from timing import in_turn, machine

import glovebox as gb
from glovebox.rows.sharding.costs import always_shard

COLUMNS, CHECKED = 30, 10_000


def labelled(rows: int) -> dict[str, Any]:
    random = np.random.default_rng(0)
    x = random.standard_normal((rows, COLUMNS), np.float32)
    margin = x[:, 0] * x[:, 1] + np.sin(2 * x[:, 2]) + x[:, 3:9].sum(1) / 3
    return {"x": x, "y": margin + random.logistic(0, 0.5, rows) > 0}


def fit(model: Any, table: Any) -> None:
    """A pool shards even where it expects no gain, so that small tables show the price."""
    with always_shard():
        model.fit(table["x"], table["y"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=2_000_000)
    parser.add_argument("--trees", type=int, default=30)
    parser.add_argument("--members", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=1)
    options = parser.parse_args()
    with mock.patch.dict(os.environ, OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1"):
        box = gb.Enclave()
    with (
        tempfile.TemporaryDirectory() as name,
        box,
        gb.ray.Pool(options.members, num_cpus=1) as pool,
    ):
        key, sealed, roster, granted, result = (
            Path(name, own) for own in ("key", "table", "roster", "all", "result")
        )
        gb.owner.keygen(key)
        gb.owner.seal(labelled(options.rows), key, sealed)
        gb.owner.grant(sealed, key, granted, roster=roster, trust_key=pool.write_roster(roster))
        grants = {box: grant(box, sealed, key), pool: granted}
        tables = {side: side.load(sealed, grant=own) for side, own in grants.items()}
        models = {side: gb.trees.BoostingClassifier(n_estimators=options.trees) for side in grants}
        runs = {repr(side): functools.partial(fit, models[side], tables[side]) for side in grants}
        one, many = in_turn(runs, options.rounds).values()
        chances = []
        for side, model in models.items():
            side.export({"chance": model.predict_proba(tables[side]["x"][:CHECKED])}, result)
            chances.append(gb.owner.open(result, key)["chance"])
    print(f"{machine()}. {options.rows:,} rows of {COLUMNS} columns, {options.trees} trees\n")
    print(f"| One enclave | {options.members} members | Speed-up | Largest difference |")
    print("|---|---|---|---|")
    difference = np.abs(chances[0] - chances[1]).max()
    print(f"| {one:.2f} s | {many:.2f} s | {one / many:.2f} | {difference:.0e} |")


if __name__ == "__main__":
    main()
