"""A table for sharded passes, and ways to watch them."""

import contextlib
import os

import numpy as np
import pandas as pd
import pytest

from glovebox.rows.sharding.costs import always_shard
from glovebox.rows.sharding.jobs import run_shard

# A table of `LARGE` rows has several blocks, and is streamed by enclaves with so much memory.
# From about 30,000 rows, those of a split are regrouped in a spool too.
MEMORY, WIDTH = 4 << 20, 40
LARGE = int(os.environ.get("GLOVEBOX_POOL_ROWS", "5700"))
# Setting the rows also adds cases.
SWEEP = "GLOVEBOX_POOL_ROWS" in os.environ


def customers(rows, seed=0):
    random = np.random.default_rng(seed)
    return {
        "x": random.normal(size=(rows, WIDTH)).astype(np.float32),
        "age": random.integers(18, 90, rows),
        "pay": np.where(random.random(rows) < 0.1, np.nan, random.normal(1e6, 10, rows)),
        "job": np.array(["nurse", "clerk", "welder", "cook"])[random.integers(0, 4, rows)],
        "who": np.array([f"P{row:06}" for row in random.permutation(rows)]),
        "rich": random.integers(0, 2, rows).astype(np.float32),
    }


def frame_of(columns):
    return pd.DataFrame({name: own for name, own in columns.items() if own.ndim == 1})


@contextlib.contextmanager
def sharding(pool, before=lambda rank, shard: None, after=lambda shard, result: result):
    """Shards whatever can be, on a ThreadPool. Gives a list of each shard's rank and job."""
    begun, current = [], {}

    def begin(rank, job, args):
        if job is run_shard:
            begun.append((rank, args[0]))
            current[rank] = args[0]
            before(rank, args[0])

    def end(rank, job, result):
        return after(current[rank], result) if job is run_shard else result

    with pytest.MonkeyPatch.context() as patch, always_shard():
        patch.setattr(pool.threads, "before", begin)
        patch.setattr(pool.threads, "after", end)
        patch.setattr(pool.team, "_noted", set())
        yield begun


def are_read_by_members(begun):
    """Whether several members took shards, and the lead dealt out no rows."""
    chunks = [chunk for _, shard in begun for chunk in shard.chunks]
    return len({rank for rank, _ in begun}) > 1 and all(hasattr(own, "reads") for own in chunks)


def exported(box, owner, values):
    box.export(values, path := owner.path())
    return owner.open(path)
