"""One large matrix in the kernels that an enclave uses, beside NumPy's LAPACK, with all threads."""

import argparse
import functools

import numpy as np
from timing import in_turn, machine

from glovebox import _native
from glovebox.core.threads import thread_count
from glovebox.enclave.memory import keep_freed_memory
from glovebox.primitives.numpy_kernels import lapack

RIGHT_SIDES = 8


def row(n: int, dtype: str, rounds: int) -> list[str]:
    a = np.random.default_rng(0).normal(size=(1, n, n)).astype(dtype)
    definite = a + a.mT + n * np.eye(n, dtype=dtype)
    b, out, unwanted = a[..., :RIGHT_SIDES].copy(), np.empty_like(a), np.empty(0, dtype)
    calls = {
        "invert": (a, out, unwanted),
        "solve": (a, b, np.empty_like(b), unwanted, unwanted, unwanted),
        "cholesky": (definite, out),
    }
    cells = [dtype, f"{n:,}"]
    for name, arguments in calls.items():
        sides = {
            side: functools.partial(getattr(kernels, name), *arguments, thread_count())
            for side, kernels in {"ours": _native.targets[0].guarded, "LAPACK": lapack}.items()
        }
        seconds = in_turn(sides, rounds)
        cells.append(f"{seconds['ours'] * 1e3:.1f} ({seconds['ours'] / seconds['LAPACK']:.2f})")
    return cells


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", type=int, default=[768, 2048, 3072])
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    keep_freed_memory()  # As an enclave does.
    print(f"{machine()}; {_native.targets[0].__name__}. In ms, and as a multiple of LAPACK's time.")
    print("\n| dtype | n | `inv` | `solve` | `cholesky` |\n|---|---|---|---|---|")
    for dtype in "float32", "float64":
        for n in options.sizes:
            print(f"| {' | '.join(row(n, dtype, options.rounds))} |", flush=True)


if __name__ == "__main__":
    main()
