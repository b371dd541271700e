"""One direction of one recurrent layer, as one op with its own gradient.

So it is translated once for each length, the inputs' projection is one product for all time
steps, and so is the gradient of each weight.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from glovebox.core.autodiff import full, vjp
from glovebox.core.secret import Secret, type_of, with_gradient
from glovebox.core.types import require
from glovebox.nn.activations import relu, sigmoid
from glovebox.ops.elementwise import tanh
from glovebox.ops.shape import concatenate, split, stack
from glovebox.torch.rules.registry import rule

_GATES = {"lstm": 4, "gru": 3, "rnn_tanh": 1, "rnn_relu": 1}

_library = torch.library.Library("glovebox", "FRAGMENT")
_OPTIONS = "str cell, bool has_biases, bool reverse, int[] batch_sizes"
_library.define(f"recurrence(Tensor[] inputs, {_OPTIONS}) -> Tensor[]")
_library.define(f"recurrence_backward(Tensor[] gradients, Tensor[] inputs, {_OPTIONS}) -> Tensor[]")
_FORWARD: Any = torch.ops.glovebox.recurrence.default
_BACKWARD: Any = torch.ops.glovebox.recurrence_backward.default


class RecurrenceOptions(NamedTuple):
    cell: str
    has_biases: bool
    reverse: bool = False
    # For a packed sequence, the rows of each time step. Else the input is [batch, time, features].
    batch_sizes: Sequence[int] = ()


class Recurrence(torch.autograd.Function):  # type: ignore[misc]
    """Takes the options, the sequence, the state and the weights. Gives outputs, then the state."""

    @staticmethod
    def forward(ctx: Any, options: RecurrenceOptions, *inputs: torch.Tensor) -> Any:
        ctx.options = options
        ctx.save_for_backward(*inputs)
        return tuple(_FORWARD(inputs, *options))

    @staticmethod
    @torch.autograd.function.once_differentiable  # type: ignore[untyped-decorator]
    def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
        return None, *_BACKWARD(gradients, ctx.saved_tensors, *ctx.options)


class _CellWeights(NamedTuple):
    """What each time step uses. The matrices are [inputs, outputs]."""

    cell: str
    recurrent: Secret
    # A GRU's reset gate applies to this bias. Other cells add theirs to the inputs' projection.
    bias: Secret | None
    projection: Secret | None

    def step(self, inputs: Secret, state: list[Secret]) -> list[Secret]:
        hidden = state[0] @ self.recurrent
        if self.cell == "lstm":
            enter, forget, candidate, leave = split(inputs + hidden, 4, 1)
            memory = sigmoid(forget) * state[1] + sigmoid(enter) * tanh(candidate)
            output = sigmoid(leave) * tanh(memory)
            return [output if self.projection is None else output @ self.projection, memory]
        if self.cell == "gru":
            new = split(inputs, 3, 1)
            old = split(hidden if self.bias is None else hidden + self.bias, 3, 1)
            reset, update = sigmoid(new[0] + old[0]), sigmoid(new[1] + old[1])
            candidate = tanh(new[2] + reset * old[2])
            return [(state[0] - candidate) * update + candidate]
        return [(tanh if self.cell == "rnn_tanh" else relu)(inputs + hidden)]


def _check(
    cell: str, x: Secret, rows: int, state: Sequence[Secret], weights: Sequence[Secret]
) -> None:
    entering, recurrent = weights[:2]
    require(
        x.shape[-1] == entering.shape[1],
        f"the input needs {entering.shape[1]} features, not {x.shape[-1]}",
    )
    widths = recurrent.shape[1], len(recurrent) // _GATES[cell]
    for part, width in zip(state, widths, strict=False):
        require(part.shape == (rows, width), f"the state must be {rows, width}, not {part.shape}")
    dtypes = {value.dtype for value in (x, *state, *weights)}
    require(len(dtypes) == 1, "the input, the state and the weights must have one dtype")


@rule(_FORWARD)
def recurrence(
    inputs: Sequence[Secret], cell: str, has_biases: bool, reverse: bool, sizes: Sequence[int]
) -> list[Secret]:
    parts = 2 if cell == "lstm" else 1
    x, state, weights = inputs[0], list(inputs[1 : 1 + parts]), inputs[1 + parts :]
    _check(cell, x, sizes[0] if sizes else len(x), state, weights)
    projected, bias = x @ weights[0].T, None
    if has_biases and cell == "gru":
        projected, bias = projected + weights[2], weights[3]
    elif has_biases:
        projected = projected + (weights[2] + weights[3])
    layer = _CellWeights(cell, weights[1].T, bias, weights[-1].T if len(weights) % 2 else None)
    if sizes:
        steps = split(projected, list(itertools.accumulate(sizes))[:-1])
    else:
        steps = [projected[:, time] for time in range(x.shape[1])]
    require(steps, "the sequence is empty")

    outputs, order = [], -1 if reverse else 1
    for step in steps[::order]:
        rows = len(step)  # The sequences after these are shorter, and keep their state.
        new = layer.step(step, [part[:rows] for part in state])
        outputs.append(new[0])
        if rows < len(state[0]):
            new = [concatenate([part, old[rows:]]) for part, old in zip(new, state, strict=True)]
        state = new
    return [concatenate(outputs[::order]) if sizes else stack(outputs[::order], 1), *state]


@rule(_BACKWARD)
def recurrence_backward(
    gradients: Sequence[Secret], inputs: Sequence[Secret], *options: Any
) -> list[Secret]:
    """The forward pass is recorded again. In one program with the first, the two are merged."""
    # A tensor may be given twice, as one `zeros` for both parts of a state. Each use has its share.
    sources = [with_gradient(x, None) for x in inputs]
    found = vjp(recurrence(sources, *options), sources, gradients)
    return [full(type_of(x), 0) if g is None else g for x, g in zip(inputs, found, strict=True)]
