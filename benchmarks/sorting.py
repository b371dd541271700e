"""The oblivious sort beside NumPy's stable sort, and oblivious lookups beside direct ones."""

import argparse
import functools

import numpy as np
from timing import in_turn, machine

from glovebox.primitives.index import ObliviousGather, ObliviousScatterAdd, gather, scatter_add
from glovebox.primitives.order import ObliviousSort

# The keys' shape and dtype, the int32 columns that they carry, and the target.
SORTS = [
    ((1 << 10,), "float32", 1, None),
    ((1 << 20,), "float32", 1, 3),
    ((1 << 20,), "int64", 8, None),
    ((1 << 23,), "float32", 1, None),
    ((1 << 15, 32), "float32", 1, None),
]
# The rows and columns of a float32 table, and the ids.
LOOKUPS = [
    (10, 1, 10**6),
    (500, 32, 512),
    (2000, 128, 2048),
    (32_561, 108, 40_000),
    (10**6, 32, 512),
]


def run(rounds: int) -> None:
    random = np.random.default_rng(0)
    print("| Keys | Columns | Glovebox, ms | NumPy's stable argsort, ms | Ratio | Target |")
    print("|---" * 6 + "|")
    for shape, dtype, columns, target in SORTS:
        keys = (random.normal(size=shape) * 1e12).astype(dtype)
        values = random.integers(1 << 30, size=(*shape, columns), dtype="int32")
        sides = {
            "ours": functools.partial(
                ObliviousSort(keys.ndim - 1).kernel, values, keys, out=values.copy()
            ),
            "numpy": functools.partial(np.argsort, keys, kind="stable"),
        }
        ours, theirs = (1000 * time for time in in_turn(sides, rounds, 0.01).values())
        cells = f"{columns} | {ours:.3g} | {theirs:.3g} | {ours / theirs:.2f} | {target or ''}"
        print(f"| {' x '.join(f'{size:,}' for size in shape)} {dtype} | {cells} |", flush=True)

    print("\n| Table | Ids | Gather, ms | Direct, ms | Scatter, ms | Direct, ms |")
    print("|---" * 6 + "|")
    for rows, width, count in LOOKUPS:
        table, found = (random.random((n, width), "float32") for n in (rows, count))
        ids = random.integers(rows, size=count)
        sides = {
            op.name: functools.partial(op.kernel, table, ids, out=found)
            for op in (ObliviousGather(), gather)
        } | {
            op.name: functools.partial(op.kernel, table, ids, np.zeros_like(found), out=table)
            for op in (ObliviousScatterAdd(), scatter_add)
        }
        cells = " | ".join(f"{1000 * time:.3g}" for time in in_turn(sides, rounds, 0.01).values())
        print(f"| {rows:,} x {width} | {count:,} | {cells} |", flush=True)


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    print(machine(), end="\n\n")
    run(3)
