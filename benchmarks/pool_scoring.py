"""Scoring and a group-by on a pool of one-thread enclaves, beside one such enclave.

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

NUMBERS, REGIONS, BATCH = 40, 20, 4096
FEATURES = [*(f"x{place}" for place in range(NUMBERS)), "region"]


def customers(rows: int) -> dict[str, Any]:
    random = np.random.default_rng(0)
    columns: dict[str, Any] = {
        name: random.standard_normal(rows, np.float32) for name in FEATURES[:NUMBERS]
    }
    regions = np.array([f"region {place}" for place in range(REGIONS)])
    columns["region"] = regions[random.integers(0, REGIONS, rows)]
    return {**columns, "customer": np.arange(rows)}


def network(widths: list[int]) -> Any:
    import keras

    keras.utils.set_random_seed(0)
    hidden = [keras.layers.Dense(width, "relu") for width in widths]
    last = keras.layers.Dense(1, "sigmoid")
    return keras.Sequential([keras.Input((NUMBERS + REGIONS,)), *hidden, last])


class Analyst:
    """Each method writes one result for the owner, to `path`."""

    def __init__(self, box: gb.Enclave, table: Any, model: Any, path: Path) -> None:
        self.box, self.table, self.path = box, table, path
        self.net, self.x = gb.keras.SecretModel(model, box), table.features(FEATURES)

    def score(self) -> None:
        scores = self.net.predict(self.x, BATCH, verbose=0)
        self.box.export({"customer": self.table["customer"], "score": scores}, self.path)

    def group(self) -> None:
        kept = self.table[self.table["x0"] > 0]
        self.box.export(kept.groupby("region")[FEATURES[:8]].agg(["mean", "std"]), self.path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=800_000)
    parser.add_argument("--members", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--widths", type=int, nargs="+", default=[1024, 512, 256])
    options = parser.parse_args()
    with mock.patch.dict(os.environ, OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1"):
        box = gb.Enclave()
    with (
        tempfile.TemporaryDirectory() as name,
        box,
        gb.ray.Pool(options.members, num_cpus=1) as pool,
    ):
        key, sealed, roster, granted = (
            Path(name, own) for own in ("key", "table", "roster", "all")
        )
        gb.owner.keygen(key)
        gb.owner.seal(customers(options.rows), key, sealed)
        gb.owner.grant(sealed, key, granted, roster=roster, trust_key=pool.write_roster(roster))
        model, grants = network(options.widths), {box: grant(box, sealed, key), pool: granted}
        sides = {
            side: Analyst(own, own.load(sealed, grant=grants[own]), model, Path(name, side))
            for side, own in {"one": box, "pool": pool}.items()
        }
        print(f"{machine()}. {options.rows:,} rows, {sealed.stat().st_size / 1e6:.0f} MB\n")
        print(f"| Task | One enclave | {options.members} members | Speed-up |\n|---|---|---|---|")
        for task in ("score", "group"):
            runs = {
                side: functools.partial(getattr(Analyst, task), own) for side, own in sides.items()
            }
            one, many = in_turn(runs, options.rounds).values()
            expected, found = (gb.owner.open(own.path, key) for own in sides.values())
            for column in expected.keys() - {"region"}:
                np.testing.assert_allclose(found[column], expected[column], rtol=1e-5, atol=1e-7)
            print(f"| {task} | {one:.2f} s | {many:.2f} s | {one / many:.2f} |", flush=True)


if __name__ == "__main__":
    main()
