"""Finds a model, loss or metric that mixes the rows of a batch.

Given one row at a time, such a model would quietly compute something else. No privacy rests
on this check.
"""

import math

import numpy as np

from glovebox.core.lower import interpret, lower
from glovebox.core.types import INT64, Array, TensorType
from glovebox.errors import PolicyError, UnsupportedError
from glovebox.training.batches import Dataset
from glovebox.training.steps import Trainable
from glovebox.training.variables import Variable

# Random partners, as MixUp picks them, may leave each row of a batch of two to itself.
_TRIES, _TRIES_WITH_PARTNERS = 4, 24
_SEED = TensorType((2,), INT64)
KERAS_REMEDY = (
    "For BatchNormalization, use LayerNormalization or freeze it. Leave out MixUp and CutMix, "
    "x - mean(x) and other reductions over the first axis, losses of a whole batch such as "
    "Dice's, and the reduction mean_with_sample_weight"
)


def require_independent_rows(model: Trainable, data: Dataset, remedy: str = KERAS_REMEDY) -> None:
    """A sum over rows has f(a, b) + f(c, d) = f(a, d) + f(c, b). This tries random rows."""
    random, types = np.random.default_rng(0), data.batch_types(2)
    batch = data.placeholders(2)
    loss, tape = model.loss(data, batch)
    metrics = [variable for variable in model.metrics if variable in tape.written]
    inputs = [*map(tape.first, tape.versions), *batch]
    program, sources = lower([loss, *(tape.written[metric] for metric in metrics)], inputs)
    rest = sources[len(inputs) :]

    weights, state = set(model.weights), []
    for variable in tape.versions:
        value = np.array(variable.read())
        if variable in weights:  # Weights that start at zero would hide all that comes before them.
            fan_in = max(1, math.prod(value.shape[:-1] or (16,)))
            value += random.standard_normal(value.shape, np.float32) / math.sqrt(fan_in)
        state.append(value * 0 if variable in metrics else value)

    def run(first: tuple[Array, ...], second: tuple[Array, ...]) -> list[Array]:
        rows = [np.stack([a[0], b[1]]) for a, b in zip(first, second, strict=True)]
        return interpret(program, [*state, *rows, *rest])

    mixed = np.zeros(1 + len(metrics), bool)
    ops = {op.name for op, _ in program.instructions}
    for _ in range(_TRIES_WITH_PARTNERS if {"uniform", "argsort"} <= ops else _TRIES):
        for variable, value in zip(tape.versions, state, strict=True):
            if variable.type == _SEED and variable not in metrics:
                value[:] = random.integers(2**30, size=2)
        one, other = zip(*[_random_batches(type, random) for type in types], strict=True)
        results = [run(one, one), run(other, other), run(one, other), run(other, one)]
        mixed |= [_interact(np.array(four, float)) for four in zip(*results, strict=True)]
        if mixed[0]:
            break
    if mixed[0]:
        raise PolicyError(
            "a private run takes one row at a time, but this model's loss for a row depends on the "
            f"other rows of its batch. {remedy}"
        )
    if mixed.any():
        raise not_a_sum(metrics[mixed.argmax() - 1])


def not_a_sum(metric: Variable) -> UnsupportedError:
    return UnsupportedError(
        f"the metric with the variable {metric.name} is not a sum over "
        "rows, so a private run cannot keep it. Compile the model without it"
    )


def _random_batches(type: TensorType, random: np.random.Generator) -> tuple[Array, Array]:
    """Two batches that differ in every row."""
    if type.dtype.kind == "f":
        one, other = random.uniform(0.05, 0.95, (2, *type.shape))
    else:
        # A sequence gets no zeros, which may mean padding: a masked mean is fine row by row.
        bits, least = random.integers(2, size=type.shape), int(type.size > 2 and type.dtype != bool)
        one, other = least + bits, least + 1 - bits
    return one.astype(type.dtype), other.astype(type.dtype)


def _interact(four: Array) -> bool:
    """Whether they differ from a sum over rows by more than rounding. NaN proves nothing."""
    with np.errstate(all="ignore"):
        gap = np.abs(four[0] + four[1] - four[2] - four[3])
        return bool((gap > 1e-3 * np.ptp(four, 0) + 1e-5 * np.abs(four).max(0)).any())
