"""A partitioned program's shards, run in this process, give what the whole program gives."""

import os

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from op_draws import Draw

import glovebox as gb
from glovebox.core import tree
from glovebox.core.lower import interpret, lower
from glovebox.core.op import OPS
from glovebox.core.registry import FUNCTIONS
from glovebox.core.secret import placeholder, type_of
from glovebox.core.types import TensorType
from glovebox.primitives.random import Normal, Uniform
from glovebox.training.parallel import exchanges
from glovebox.training.parallel.partition import BatchSplit, Partition
from glovebox.training.parallel.stages import levels, shard_step

ROWS, RANDOM = 11, np.random.default_rng(0)
X, W = RANDOM.normal(size=(ROWS, 6)), RANDOM.normal(size=(6, 6))
IDS, SEED = RANDOM.integers(-1, 7, (ROWS, 2)), np.array([1, 2])


def run_shards(program, inputs, split):
    """Each shard's outputs, and the bytes that the first one has received."""
    plans = [shard_step(Partition(program, split, shard)) for shard in range(split.shards)]
    held, received = [], 0
    for shard, plan in enumerate(plans):
        own = [x[split.span(shard)] if at in split.batch else x for at, x in enumerate(inputs)]
        held.append({**plan.constants, **dict(zip(plan.inputs, own, strict=True))})
    for stages in zip(*[plan.stages for plan in plans], strict=True):
        results = []
        for shard, stage in enumerate(stages):
            outputs = interpret(stage.program, [held[shard][x] for x in stage.reads])
            made = dict(zip(stage.makes, outputs, strict=True))
            results.append([made[x] for x in stage.results])
            held[shard] = {x: v for x, v in (held[shard] | made).items() if x in stage.keeps}
        for values, stage in zip(held, stages, strict=True):
            for sender, numbers in stage.received.items():
                values.update(zip(numbers, results[sender], strict=True))
        received += sum(x.nbytes for sender in stages[0].received for x in results[sender])
    return results, received


def check(function, arrays, batch, shards):
    """Returns the first shard's Partition, and the bytes that it has received."""
    inputs = [placeholder(TensorType(x.shape, x.dtype)) for x in arrays]
    program, sources = lower(function(*inputs), inputs)
    values = [*arrays, *sources[len(arrays) :]]
    split = BatchSplit(batch, len(arrays[batch[0]]), shards)
    (first, *others), received = run_shards(program, values, split)
    for found, expected in zip(first, interpret(program, values), strict=True):
        assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
        np.testing.assert_allclose(found, expected, 1e-9, 1e-9)
    for other in others:
        assert [x.tobytes() for x in other] == [x.tobytes() for x in first]
    return Partition(program, split, 0), received


def with_gradient(loss):
    return lambda x, ids, w, seed: [y := loss(x, ids, w, seed), gb.grad(y, w)]


def recurrent(x, ids, w, seed):
    """Time-major, so the rows are the inner index of the stacked matrices."""
    steps = gb.concatenate([x * time for time in (1.0, 2.0, 3.0)]) @ w
    state = gb.tanh(steps[:ROWS])
    for time in (1, 2):
        state = gb.tanh(steps.reshape(3, ROWS, 6)[time] + state @ w)
    return state.mean()


def normalised(x, ids, w, seed):
    h = x @ w
    h = (h - h.mean(0)) / gb.sqrt(gb.square(h - h.mean(0)).mean(0) + 0.1)
    return (gb.tanh(h) * x).mean()


def contrastive(x, ids, w, seed):
    return -(gb.nn.log_softmax((x @ w) @ (x @ w).T) * np.eye(ROWS)).mean()


def mixed_up(x, ids, w, seed):
    partners = gb.argsort(Uniform((ROWS,), "float64")(seed))
    return gb.square((x + x[partners]) @ w).mean()


# Each loss, its levels of collectives, and whether they gather anything.
LOSSES = {
    "mean": (lambda x, ids, w, seed: gb.tanh(x @ w).mean() + gb.square(w).sum(), 1, False),
    "weighted": (lambda x, ids, w, seed: (gb.tanh(x @ w) * x).sum() / abs(x).sum(), 2, False),
    "root": (lambda x, ids, w, seed: gb.sqrt(gb.square(x @ w).mean()), 2, False),
    "gates": (lambda x, ids, w, seed: ((x @ w[:, :3]) * (x @ w[:, 3:])).mean(), 1, False),
    "lookup": (lambda x, ids, w, seed: (w[ids].sum(1) * x).mean(), 1, False),
    "dropout": (lambda x, ids, w, seed: gb.nn.dropout(x @ w, 0.5, seed=seed).mean(), 1, False),
    "noise": (lambda x, i, w, s: gb.tanh(Normal((ROWS, 6), "float64")(s) @ w).mean(), 1, False),
    "recurrent": (recurrent, 1, False),
    "normalised": (normalised, 5, False),
    "largest": (lambda x, ids, w, seed: (x @ w).max(0).sum() - (x @ w).min(), 3, True),
    "first row": (lambda x, ids, w, seed: gb.square(x @ w)[0].sum(), 1, True),
    "differences": (lambda x, i, w, s: gb.square((x @ w)[1:] - (x @ w)[:-1]).sum(), 2, True),
    "ranked": (lambda x, ids, w, seed: gb.sort(x @ w, 0).cumsum(0).mean(), 2, True),
    "contrastive": (contrastive, 3, True),
    "mixed up": (mixed_up, 2, True),
}


@pytest.mark.parametrize("shards", [2, 4])
@pytest.mark.parametrize("name", LOSSES)
def test_a_loss_and_its_gradient_are_the_whole_batchs(name, shards):
    loss, expected_levels, gathers = LOSSES[name]
    partition, _ = check(with_gradient(loss), [X, IDS, W, SEED], (0, 1), shards)
    found = levels(partition)
    assert len(found) == expected_levels
    assert any(own.widths for level in found for own in level) == gathers


def test_shards_of_one_row_and_outputs_by_row():
    check(lambda x, w: [x @ w, x, (x > 0).max(0), x.T @ x, x[:, :0], w], [X, W], (0,), ROWS)


def test_a_large_table_gets_the_rows_that_were_looked_up_and_no_sum_of_its_size():
    table = RANDOM.normal(size=(5000, 6))
    _, received = check(with_gradient(LOSSES["lookup"][0]), [X, IDS, table, SEED], (0, 1), 3)
    assert received < 2000


@pytest.mark.parametrize("shards", [4, 5, 7, 16])
def test_among_many_a_shard_receives_about_twice_the_gradient(shards, monkeypatch):
    monkeypatch.setattr(exchanges, "BYTE_TIME", 1e9)  # As if these few bytes were many.
    x = RANDOM.normal(size=(16, 21))
    partition, received = check(lambda x: [x.T @ x, (x > 0).sum()], [x], (0,), shards)
    assert received < 2.2 * max(type_of(y).nbytes for y in partition.outputs)


@pytest.mark.skipif("GLOVEBOX_EVERY_OP" not in os.environ, reason="a wider sweep")
@pytest.mark.parametrize("name", sorted({*OPS, *FUNCTIONS}))
def test_every_op_and_its_gradient_with_any_inputs_split(name):
    from op_cases import CASES

    @settings(max_examples=25, phases=[Phase.generate])
    @given(st.data())
    def check_one(data):
        call = CASES[name](draw := Draw(data, "float64"))
        arrays = list(map(np.asarray, call.inputs))

        def function(*inputs):
            outputs = tree.leaves(call.ours(*inputs))
            floats = [x for x in inputs if x.dtype.kind == "f"]
            if not floats or any(y.dtype.kind != "f" for y in outputs):
                return outputs
            return [*outputs, *gb.grad(sum(gb.tanh(y).sum() for y in outputs), floats)]

        if lengths := [len(x) for x in arrays if x.ndim and len(x) > 1]:
            rows = draw.among(*lengths)
            batch = [at for at, x in enumerate(arrays) if x.shape[:1] == (rows,)]
            check(function, arrays, tuple(batch[draw.between(0, len(batch) - 1) :]), 2)

    check_one()
