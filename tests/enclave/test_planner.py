"""Planning never changes a result, and a reused buffer never shows through in one."""

import numpy as np
import planning
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import glovebox as gb
from glovebox.core.lower import interpret
from glovebox.core.op import OPS, Op, View
from glovebox.core.program import Instruction, Program
from glovebox.core.secret import as_secret
from glovebox.core.types import FLOAT32, TensorType
from glovebox.enclave import executor
from glovebox.enclave.planner import Call
from glovebox.errors import UnsupportedError
from glovebox.primitives.families import Elementwise
from glovebox.primitives.index import SliceAdd, gather, scatter_add
from glovebox.primitives.patches import Patches, PatchesAdd
from glovebox.primitives.random import Uniform
from glovebox.primitives.select import mask


def ids(a):
    """Repeats, and both ends just out of range."""
    return as_secret(np.arange(len(a)) * 5 % (len(a) + 2) - 1)


def convolved(a, b):
    x, filters = a.reshape(2, -1, 1), b[:3, :1, None]
    return gb.nn.conv1d(x, filters, 1, "SAME").reshape(a.shape)


def patches_added(a, b):
    """As a convolution's gradient does, with the patches straight from a product."""
    n = len(a)
    product = (a[: n - 1] / n) @ gb.concatenate([b, a], 1)
    return PatchesAdd((1,), (1,))(b[None], product.reshape(1, n - 1, 2, n))[0]


def long_chain(a, b):
    for place in range(30):
        a = a * 0.5 + b[place % len(b)]
    return a


# Each maps two square values to a third. They cover views, copies, chains and every kernel.
MOVES = [
    lambda a, b: a + b,
    lambda a, b: a * gb.nn.sigmoid(a),
    lambda a, b: a - b.T,
    lambda a, b: a.T,
    lambda a, b: a[::-1],
    lambda a, b: a.T.reshape(-1).reshape(a.shape),
    lambda a, b: a.T.reshape(-1)[::-1].reshape(a.shape),
    lambda a, b: a.reshape(2, 3, -1).transpose(1, 0, 2).reshape(a.shape),
    lambda a, b: a.reshape(2, -1).T.reshape(3, -1).T.reshape(a.shape),
    lambda a, b: (a.reshape(-1) + 1).reshape(a.shape),
    lambda a, b: a + a[0],
    lambda a, b: a * b[:, :1],
    lambda a, b: gb.broadcast_to(a[1], a.shape),
    lambda a, b: gb.broadcast_to(a[1, 2], a.shape),
    lambda a, b: gb.tanh(a @ b / len(a)),
    lambda a, b: a + (a / len(a)) @ b,
    lambda a, b: ((b / len(a)) @ a) + ((a.T / len(a)) @ b),
    lambda a, b: (a[:1] / len(a)) @ b + (a / len(a)) @ b[:, :1],
    lambda a, b: np.sin(a) + np.cos(b),
    lambda a, b: gb.where(a > b, a, b),
    lambda a, b: mask(a, (b > 0.123) & ~(b.T > 0.456)),
    lambda a, b: (a > 0.123).astype(a.dtype) + gb.where(b > 0.123, 1, 2).astype(a.dtype),
    lambda a, b: (gb.where(a > 0.123, a.astype("float64"), 2) * 0.5).astype(a.dtype),
    lambda a, b: gb.sqrt(gb.abs(a) + 1) / (1 + gb.square(b)),
    lambda a, b: gb.maximum(-a, gb.minimum(b, gb.nn.relu(a))),
    lambda a, b: a - gb.mean(b, 0),
    lambda a, b: a - gb.mean(b, 1, keepdims=True) - gb.mean(a.T),
    lambda a, b: gb.concatenate([a, b])[2 : len(a) + 2],
    lambda a, b: gb.concatenate([a[:, :0] * b[0, 0], a[:, 1:] + 1, b[:, :1]], 1),
    lambda a, b: b + gb.sum((a + 1)[:0], 0),
    lambda a, b: gather(a, ids(a)),
    lambda a, b: scatter_add(a, ids(a), b),
    lambda a, b: SliceAdd((1, 0), (1, 1))(a, b[:-1]),
    lambda a, b: SliceAdd((len(a) - 1, 0), (-1, 1))(a, b),
    lambda a, b: Patches((2,), (1,), (1,))(gb.concatenate([a, b[:1]])[None])[0, :, 1],
    lambda a, b: a * Uniform(a.shape, a.dtype.name)(as_secret([3, 4])),
    convolved,
    patches_added,
    long_chain,
]
numbers = st.integers(0, 1000)
recipes = st.lists(st.tuples(st.sampled_from(MOVES), numbers, numbers), min_size=1, max_size=12)
# Less than a vector; whole vectors; and enough for several tiles and threads, with a remainder.
types = st.tuples(st.sampled_from([6, 24, 150]), st.sampled_from(["float32", "float64"]))
targets = st.sampled_from([*planning.TARGETS.values(), None])


def build(recipe, picks, type):
    def function(*inputs):
        values = list(inputs)
        for move, first, second in recipe:
            values.append(move(values[-1 - first % len(values)], values[-1 - second % len(values)]))
        return [values[-1 - pick % len(values)] for pick in picks]

    side, dtype = type
    return planning.record(
        function, np.random.default_rng(0).normal(size=(4, side, side)).astype(dtype)
    )


def assert_agree(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours.shape, ours.dtype, ours.flags.c_contiguous) == (
            theirs.shape,
            theirs.dtype,
            True,
        )
        tolerance = 1e-4 if ours.dtype == np.float32 else 1e-11
        np.testing.assert_allclose(ours, theirs, rtol=tolerance, atol=tolerance)


def assert_no_trace(found, program, inputs, loop, target):
    """Other bytes in every buffer, and another number of threads, must give the same bits."""
    again = planning.run(program, inputs, loop, target=target, threads=3, poison=0x3F)
    assert [x.tobytes() for x in again] == [x.tobytes() for x in found]


@settings(max_examples=500)
@given(recipes, st.lists(numbers, max_size=2), types, targets)
def test_a_planned_run_equals_an_unplanned_one(recipe, picks, type, target):
    program, inputs = build(recipe, [0, *picks], type)
    found = planning.run(program, inputs, target=target, threads=1)
    assert_agree(found, interpret(program, inputs))
    assert_no_trace(found, program, inputs, None, target)


@settings(max_examples=600)
@given(recipes, st.lists(numbers, min_size=3, max_size=3), types, targets)
def test_a_loop_equals_its_steps_one_by_one(recipe, picks, type, target):
    program, inputs = build(recipe, picks, type)
    first, second, _, *fixed = inputs
    inputs[2] = np.random.default_rng(1).normal(size=(3, *first.shape)).astype(first.dtype)
    loop = executor.LoopSpec(steps=3, carried=2, scanned=1)
    found, collected = planning.run(program, inputs, loop, target=target), []
    for scanned in inputs[2]:
        first, second, last = interpret(program, [first, second, scanned, *fixed])
        collected.append(last)
    assert_agree(found, [first, second, np.stack(collected)])
    assert_no_trace(found, program, inputs, loop, target)


def test_a_byte_that_shows_through_would_be_caught(monkeypatch):
    program, inputs = planning.record(lambda x: np.sin(x) + 1, [np.ones(9)])
    monkeypatch.setattr(OPS["sin"], "kernel", staticmethod(lambda x, out: np.sin(x[1:], out[1:])))
    with pytest.raises(AssertionError):
        assert_no_trace(planning.run(program, inputs, target=None), program, inputs, None, None)


def planned(function, *shapes, owned=0):
    program, _ = planning.record(function, [np.zeros(shape, "float32") for shape in shapes])
    return planning.plan(program, owned)


def calls(work):
    return [item.op.name for item in work if isinstance(item, Call)]


def test_dead_and_repeated_instructions_are_not_run():
    sin, cos, add = (OPS[name]() for name in ("sin", "cos", "add"))
    instructions = [(sin, (0,)), (cos, (0,)), (sin, (0,)), (sin, (1,)), (sin, (3,)), (add, (4, 5))]
    program = Program(
        (TensorType((5,), FLOAT32),), tuple(Instruction(*i) for i in instructions), (6,)
    )
    plan = planning.plan(program)
    assert calls(plan.setup + plan.body) == ["sin", "sin"]
    assert plan.program is program, "labels must come from the program as it was sent"


def test_what_is_constant_is_computed_once_for_a_loop():
    plan = planned(lambda state, fixed: np.cos(state * np.sin(fixed)), 5, 5, owned=1)
    assert (calls(plan.setup), calls(plan.body)) == (["sin"], ["cos"])


def test_a_long_chain_needs_few_buffers():
    def chain(start):
        x = start
        for _ in range(100):
            x = gb.tanh(x @ start) + 1
        return x

    assert sum(planned(chain, (3, 3)).sizes) == 2 * 36


def test_many_adam_updates_are_one_stage_and_take_no_memory():
    def update(*tensors):
        new = []
        for w, m, v, g in zip(
            *(tensors[place:30:3] for place in range(3)), tensors[30:], strict=True
        ):
            m, v = m + (g - m) * 0.1, v + (g * g - v) * 0.001
            new += [w - m * 0.01 / (gb.sqrt(v) + 1e-7), m, v]
        return new

    plan = planned(update, *[(20, 5)] * 40, owned=40)
    assert list(map(len, plan.body)) == [1]
    assert (plan.outputs, sum(plan.sizes)) == (list(range(30)), 40 * 400)


def test_transposes_and_heads_are_multiplied_where_they_lie():
    plan = planned(lambda a, b: a.transpose(1, 0, 2).reshape(6, 20) @ b.T, (4, 6, 5), (7, 20))
    assert (plan.setup, sum(plan.sizes)) == ([range(1)], 6 * 7 * 4)


def test_a_convolution_and_its_gradients_never_hold_the_patches():
    def gradients(x, filters):
        return gb.grad(gb.sum(gb.tanh(gb.nn.conv2d(x, filters, 1, "VALID"))), [x, filters])

    image = 4 * 20 * 20 * 16 * 4
    assert sum(planned(gradients, (4, 20, 20, 16), (5, 5, 16, 16)).sizes) < 3 * image


def test_rows_of_an_embedding_are_updated_in_place():
    plan = planned(lambda w, g: scatter_add(w, as_secret([1, 2]), g), (1000, 8), (2, 8), owned=1)
    assert (plan.body, plan.outputs, sum(plan.sizes)) == ([range(1)], [0], 1000 * 8 * 4)


class Reversed(View):
    name = "reversed"

    def infer(self, x):
        return x

    def view(self, x):
        return x[::-1]


class NamedAsAnOpcode(Op):
    name = "copy"

    def infer(self, x):
        return x

    def kernel(self, x, out):
        out[...] = x[::-1]


@pytest.mark.parametrize("op", [Reversed(), NamedAsAnOpcode()], ids=lambda op: op.name)
def test_an_op_that_the_planner_does_not_know_runs_its_own_kernel(op):
    x = np.arange(6.0).reshape(2, 3)
    (found,) = planning.compute(lambda x: op((x + 1).T) * 2, x)
    np.testing.assert_array_equal(found, (x + 1).T[::-1] * 2)


def test_an_op_that_declares_no_constant_time_kernel_is_refused_on_guarded_values():
    class Halve(Elementwise):
        name = "halve"

        def kernel(self, x, out):
            np.multiply(x, 0.5, out=out)

    types = (TensorType((3,), FLOAT32),) * 2
    program = Program(types, (Instruction(Halve(), (0,)),), (2,))
    inputs = [np.ones(3, np.float32)] * 2
    with pytest.raises(UnsupportedError, match=r"halve has no constant-time kernel.*allow-timing"):
        planning.run(program, inputs, guarded=[0])
    assert planning.run(program, inputs, guarded=[1])[0].tolist() == [0.5] * 3
