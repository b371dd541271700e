"""No row of a batch changes any bit of another's result, as the clipping of each row assumes."""

import itertools
from unittest import mock

import kernel_cases
import numpy as np
import planning
import pytest
from privately import Sums, without
from support import Served

import glovebox as gb
from glovebox import _native
from glovebox.core import native
from glovebox.core.expr import placeholder
from glovebox.core.lower import lower
from glovebox.core.op import Batched
from glovebox.core.program import Instruction, Program, check
from glovebox.core.types import DTYPES, TensorType
from glovebox.enclave.dp.batching import Batch
from glovebox.enclave.executor import Frame
from glovebox.primitives.index import scatter_add

# More than the lanes of the widest vector, in which rows or their matrices lie side by side.
ROWS = 19
MATRICES = [((), 1, 1), ((2,), 3, 2), ((), 9, 1), ((), 35, 1), ((), 29, 34)]
TARGETS = {"core": _native.targets[0], "no core": None}
MODES = pytest.mark.parametrize("flushed", [False, True], ids=["denormals", "flushed"])


def batched(op, types, by_row):
    """The op's program for ROWS rows, the types of its inputs, and its constants."""
    if op.name == "squares":  # Clipping applies this to the whole batch, so it has no rule.
        inputs = [placeholder(types[0]._replace(shape=(ROWS, types[0].size)))]
        result = op(*inputs)
    else:
        one = Program(tuple(types), (Instruction(op, tuple(range(len(types)))),), (len(types),))
        pairs = zip(types, by_row, strict=True)
        inputs = [placeholder(x._replace(shape=(ROWS,) * own + x.shape)) for x, own in pairs]
        given = dict(enumerate(map(Batched, inputs, by_row)))
        result = Batch(one, check(one), ROWS, given, None).each(len(types))
    program, sources = lower([result], inputs)
    return program, program.inputs[: len(inputs)], sources[len(inputs) :]


def fill(kind, type, random, name):
    if kind == "negative zeros" and type.dtype.kind == "f":
        return -np.zeros(*type)
    if kind == "wild":
        return kernel_cases.wild(type, random)
    x = kernel_cases.ordinary(type, random, name if len(type.shape) > 1 else None)
    return x % 3 if x.dtype.kind == "i" else x  # In range, as an index.


def check_rows(op, types, by_row, random):
    program, types, constants = batched(op, types, by_row)
    plan, kinds = planning.plan(program), ("ordinary", "wild", "negative zeros")
    worlds = [[fill(kind, x, random, op.name) for x in types] for kind in kinds]
    for inputs in worlds:
        (before,) = Frame(plan, [*inputs, *constants]).run()
        for others, first in itertools.product(worlds, (0, 1)):
            mixed = [x.copy() for x in inputs]
            for x, other in itertools.compress(zip(mixed, others, strict=True), by_row):
                x[1 - first :: 2] = other[::-1][1 - first :: 2]
            (after,) = Frame(plan, [*mixed, *constants]).run()
            assert after[first::2].tobytes() == before[first::2].tobytes(), (op, types)


@MODES
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", sorted(kernel_cases.KERNELS.keys() - {"uniform", "normal"}))
def test_a_row_keeps_its_bits_whatever_the_others_hold(name, target, flushed):
    """A random op is left out: the enclave draws its numbers, and no row's value enters them."""
    random, kernels = np.random.default_rng(0), TARGETS[target]

    matrices = MATRICES if kernels else MATRICES[1:2]  # LAPACK takes one matrix at a time.

    def check_all():
        for op, types, _ in kernel_cases.calls(name, 6, 35, matrices):
            alone = np.eye(len(types), dtype=bool)[:3].tolist()
            for by_row in {(True,) * len(types), *map(tuple, alone)}:
                check_rows(op, types, by_row, random)

    with (
        kernel_cases.linalg_kernels(kernels),
        mock.patch.object(native, "kernels", return_value=kernels),
    ):
        kernel_cases.in_float_mode(flushed, check_all)


@MODES
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_an_index_out_of_range_touches_nothing(dtype, target, flushed):
    values, ids = kernel_cases.awkward(DTYPES[dtype]), np.array([-1, 2, 2**62, -(2**63)])
    updates = kernel_cases.wild(TensorType((4, 3), values.dtype), np.random.default_rng(0))

    def check_all():
        for place in range(len(values)):
            table = values[np.full((2, 3), place)]
            (found,) = planning.compute(scatter_add, table, ids, updates, target=TARGETS[target])
            assert found.tobytes() == table.tobytes()

    kernel_cases.in_float_mode(flushed, check_all)


def test_one_rows_index_does_not_move_the_others_share_of_a_private_sum(owner):
    def gradients(x):
        """-1 for as long as this row's own -0.0, which no index names, keeps its sign."""
        x = x.reshape(1).astype("float32")
        table = scatter_add(gb.concatenate([x * -0.0, x]), x.astype("int64") + 1, x)
        return [gb.sign(1 / table[:1])]

    flag, script = without("noise")
    no_core = f"import sys; sys.modules['glovebox._native'] = None\n{script}"
    with Served(command=(flag, no_core)) as served, served.connect() as box:
        for last in (0, 7):
            table = owner.lend({"x": np.array([0] * 7 + [last])}, box, served, open=True)
            (total,) = Sums(box, [table["x"]], gradients, gb.Privacy(1, 1e-5, 1)).step()
            assert total == pytest.approx([-8], abs=0.1)
