"""Keeps the largest terms of a product at home, where they cannot drown the others.

A shared row is rounded relative to its norm. One huge column, or one huge record in a gradient,
would leave nothing of the results that do not use it. Which terms stay is secret, and so how many
is fixed by the shapes.
"""

from glovebox.core.program import Instruction, Program, check
from glovebox.core.types import FLOAT32, Array, TensorType
from glovebox.enclave.executor import Frame
from glovebox.enclave.planner import plan
from glovebox.primitives.product import Matmul

_KEPT = 32


def largest(shares_of_norms: Array) -> Array:
    """The places on the inner axis that stay."""
    count = min(_KEPT, len(shares_of_norms) // 8)
    return shares_of_norms.argsort()[len(shares_of_norms) - count :]


def add_terms(a: Array, b: Array, places: Array, out: Array) -> None:
    """By the planner's kernel, as BLAS's threads would spin for longer than this takes."""
    sides = [a[:, places], b[places]]
    if out.strides[1] != out.itemsize:
        sides, out = [sides[1].T, sides[0].T], out.T
    types = tuple(TensorType(side.shape, FLOAT32) for side in sides)
    program = Program(types, (Instruction(Matmul(), (0, 1)),), (2,))
    out += Frame(plan(program, check(program), 0), sides).run()[0]
