"""Elementwise ops between layers with channels last are transposed, and give the same values."""

import numpy as np

import glovebox as gb
from glovebox.client.channels_last import with_channels_last
from glovebox.core.lower import interpret, lower
from glovebox.core.program import check
from glovebox.core.secret import constant
from glovebox.enclave.planner import plan

LAST, FIRST = (0, 2, 3, 1), (0, 3, 1, 2)


def random(*shape):
    return constant(np.random.default_rng(len(shape)).normal(size=shape))


def test_the_values_stay_the_same():
    x, y = random(2, 4, 5, 3).transpose(FIRST), (random(2, 4, 5, 3) + 1).transpose(FIRST)
    scale = gb.exp(random(3, 1, 1))
    mixed = gb.where(x > random(5), x * scale, y) + gb.broadcast_to(random(2, 1, 4, 1), x.shape)
    program, sources = lower([mixed.transpose(LAST).sum(1), mixed * 2, scale])
    changed = with_channels_last(program)
    assert changed != program
    for found, wanted in zip(interpret(changed, sources), interpret(program, sources), strict=True):
        np.testing.assert_array_equal(found, wanted)


def test_an_activation_between_two_layers_copies_no_image():
    def buffers(program):
        return len([size for size in plan(program, check(program), 0).sizes if size])

    x = gb.exp(random(2, 4, 5, 3)).transpose(FIRST)
    program, _ = lower([gb.tanh(gb.maximum(x, 1).transpose(LAST) + 1)])
    changed = with_channels_last(program)
    types = check(changed)[len(changed.inputs) :]
    steps = zip(changed.instructions, types, strict=True)
    assert [type.shape for (op, _), type in steps if op.name == "maximum"] == [(2, 4, 5, 3)]
    assert buffers(changed) < buffers(program)


def test_ops_among_channels_first_values_are_left_alone():
    weights, gradient = random(2, 3, 4, 5), random(2, 4, 5, 3).transpose(FIRST)
    program, _ = lower([weights - 0.1 * gradient, weights.transpose(LAST)])
    assert with_channels_last(program) is program
