"""The planner's float32 matrix product beside NumPy's BLAS, in this process."""

import functools

import numpy as np
from timing import in_turn

from glovebox.core.lower import lower
from glovebox.core.program import check
from glovebox.core.secret import as_secret
from glovebox.enclave.executor import Frame
from glovebox.enclave.planner import plan

SHAPES = [(32, 845, 256), (512, 845, 256), (15488, 288, 64), (2048, 2048, 2048), (1, 4096, 4096)]


def run(rounds: int) -> None:
    print("| Rows, inner size, columns | Ours, GFLOP/s | BLAS, GFLOP/s |\n|---|---|---|")
    random = np.random.default_rng(0)
    for m, k, n in SHAPES:
        a, b = random.random((m, k), "f4"), random.random((k, n), "f4")
        program, inputs = lower([as_secret(a) @ as_secret(b)])
        sides = {
            "ours": Frame(plan(program, check(program), 0), inputs).run,
            "blas": functools.partial(np.matmul, a, b, out=a @ b),
        }
        rates = [f"{2e-9 * m * k * n / time:.0f}" for time in in_turn(sides, rounds).values()]
        print(f"| {m:,}, {k:,}, {n:,} | {' | '.join(rates)} |")


if __name__ == "__main__":
    run(5)
