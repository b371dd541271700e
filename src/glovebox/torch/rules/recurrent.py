"""LSTM, GRU and plain RNN layers, their cells, and packed sequences."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from glovebox.errors import UnsupportedError
from glovebox.torch.recurrence import Recurrence, RecurrenceOptions
from glovebox.torch.rules.registry import aten, composite, overload


def _layers(
    cell: str,
    x: Tensor,
    batch_sizes: Sequence[int],
    state: Tensor | Sequence[Tensor],
    weights: Sequence[Tensor],
    has_biases: bool,
    layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
) -> tuple[Tensor, ...]:
    parts = [state] if isinstance(state, Tensor) else state
    directions = 1 + bidirectional
    count = len(weights) // (layers * directions)
    finals = []
    for layer in range(layers):
        if layer and train and dropout:
            x = torch.dropout(x, dropout, True)
        outputs = []
        for reverse in range(directions):
            place = layer * directions + reverse
            options = RecurrenceOptions(cell, has_biases, bool(reverse), batch_sizes)
            own = weights[place * count : (place + 1) * count]
            output, *final = Recurrence.apply(options, x, *[part[place] for part in parts], *own)
            outputs.append(output)
            finals.append(final)
        x = torch.cat(outputs, -1) if bidirectional else outputs[0]
    return x, *map(torch.stack, zip(*finals, strict=True))


def _padded(cell: str, x: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    *others, batch_first = arguments
    if batch_first:
        return _layers(cell, x, (), *others)
    output, *state = _layers(cell, x.transpose(0, 1), (), *others)
    return output.transpose(0, 1).contiguous(), *state


def _packed(cell: str, x: Tensor, batch_sizes: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    return _layers(cell, x, batch_sizes.tolist(), *arguments)


def _cell(
    cell: str, x: Tensor, state: Tensor | Sequence[Tensor], *weights: Tensor | None
) -> Tensor | tuple[Tensor, ...]:
    parts = [state] if isinstance(state, Tensor) else state
    given = [weight for weight in weights if weight is not None]
    if len(given) == 3:  # One bias of the two.
        given = [torch.zeros_like(given[2]) if w is None else w for w in (*weights, None)[:4]]
    _, *new = Recurrence.apply(RecurrenceOptions(cell, len(given) > 2), x[:, None], *parts, *given)
    return new[0] if isinstance(state, Tensor) else tuple(new)


for _name in ("lstm", "gru", "rnn_tanh", "rnn_relu"):
    composite(getattr(aten, _name).input)(functools.partial(_padded, _name))
    composite(getattr(aten, _name).data)(functools.partial(_packed, _name))
    composite(overload(f"{_name}_cell"))(functools.partial(_cell, _name))


@composite(overload("_pack_padded_sequence"))
def pack(x: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
    """PyTorch packs the rows' numbers, which then pick the rows."""
    if lengths.device.type != "cpu":
        raise UnsupportedError(
            "pack_padded_sequence needs public lengths, in a list or on the CPU, since they decide "
            "the size of its result. With secret lengths, run the layer on the padded batch and "
            "take each row's last step, as in output[torch.arange(len(output)), lengths - 1] with "
            "batch_first=True"
        )
    numbers = torch.arange(x.shape[:2].numel(), device="cpu").view(x.shape[:2])
    order, batch_sizes = overload("_pack_padded_sequence")(numbers, lengths, batch_first)
    return x.flatten(0, 1).index_select(0, order.to(x.device)), batch_sizes
