"""The batched form of every op gives each row what it would get alone, whatever the others hold."""

import numpy as np
import planning
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from op_cases import CASES, Draw

from glovebox.core.lower import interpret
from glovebox.core.op import OPS
from glovebox.core.program import check
from glovebox.core.secret import constant
from glovebox.enclave.dp.batching import Batch, Value
from glovebox.primitives.index import gather, scatter_add

ROWS = 3


def batched(program, inputs, by_row):
    """The outputs, if `inputs` have a further axis where `by_row` says so."""

    def function(*secrets):
        given = {place: Value(x, by_row[place]) for place, x in enumerate(secrets)}
        batch = Batch(
            program, check(program), ROWS, given, lambda op, type: constant(np.zeros(*type))
        )
        return list(map(batch.each, program.outputs))

    return planning.compute(function, *inputs)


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
