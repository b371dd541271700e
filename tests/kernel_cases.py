"""Single calls of every op's kernel, on shapes of any size, and values to fill them with.

An op's calls come from its family, or else from its case in op_cases.py. The table here chooses
others for the ops whose kernels change their method by shape.
"""

import contextlib
import dataclasses
import functools
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
from threadpoolctl import threadpool_limits

from glovebox import _native
from glovebox.core.op import OPS
from glovebox.core.types import BOOL, DTYPES, FLOAT32, INT32, INT64, TensorType
from glovebox.errors import ShapeError
from glovebox.primitives import factorizations, numpy_kernels  # noqa: F401
from glovebox.primitives.families import Elementwise
from glovebox.primitives.matrix import MatrixPrimitive
from glovebox.primitives.squares import Squares

KERNELS = {**OPS, "squares": Squares}
MATRIX_OPS = tuple(name for name, op in OPS.items() if issubclass(op, MatrixPrimitive))


def _cases(name, m, n, matrices):
    """(attributes, *operands). An operand is a type, or a shape that is tried in every dtype."""
    op = KERNELS[name]
    has_fields = bool(dataclasses.fields(op))
    if issubclass(op, Elementwise) and not has_fields:
        broadcast = [((), (m, 1), *[(n,)] * (op.arity - 1))] * (op.arity > 1)
        return [((), *[(m, n)] * op.arity), *broadcast]
    if name in MATRIX_OPS and not has_fields:  # The op's shape rule keeps the calls that fit it.
        shapes = [((*stack, k, k), (*stack, k, wide)) for stack, k, wide in matrices]
        return [case for a, b in shapes for case in (((), a), ((), a, b))]
    return _chosen(name, m, n) or _derived(name, m, n)


@functools.cache
def _derived(name, m, n):
    """The op's uses in its case of op_cases.py, drawn at this size."""
    # These load TensorFlow, which the tests of kernels need for nothing else.
    from hypothesis import HealthCheck, given, settings
    from hypothesis import strategies as st
    from op_cases import CASES
    from op_draws import LargeDraw, uses_of

    assert name in CASES, f"add a case for {name} to op_cases.py"
    found, sizes = {}, []

    @settings(
        max_examples=10,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(st.data())
    def collect(data):
        for op, types in uses_of(name, CASES[name](LargeDraw(data, "float32", m, n))):
            operands = [x.shape if x.dtype == FLOAT32 else x for x in types]
            found[dataclasses.astuple(op), *operands] = None
            sizes.extend(x.size for x in (*types, op.infer(*types)))

    collect()
    assert max(sizes, default=0) >= m * n // 2, f"{name}'s case must take a shape from draw.shape"
    return list(found)


def _int32(*shape):
    return TensorType(shape, INT32)


def _chosen(name, m, n):
    grid, line, thin, flags = (m, n), (m * n,), (m * n // 3, 3), TensorType((m, n), BOOL)
    along = [((0,), grid), ((1,), grid), ((0,), line), ((0,), thin), ((1,), thin)]
    along += [((1,), (m * n // side, side)) for side in (32, 33) if name == "argsort"]
    carrying = [((0,), grid, TensorType((m,), INT64)), ((1,), (m, n // 3, 3), (m, n // 3))]
    lookups = [(grid, (m,), INT64), (line, grid, INT32), (thin[::-1], (2,), INT64)]
    lookups = [(table, TensorType(*ids), ids[0] + table[1:]) for table, *ids in lookups]
    images, patches = (2, m // 2, n // 3, 3), (2, m // 2 - 1, n // 3 - 2, 2, 2, 3)
    seed = TensorType((2,), INT64)
    known = {
        "argsort argmax argmin cumsum": along,
        "sort": [(axis, x, x) for axis, x in along] + carrying,
        # Records take a network for their number of keys, and many matrices a thread each.
        "lexsort": [
            *[((1, keys, run), (6, m * n // 6 + 1)) for keys, run in ((1, 1), (3, 16), (6, 1))],
            *[((2, keys, 1), (m // 5 + 1, 5, n)) for keys in (2, 4, 5)],
        ],
        "segment_scan": [
            ((axis, combine), grid, flags)
            for axis, combine in ((1, "first"), (0, "sum"), (1, "max"), (1, "sum"))
        ],
        # A pass takes 32 nodes and 32 columns, and sums 1 to 4 vectors of bins at once.
        "tree_histogram": [
            ((nodes, bins), _int32(rows, words), _int32(rows), (rows, 2))
            for nodes, bins, rows, words in [
                (3, (5, 17), m * n // 2, 1),
                *[(1, (9, 33, 49, 65, 256), 800, 2), (34, (2,) * 33, 200, 9)] * (m > 100),
            ]
        ],
        "tree_leaves": [
            ((), _int32(rows, words), _int32(*inner), _int32(*inner, set_words), leaves)
            for rows, words, set_words, inner, leaves in [
                (m * n, 1, 1, (1, 3), (1, 4)),
                *[(m * n // 9, 9, 2, (3, 63), (3, 64))] * (m > 16),
            ]
        ],
        "sum max min": [((axis,), x) for axis, x in along] + [(((0, 2),), images)],
        "mask": [((), grid, flags), ((), (n,), flags)],
        "where": [((), flags, grid, (n,))],
        "cast bitcast": [((dtype,), grid) for dtype in DTYPES],
        "reshape": [((line,), grid)],
        "transpose": [(((1, 0),), grid)],
        "broadcast": [(((2, m, n),), grid)],
        "concatenate": [((0,), grid, grid), ((1,), *[(m, 2)] * n)],
        "slice": [(((1, n - 1), (2, -1), (m // 2, n)), grid)],
        "slice_add": [(((1, n - 1), (2, -1)), grid, (m // 2, n))],
        "gather": [((), table, ids) for table, ids, _ in lookups],
        "scatter_add": [((), *operands) for operands in lookups],
        "patches": [(((2, 2), (1, 1), (1, 2)), images)],
        "patches_add": [(((1, 1), (1, 2)), images, patches)],
        "matmul": [
            ((), grid, (n, 9)),
            ((), (9, m), grid),
            ((), grid, (n, 1)),
            ((), (1, m), grid),
            ((), (m, 1), (1, n)),
            ((), (m, 9), (9, n)),
            ((), (m, 5, n // 5), (n // 5, 3)),
            ((), (2, m // 2, n // 2), (n // 2, n // 2)),
        ],
        "uniform normal": [((grid, dtype), seed) for dtype in ("float32", "float64")],
        "squares": [((), grid), ((), thin)],
    }
    return next((cases for names, cases in known.items() if name in names.split()), None)


def calls(name, m, n, matrices):
    """Each (op, input types, output type), with operands of about m * n elements.

    `matrices` gives the linalg ops their (stack, side, columns of the right side).
    """
    found = {}
    for attributes, *operands in _cases(name, m, n, matrices):
        op = KERNELS[name](*attributes)
        for dtype in DTYPES.values():
            types = [x if isinstance(x, TensorType) else TensorType(x, dtype) for x in operands]
            with contextlib.suppress(ShapeError):
                found[op, *types] = op, types, op.infer(*types)
    assert found, f"no case fits {name}"
    return list(found.values())


def ordinary(type, random, name=None):
    """Integers are mostly small enough to be indices. For `name`'s matrices, every op succeeds."""
    if type.dtype.kind != "f":
        high = 2 if type.dtype == BOOL else max(3, type.size // 2)
        return random.integers(0, high, type.shape).astype(type.dtype)
    x = random.uniform(-1, 1, type.shape)
    if name in MATRIX_OPS:
        x += 2 * type.shape[-2] * np.eye(*type.shape[-2:])
    return x.astype(type.dtype)


def awkward(dtype):
    """The values at which kernels go wrong. NaNs are quiet and signalling, with payloads."""
    if dtype.kind != "f":
        limits = np.iinfo(dtype if dtype.kind == "i" else np.int8)
        return np.array([limits.min, limits.max, 0, 1, -1, 2, -2]).astype(dtype)
    limits, unsigned = np.finfo(dtype), f"u{dtype.itemsize}"
    plain = np.array([0, 1, 2, 0.5, 1e6, limits.tiny, limits.max, np.inf, np.nan], dtype)
    words = plain.view(unsigned)
    # By their bits, as arithmetic would flush the denormals.
    words = np.concatenate([words, words[-2:] + 5, words[:1] + 3, words[5:6] - 1])
    return np.concatenate([words, words | 1 << (8 * dtype.itemsize - 1)]).view(dtype)


def wild(type, random):
    values = awkward(type.dtype)
    return values[random.integers(0, len(values), type.shape)]


def mixed(type, random):
    """Ties, awkward values, and values that differ only in their last bits."""
    x = ordinary(type, random)
    near = x * 0 + 1 + (x * 20).astype(int) * np.spacing(x * 0 + 1) if x.dtype.kind == "f" else ~x
    return np.choose(random.integers(0, 3, x.shape), [x, near.astype(x.dtype), wild(type, random)])


def linalg_kernels(target):
    """The linalg ops use this build of the C++ core, or with None, LAPACK alone."""
    # A mock would allocate a record of each call.
    return mock.patch.object(factorizations, "core_kernels", lambda: target)  # noqa: PT008


def in_float_mode(flushed, function):
    """Call it on a thread of its own, which flushes denormals as the server's do, or keeps them."""

    def call():
        if flushed:
            _native.flush_denormals()
        with np.errstate(all="ignore"):
            return function()

    # A helper thread that started now would inherit the mode, and keep it for later tests.
    with threadpool_limits(1), ThreadPoolExecutor(1) as thread:
        return thread.submit(call).result()
