"""A model's optimizers, of which its own train_step may use several."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import keras
import tensorflow as tf

from glovebox.keras import internals
from glovebox.keras.sparse import rows_for, updating_rows
from glovebox.tensorflow.naming import Names
from glovebox.tensorflow.patching import patched, unconverted
from glovebox.tensorflow.precision import is_mixed


def optimizers_of(model: Any) -> dict[str, Any]:
    """Those that the model and its layers hold, by attribute. That of compile is "optimizer"."""
    found: dict[int, tuple[str, Any]] = {}

    def visit(name: str, value: Any) -> None:
        if isinstance(value, keras.optimizers.Optimizer):
            found.setdefault(id(value), (name, value))
        elif isinstance(value, Mapping | list | tuple):
            for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
                visit(f"{name}.{key}", item)

    visit("optimizer", getattr(model, "optimizer", None))
    for position, layer in enumerate(internals.all_layers(model)):
        for name, value in internals.own_attributes(layer).items():
            visit(f"{position}.{name}" if position else name, value)
    return dict(found.values())


def in_effect(model: Any, optimizer: Any) -> Any:
    """The optimizer that takes the steps. A mixed-precision model needs no scaling in float32."""
    is_scaling = isinstance(optimizer, keras.optimizers.LossScaleOptimizer)
    return optimizer.inner_optimizer if is_scaling and is_mixed(model) else optimizer


@contextlib.contextmanager
def marking_optimizers(model: Any, names: Names) -> Iterator[None]:
    """While tracing: name each optimizer's ops, skip needless scaling, and keep updates sparse."""
    with contextlib.ExitStack() as stack:
        for optimizer in optimizers_of(model).values():
            acting = in_effect(model, optimizer)
            stack.enter_context(patched(optimizer, "apply", _apply(optimizer, acting, names)))
            stack.enter_context(updating_rows(acting))
            if acting is not optimizer:
                stack.enter_context(patched(optimizer, "scale_loss", tf.identity))
        yield


def _apply(optimizer: Any, acting: Any, names: Names) -> Callable[..., Any]:
    original = acting.apply

    @unconverted
    def apply(grads: Any, trainable_variables: Any = None) -> Any:
        if acting is not optimizer and not optimizer.built:
            optimizer.build(list(trainable_variables))
        with names.scope(f"optimizer {type(acting).__name__}"):
            return original([rows_for(acting, g) for g in grads], trainable_variables)

    return apply
