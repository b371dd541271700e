"""The canary's programs: every op and fused step, on both sides of each switch between kernels."""

import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import kernel_cases
import numpy as np
from kernel_cases import MATRIX_OPS

import glovebox as gb
from glovebox.core import tree
from glovebox.core.lower import lower
from glovebox.core.op import OPS
from glovebox.core.program import Program
from glovebox.core.secret import placeholder
from glovebox.core.types import BOOL, FLOAT32, FLOAT64, INT32, INT64, TensorType
from glovebox.ops.special import erfc
from glovebox.primitives.numpy_kernels.linalg import LAPACK_SIZE
from glovebox.primitives.select import mask

# Less than a group of vectors; exactly one tile of a fused step; tiles and a part of one; and
# enough for several threads, and for several tiles of a NumPy kernel.
GRIDS = (4, 9), (16, 32), (37, 41), (130, 263)
# Inverses are unrolled up to 4 and 8. Lanes end at 6 to 32, by the op, the dtype and the vectors'
# width. Whole columns, with a kernel for each number of vectors, end at 24, 48, 64 or 128, and with
# AVX-512 also take inverses of 13 to 16. Larger matrices go in blocks of 8 or 16 columns, and rows
# of 128 get extra padding.
SIDES = [1, *range(4, 10), 11, 12, 13, 16, 17, 18, 20, 21, 24, 25, 32, 33, 48, 49, 64, 65]
SIDES += [81, 97, 128, 129, 160]
# Rows, terms and columns. One row or column is a product with a vector. The others go in tiles of
# 6 rows, and in blocks of 48 rows, 288 terms and 128 or 256 columns.
PRODUCTS = [
    *[(1, 1, 1), (1, 63, 1), (1, 257, 2049), (257, 65, 1), (1, 16_385, 1), (5, 1, 7)],
    *[(6, 16, 64), (7, 17, 65), (48, 288, 128), (49, 289, 129), (13, 5, 256), (9, 260, 257)],
]
# A table's rows and columns, and the ids. At guarded ids, a small table is scanned. Others go in
# blocks and batches, by strips of 16 or 32 words, and are steps up to 2,048 rows or ids.
LOOKUPS = [(7, 35, 300), (700, 35, 40), (200, 9, 600), (2048, 17, 2049), (2049, 2, 2049)]
# A group-by's sums are tallied: from 65,536 ids, for up to 4 columns. Up to 48 rows are scanned.
TALLIES = [(48, 4, 65_536), (49, 1, 65_541)]


class Case(NamedTuple):
    """`constants` are the last inputs of the program. The test fills the others."""

    name: str
    program: Program
    constants: list[np.ndarray]

    @property
    def types(self):
        return self.program.inputs[: len(self.program.inputs) - len(self.constants)]

    def __str__(self):
        return f"{self.name}({', '.join(map(str, self.types))})"


def _case(name, function, *types):
    inputs = list(map(placeholder, types))
    program, sources = lower(tree.leaves(function(*inputs)), inputs)
    return Case(name, program, sources[len(inputs) :])


def _backwards(x):
    return x[(slice(None, None, -1),) * x.ndim]


def of_op(name, sampler=None) -> Iterator[Case]:
    """An op without a case in op_cases.py raises AssertionError.

    A `sampler` picks two of the op's dtypes and forms at each size. Matrix ops keep them all.
    """
    if name in MATRIX_OPS:
        # 19 matrices fill the widest vector and start another. Lanes take up to 32 right sides,
        # and whole columns 8.
        stacks = [((19 if n <= 33 else len(_DAMAGES),), n, (3, 1)[n % 2]) for n in SIDES]
        stacks += [((19,), 8, 32), ((19,), 8, 33), ((2,), 0, 1), ((2,), 5, 0)]
        stacks += [((), 48, 8), ((), 48, 9), ((), 48, 17)]
        stacks += [((), 5, 129)]  # Guarded matrices and right sides go in strips of up to 128.
        for op, types, _ in kernel_cases.calls(name, *GRIDS[0], stacks):
            yield _case(name, op, *types)
        return
    for grid in GRIDS:
        calls = kernel_cases.calls(name, *grid, [])
        for place in sampler.permutation(len(calls))[:2] if sampler else range(len(calls)):
            op, types, _ = calls[place]
            yield _case(name, op, *types)
            if grid == GRIDS[2]:
                yield _case(name, lambda *xs, op=op: op(*map(_backwards, xs)), *types)


def of_ops(names, sampler=None) -> Iterator[Case]:
    return itertools.chain.from_iterable(of_op(name, sampler) for name in sorted(names))


def around_lapack() -> Iterator[Case]:
    """The largest matrix that the host gives the C++ core, and the smallest for LAPACK."""
    stacks = [((), n, 3) for n in (LAPACK_SIZE - 1, LAPACK_SIZE)]
    for name in MATRIX_OPS:
        for op, types, _ in kernel_cases.calls(name, *GRIDS[0], stacks):
            yield _case(name, op, *types)


def _chain(a, b, flags):
    """It has several results, both widths of float, and operands of every kind of stride."""
    y = gb.where(flags, gb.tanh(a * b[0]) + a[0, 0], gb.sqrt(abs(a)) / b)
    return y, y > a, y.astype(FLOAT64) * 3 - b[::-1], gb.nn.relu(y).T + 1


def _mixed_chain(a, b):
    """Floats, integers and booleans in the registers of one step."""
    p, q = a.astype(BOOL), gb.isfinite(b)
    curves = [f(a) for f in (gb.exp, gb.tanh, gb.nn.sigmoid, gb.erf, erfc, gb.nn.relu, gb.sqrt)]
    pairs = [a + b, a - b, a * b, a / b, gb.maximum(a, b), gb.minimum(-a, abs(b))]
    tests = [a == b, a != b, a < b, a <= b, ~p, q.astype(a.dtype)]
    casts = [a.astype(INT32).astype(a.dtype), b.astype(FLOAT32).astype(FLOAT64)]
    return curves, pairs, tests, casts, mask(a, q), gb.where(p, a, b)


def _long_chain(a):
    """More ops than one fused step takes."""
    return functools.reduce(lambda y, _: gb.maximum(y * a, -y) + a, range(20), a)


def _with_gradients(function):
    def both(*inputs):
        y = function(*inputs)
        return y, gb.grad(gb.sum(y * y), [x for x in inputs if x.dtype.kind == "f"])

    return both


def tallies() -> Iterator[Case]:
    for (rows, width, count), dtype in itertools.product(TALLIES, (FLOAT32, FLOAT64, INT32, INT64)):
        types = ((rows, width), dtype), ((count,), INT32), ((count, width), dtype)
        yield _case("tally", OPS["scatter_add"](), *itertools.starmap(TensorType, types))


def fused() -> Iterator[Case]:
    """Programs in which the planner joins ops, or gives one the memory of another."""
    for dtype in (FLOAT32, FLOAT64):

        def floats(*shapes, dtype=dtype):
            return [TensorType(shape, dtype) for shape in shapes]

        for grid in GRIDS:
            yield _case("chain", _chain, *floats(grid, grid), TensorType(grid, BOOL))
            yield _case("mixed chain", _mixed_chain, *floats(grid, grid))
            yield _case("long chain", _long_chain, *floats(grid))
            yield _case("softmax", _with_gradients(gb.nn.softmax), *floats(grid))
            ids = TensorType(grid[:1], INT32)
            yield _case("lookup", _with_gradients(lambda x, ids: x[ids]), *floats(grid), ids)
        for rows, width, count in LOOKUPS:
            both, ids = _with_gradients(lambda x, ids: x[ids]), TensorType((count,), INT32)
            yield _case("long lookup", both, *floats((rows, width)), ids)
        for m, k, n in PRODUCTS:
            yield _case("a @ b", gb.matmul, *floats((m, k), (k, n)))
            yield _case("a.T @ b.T", lambda a, b: a.T @ b.T, *floats((k, m), (n, k)))
            yield _case("strided @", lambda a, b: a[::-1] @ b[:, ::2], *floats((m, k), (k, 2 * n)))
            yield _case("c + a @ b", lambda a, b, c: c + a @ b, *floats((m, k), (k, n), (m, n)))
        # Sums change their method at 16, 1,024 and 4,096 terms, and go in strips of 256 columns.
        for terms, width in [
            (15, 1),
            (16, 1),
            (1024, 2),
            (1025, 2),
            (4096, 1),
            (4097, 1),
            (5, 257),
        ]:
            yield _case("sum", lambda x: gb.sum(x, 0), *floats((terms, width)))
        # The gradient of a convolution changes its method at 8 channels, and past 128 taps.
        conv = _with_gradients(lambda x, w: gb.nn.conv2d(x, w, 1, "SAME"))
        for window, channels in [((3, 3), 7), ((3, 3), 8), ((8, 16), 1), ((3, 43), 1)]:
            yield _case("conv2d", conv, *floats((2, 9, 7, channels), (*window, channels, 5)))
        pool = _with_gradients(lambda x: gb.nn.max_pool(x, 2, 2, "VALID"))
        yield _case("max_pool", pool, *floats((2, 9, 6, 11)))
        yield _case("a.T @ b", lambda a, b: a.mT @ b, *floats((2, 33, 103), (2, 33, 70)))
        yield _case("in pieces", lambda a, b: a.T @ b, *floats((8192, 2), (8192, 3)))
        yield _case("no terms", lambda a, b: (a @ b, gb.sum(a, 1)), *floats((40, 0), (0, 30)))
        yield _case("no rows", lambda x, i: x[i], *floats((0, 30)), TensorType((40,), INT32))


def _regular(a, random):
    return a


def _zeros(a, random):
    return np.zeros_like(a)


def _identity_but_for_the_last_entry(a, random):
    return np.diag(np.arange(len(a)) < len(a) - 1).astype(a.dtype)


def _zero_column(a, random):
    return a * (np.arange(len(a)) != random.integers(len(a)))


def _rank_one(a, random):
    return np.ones_like(a)


def _pivoted(a, random):
    return random.permutation(a)


def _denormal(a, random):
    return a / len(a) / 8 * np.finfo(a.dtype).tiny


def _underflowing(a, random):
    return random.uniform(1, 2, a.shape) * np.finfo(a.dtype).tiny


def _overflowing(a, random):
    return random.uniform(-1, 1, a.shape) * np.finfo(a.dtype).max


def _one_entry(value):
    def damage(a, random):
        a[*sorted(random.integers(len(a), size=2), reverse=True)] = value
        return a

    return damage


def _wild(a, random):
    return kernel_cases.wild(TensorType(a.shape, a.dtype), random)


_DAMAGES = [
    *(_regular, _zeros, _identity_but_for_the_last_entry, _zero_column, _rank_one, _pivoted),
    *(_denormal, _underflowing, _overflowing, _one_entry(np.nan), _one_entry(-np.inf), _wild),
]


def _sprinkled(type, random):
    """A few awkward values. With many, a sum is NaN whatever else went into it."""
    x = kernel_cases.ordinary(type, random)
    if x.size:
        places = random.integers(x.size, size=min(x.size // 8, 40))
        x.flat[places] = random.choice(kernel_cases.awkward(type.dtype), len(places))
    return x


FILLS = kernel_cases.ordinary, _sprinkled, kernel_cases.wild


def fillings(case, random, fills) -> Iterator[list[np.ndarray]]:
    """Inputs by each of `fills`. A stack of matrices instead holds every kind of damage at once."""
    if case.name in MATRIX_OPS:
        stack = kernel_cases.ordinary(case.types[0], random, case.name)
        damages = itertools.cycle(random.permutation(_DAMAGES))
        for place in np.ndindex(stack.shape[:-2]) if stack.size else ():
            stack[place] = next(damages)(stack[place], random)
        yield [stack, *[_sprinkled(type, random) for type in case.types[1:]], *case.constants]
        return
    for fill in fills:
        yield [*[np.asarray(fill(type, random)) for type in case.types], *case.constants]
