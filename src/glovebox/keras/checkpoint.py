"""Which of a model's variables a checkpoint holds, and under what names."""

from typing import Any

from glovebox.errors import ShapeError
from glovebox.keras.state import as_variables
from glovebox.training.checkpoint import Checkpoint
from glovebox.training.state import State
from glovebox.training.variables import Variable


def named_variables(model: Any) -> dict[str, Variable]:
    """By position, as Keras numbers layers afresh in each process. Seeds count; metrics do not."""
    metrics = set(as_variables(model.metrics_variables))
    groups = {"model": [v for v in as_variables(model.variables) if v not in metrics]}
    if (optimizer := getattr(model, "optimizer", None)) is not None:
        if not optimizer.built:
            optimizer.build(model.trainable_variables)
        groups[f"optimizer {type(optimizer).__name__}"] = as_variables(optimizer.variables)
    return {f"{name}/{i}": v for name, group in groups.items() for i, v in enumerate(group)}


def restore(model: Any, state: State, saved: Checkpoint) -> None:
    """A model without an optimizer takes the weights alone."""
    own = named_variables(model)
    groups, theirs = set(map(_group, own)), set(map(_group, saved.values))
    if groups - theirs:
        raise ShapeError(
            f"the checkpoint holds the state of {' and '.join(sorted(theirs))}, not of "
            f"{' and '.join(sorted(groups - theirs))}. Compile the model with the same optimizer; "
            "to change it, restore first and compile afterwards"
        )
    unused = [name for name in saved.values if _group(name) not in {"model", *groups}]
    saved.restore(state, own, unused)


def _group(name: str) -> str:
    return name.split("/")[0]
