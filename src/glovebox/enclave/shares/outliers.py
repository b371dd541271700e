"""Computes the largest and the smallest terms of a product locally, to limit quantisation error.

A shared row is rounded relative to its norm. One huge column, or one huge record in `x.T @ x`,
would leave no precision for the results that do not use it, and a tiny one would have none itself.
Which terms are local is secret, so how many is fixed by the shapes.
"""

import numpy as np

from glovebox.core.program import Instruction, Program, check
from glovebox.core.types import FLOAT32, Array, TensorType
from glovebox.enclave.executor import Frame
from glovebox.enclave.planner import plan
from glovebox.enclave.shares import passes
from glovebox.primitives.elementwise import add
from glovebox.primitives.product import Matmul


def count(terms: int) -> int:
    return min(64, terms // 8)  # As kMostLocal in native/shares/passes.h.


def choose(a: Array, balance: Array) -> Array:
    """A 1 for each term, on the inner axis, to compute locally. A quarter are small ones."""
    local = np.empty(len(balance), np.uint8)
    passes.kernels.choose(*passes.as_stored(a), balance, count(len(local)), local)
    return local


def product(a: Array, b: Array, local: Array, transposed: bool) -> Array:
    """The sum of the `local` terms of `a @ b`."""
    left, right = (np.empty((count(len(local)), len(x)), FLOAT32) for x in (a, b.T))
    for x, terms in [(a, left), (b.T, right)]:
        passes.kernels.take(*passes.as_stored(x), local, terms)
    return multiply(right.T, left).T if transposed else multiply(left.T, right)


def multiply(a: Array, b: Array, *base: Array) -> Array:
    """`a @ b`, plus `base` if there is one, by the planner's constant-time kernels."""
    types = tuple(TensorType(x.shape, FLOAT32) for x in (a, b, *base))
    steps = Instruction(Matmul(), (0, 1)), *[Instruction(add, (2, 3)) for _ in base]
    program = Program(types, steps, (len(types) + len(base),))
    planned = plan(program, check(program), 0, guarded=range(len(types)))
    return Frame(planned, [a, b, *base]).run()[0]
