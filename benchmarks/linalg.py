"""gb.linalg beside NumPy, TensorFlow and PyTorch, each on its own tensors and with all its threads.

Needs `pip install torch matplotlib`. The part `every` times float32 logdet_inverse at every n
from 4 to 100, and `--plot FILE` draws it over a wider range.
"""

import argparse
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf
import torch
from timing import in_turn, machine

import glovebox as gb
from glovebox import _native

SIZES = {4: 100_000, 8: 40_000, 16: 10_000, 32: 4_000, 100: 777, 512: 8}
MIDDLE = {24: 5_000, 28: 5_000, 48: 1_800, 64: 1_000}
PLOTTED = (2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 100, 150, 256, 512, 1024)
# Operations over n^3, or over n^2 for the triangle.
FLOPS = {"logdet_inverse": 2, "inv": 2, "slogdet": 2 / 3, "solve": 2 / 3, "cholesky": 1 / 3}


def torch_once(a: torch.Tensor) -> Any:
    """The best that a careful user of PyTorch can write: one factorization for both results."""
    lu, pivots, _ = torch.linalg.lu_factor_ex(a)
    identity = torch.eye(a.shape[-1], dtype=a.dtype).expand_as(a)
    return lu.diagonal(dim1=-2, dim2=-1).abs().log().sum(-1), torch.linalg.lu_solve(
        lu, pivots, identity
    )


def sides(name: str, count: int, n: int, dtype: str) -> dict[str, Callable[[], object]]:
    random = np.random.default_rng(0)
    a = random.normal(size=(count, n, n)).astype(dtype)
    if name in ("cholesky", "solve_triangular"):
        a = a @ a.mT / n + np.eye(n, dtype=dtype)
    arrays = [a, random.normal(size=(count, n, 1)).astype(dtype)][: 1 + ("solve" in name)]
    libraries = {"NumPy": np.linalg, "TensorFlow": tf.linalg, "PyTorch": torch.linalg}
    if name == "logdet_inverse":
        peers = {key: lambda a, m=m: (m.slogdet(a), m.inv(a)) for key, m in libraries.items()}
        peers["PyTorch, one LU"] = torch_once
    elif name == "solve_triangular":
        upper = functools.partial(torch.linalg.solve_triangular, upper=False)
        peers = {"TensorFlow": tf.linalg.triangular_solve, "PyTorch": upper}
    else:
        peers = {key: getattr(m, name) for key, m in libraries.items()}
    options = {"lower": True} if name == "solve_triangular" else {}
    found = {"Glovebox": functools.partial(getattr(gb.linalg, name), *arrays, **options)}
    for key, function in peers.items():
        convert = {"N": np.asarray, "T": tf.constant, "P": torch.from_numpy}[key[0]]
        found[key] = functools.partial(function, *map(convert, arrays))
    return found


def matmul_rate(dtype: str) -> float:
    a = np.ones((2000, 2000), dtype)
    return 2 * 2000**3 / in_turn({"": lambda: a @ a}, 5)[""] / 1e9


def headline(dtype: str, rounds: int) -> None:
    peak = matmul_rate(dtype)
    print(f"\n{dtype} logdet_inverse, in ms. NumPy's matmul runs at {peak:.0f} GFLOP/s.\n")
    for place, (n, count) in enumerate(sorted((SIZES | MIDDLE).items())):
        times = in_turn(sides("logdet_inverse", count, n, dtype), rounds, pause=0.12)
        if not place:
            print(f"| Batch x n | {' | '.join(times)} | Times faster | GFLOP/s | Of matmul |")
            print("|---" * (len(times) + 4) + "|")
        ours, *peers = times.values()
        rate = FLOPS["logdet_inverse"] * n**3 * count / ours / 1e9
        cells = [f"{1000 * time:.1f}" for time in times.values()]
        cells += [f"{min(peers) / ours:.1f}", f"{rate:.1f}", f"{rate / peak:.0%}"]
        print(f"| {count:,} x {n} | {' | '.join(cells)} |", flush=True)


def others(rounds: int) -> None:
    print("\nTimes faster than the fastest peer (and GFLOP/s).\n")
    print(f"| Function | {' | '.join(f'{count:,} x {n}' for n, count in SIZES.items())} |")
    print("|---" * (len(SIZES) + 1) + "|")
    for dtype in ("float32", "float64"):
        for name in ("inv", "slogdet", "solve", "cholesky", "solve_triangular"):
            cells = []
            for n, count in SIZES.items():
                ours, *peers = in_turn(sides(name, count, n, dtype), rounds, pause=0.03).values()
                flops = FLOPS[name] * n**3 if name in FLOPS else n**2
                cells.append(f"{min(peers) / ours:.1f} ({flops * count / ours / 1e9:.1f})")
            print(f"| `{name}`, {dtype} | {' | '.join(cells)} |", flush=True)


def every(rounds: int) -> None:
    print("\nfloat32 logdet_inverse.\n\n| n | Times faster | Of matmul |\n|---|---|---|")
    peak = matmul_rate("float32")
    for n in range(4, 101):
        count = min(100_000, 2_560_000 // n**2)
        ours, *peers = in_turn(sides("logdet_inverse", count, n, "float32"), rounds, 0.03).values()
        share = FLOPS["logdet_inverse"] * n**3 * count / ours / 1e9 / peak
        print(f"| {n} | {min(peers) / ours:.1f} | {share:.0%} |", flush=True)


def plot(path: str, rounds: int) -> None:
    import matplotlib.pyplot as plt

    rates: dict[str, list[float]] = {}
    for n in PLOTTED:
        count = max(2, min(50_000, 2_000_000 // n**2))
        for side, time in in_turn(
            sides("logdet_inverse", count, n, "float32"), rounds, 0.1
        ).items():
            rates.setdefault(side, []).append(2 * n**3 * count / time / 1e9)
    figure, axes = plt.subplots(figsize=(7, 4), layout="constrained")
    for side, found in rates.items():
        axes.loglog(
            PLOTTED, found, marker=".", label=side, linewidth=2.5 if side == "Glovebox" else 1
        )
    axes.axhline(matmul_rate("float32"), color="grey", linestyle=":", label="matrix multiply")
    axes.set_xticks(ticks := [2**power for power in range(1, 11)], map(str, ticks))
    axes.set(
        xlabel="n", ylabel="GFLOP/s, counting 2n³", title="float32 log-determinant and inverse"
    )
    axes.legend()
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["float32", "float64", "others"])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--plot", metavar="FILE")
    args = parser.parse_args()
    versions = ", ".join(f"{m.__name__} {m.__version__}" for m in (np, tf, torch))
    print(f"{machine()}; {_native.targets[0].__name__}; {versions}")
    for part in args.parts:
        parts = {"others": others, "every": every}
        parts.get(part, functools.partial(headline, part))(args.rounds)
    if args.plot:
        plot(args.plot, args.rounds)


if __name__ == "__main__":
    main()
