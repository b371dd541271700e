"""Computes the largest terms of a product locally, to limit quantisation error.

A shared row is rounded relative to its norm. One huge column, or one huge record in a gradient,
would leave no precision for the results that do not use it. Which terms are local is secret, so
how many is fixed by the shapes.
"""

from glovebox.core.program import Instruction, Program, check
from glovebox.core.types import FLOAT32, Array, TensorType
from glovebox.enclave.executor import Frame
from glovebox.enclave.planner import plan
from glovebox.primitives.product import Matmul

_MAX_LOCAL_TERMS = 32


def largest(magnitudes: Array) -> Array:
    """The indices, on the inner axis, of the terms to compute locally."""
    count = min(_MAX_LOCAL_TERMS, len(magnitudes) // 8)
    return magnitudes.argsort()[len(magnitudes) - count :]


def add_terms(a: Array, b: Array, indices: Array, out: Array) -> None:
    """Uses the planner's kernel, as BLAS's threads would spin for longer than this takes."""
    operands = [a[:, indices], b[indices]]
    if out.strides[1] != out.itemsize:
        operands, out = [operands[1].T, operands[0].T], out.T
    types = tuple(TensorType(operand.shape, FLOAT32) for operand in operands)
    program = Program(types, (Instruction(Matmul(), (0, 1)),), (2,))
    out += Frame(plan(program, check(program), 0), operands).run()[0]
