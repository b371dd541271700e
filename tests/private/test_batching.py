"""The batched form of every op gives each row what it would get alone, whatever the others hold."""

import numpy as np
import planning
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from op_cases import CASES
from op_draws import Draw

from glovebox.core.expr import placeholder
from glovebox.core.lower import interpret
from glovebox.core.op import OPS, Batched, Op
from glovebox.core.program import Instruction, Program, check, program_of
from glovebox.core.types import FLOAT32, INT64, TensorType
from glovebox.enclave.dp.batching import Batch
from glovebox.errors import UnsupportedError
from glovebox.primitives.index import gather, scatter_add
from glovebox.primitives.random import Uniform

ROWS = 3


def batched(program, inputs, by_row):
    """The outputs, if `inputs` have a further axis where `by_row` says so."""
    given = [placeholder(TensorType(x.shape, x.dtype)) for x in inputs]  # As in the enclave.
    batch = Batch(program, check(program), ROWS, dict(enumerate(map(Batched, given, by_row))), None)
    whole, constants = program_of(list(map(batch.each, program.outputs)), given)
    return planning.run(whole, list(map(planning.fenced_copy, [*inputs, *constants])))


def varied(x, random):
    """Other valid values for each row: integers keep their range."""
    if x.dtype.kind == "f":
        return np.stack([x * random.uniform(0.9, 1) for _ in range(ROWS)]).astype(x.dtype)
    return np.stack([random.permutation(x.flatten()).reshape(x.shape) for _ in range(ROWS)])


@pytest.mark.parametrize("name", sorted(OPS.keys() - {"uniform", "normal"}))
def test_a_batch_equals_its_rows_one_by_one(name):
    @settings(max_examples=12)
    @given(st.data())
    def check_one(data):
        draw = Draw(data, "float64")
        call = CASES[name](draw)
        program, inputs = planning.record(call.ours, call.inputs)
        by_row = [p < len(call.inputs) and draw.among(True, False) for p in range(len(inputs))]
        inputs = [varied(x, draw.random) if r else x for x, r in zip(inputs, by_row, strict=True)]
        found = batched(program, inputs, by_row)
        for row in range(ROWS):
            own = [np.asarray(x[row]) if r else x for x, r in zip(inputs, by_row, strict=True)]
            for ours, alone in zip(found, interpret(program, own), strict=True):
                np.testing.assert_allclose(ours[row], alone, rtol=1e-9, atol=1e-12)

        for x in (x for x, r in zip(inputs, by_row, strict=True) if r):
            x[1] = np.nan if x.dtype.kind == "f" else ~x[1]
        for ours, before in zip(batched(program, inputs, by_row), found, strict=True):
            assert ours[::2].tobytes() == before[::2].tobytes(), "one row changed another"

    check_one()


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_an_index_out_of_range_cannot_reach_another_rows_table(dtype):
    tables = np.arange(1.0, 13).reshape(ROWS, 4)
    ids = np.tile(
        np.array([-4, -1, 4, 7, np.iinfo(dtype).max, np.iinfo(dtype).min], dtype), (ROWS, 1)
    )
    program, _ = planning.record(
        lambda t, i, u: [gather(t, i), scatter_add(t, i, u)], [tables[0], ids[0], np.ones(6)]
    )
    read, written = batched(program, [tables, ids, np.ones(6)], [True, True, False])
    assert not read.any()
    assert (written == tables).all()


class WithoutRule(Op):
    name = "without_rule"

    def infer(self, x):
        return x


class OtherDistribution(Uniform):
    name = "other_distribution"


@pytest.mark.parametrize(
    ("op", "type"),
    [
        (WithoutRule(), TensorType((2,), FLOAT32)),
        (OtherDistribution((4,), "float32"), TensorType((2,), INT64)),
    ],
)
def test_an_op_without_a_rule_is_refused(op, type):
    program = Program((type,), (Instruction(op, (0,)),), (1,))
    with pytest.raises(UnsupportedError, match=f"no rule for the op {op.name}"):
        batched(program, [np.zeros((ROWS, 2), type.dtype)], [True])
