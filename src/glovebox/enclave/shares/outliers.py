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
from glovebox.enclave.shares.passes import norms
from glovebox.primitives.product import Matmul

_MAX_LOCAL_TERMS = 64


def choose(a: Array, balance: Array) -> Array:
    """The indices, on the inner axis, of the terms to compute locally. A quarter are small ones."""
    sizes = np.fmax(norms(a.T, 1 / norms(a, balance), skip_nan=True) * balance, 0)
    count, order = min(_MAX_LOCAL_TERMS, len(sizes) // 8), sizes.argsort()
    # Terms that are 0 lose nothing, so the small ones start after them.
    start = np.minimum(np.sum(sizes == 0), len(sizes) - count)
    return np.append(order[start : start + count // 4], order[len(sizes) - count + count // 4 :])


def product(a: Array, b: Array, indices: Array, transposed: bool) -> Array:
    """Uses the planner's kernel, as BLAS's threads would spin for longer than this takes."""
    operands = [b[indices].T, a[:, indices].T] if transposed else [a[:, indices], b[indices]]
    types = tuple(TensorType(operand.shape, FLOAT32) for operand in operands)
    program = Program(types, (Instruction(Matmul(), (0, 1)),), (2,))
    (found,) = Frame(plan(program, check(program), 0), operands).run()
    return found.T if transposed else found
