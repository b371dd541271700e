"""Rules for TensorLists. In a replay, one is a tuple with None for each item not yet set."""

from typing import Any

import numpy as np

from glovebox.core.secret import Secret, as_secret
from glovebox.core.types import require
from glovebox.ops import shape as s
from glovebox.tensorflow.rules.registry import RuleContext, rule, simple_rules, static


class Unstacked(tuple[Secret, ...]):
    """A list of a tensor's slices along its first axis, which remembers the tensor."""

    whole: Secret


def _unstack(x: Any, shape: Any) -> Unstacked:
    items = Unstacked(whole := as_secret(x))
    items.whole = whole
    return items


def _set_item(items: tuple[Any, ...], position: Any, item: Any) -> tuple[Any, ...]:
    at = static(position)
    return (*items[:at], *[None] * (at - len(items)), item, *items[at + 1 :])


def _items(context: RuleContext, items: tuple[Any, ...], shape: Any) -> list[Any]:
    known = next((item.shape for item in items if item is not None), None)
    if known is None:
        known = tuple(np.ravel(static(shape)))
        require(min(known, default=0) >= 0, "an empty TensorArray needs an element_shape")
    return [np.zeros(known, context.dtype) if item is None else item for item in items]


@rule("TensorListGetItem")
def _get_item(context: RuleContext, items: tuple[Any, ...], position: Any, shape: Any) -> Any:
    item = items[static(position)]
    return _items(context, items, shape)[static(position)] if item is None else item


@rule("TensorListStack")
def _stack_list(context: RuleContext, items: tuple[Any, ...], shape: Any) -> Secret:
    return s.stack(_items(context, items, shape))


simple_rules(
    {
        "TensorListFromTensor": _unstack,
        "TensorListLength": lambda items: np.array(len(items)),
        "TensorListReserve": lambda shape, count: (None,) * static(count),
        "TensorListSetItem": _set_item,
    }
)
