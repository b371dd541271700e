"""Which of a model's variables a checkpoint holds, and under what names."""

from collections.abc import Callable
from typing import Any

from glovebox.errors import ShapeError
from glovebox.keras.saved_optimizers import build_as_saved, named_optimizers
from glovebox.keras.state import after_restore, as_variables
from glovebox.ops.encodings import warn
from glovebox.tensorflow import derived
from glovebox.training.checkpoint import Checkpoint
from glovebox.training.state import State
from glovebox.training.variables import Variable

_BOUNDARIES = "boundaries"


def named_variables(model: Any) -> dict[str, Variable]:
    """By position, as Keras numbers layers afresh in each process. Seeds count; metrics do not."""
    groups = {"model": _model_variables(model)}
    for name, optimizer in named_optimizers(model, groups["model"]).items():
        groups[name] = as_variables(optimizer.variables)
    named = {f"{name}/{i}": v for name, group in groups.items() for i, v in enumerate(group)}
    return named | _boundaries(model, lambda _, layer: derived.is_adapted(layer))


def restore(model: Any, state: State, saved: Checkpoint) -> None:
    """A model without an optimizer takes the weights alone."""
    build_as_saved(model, _model_variables(model), set(map(_group, saved.values)))
    own = {name: v for name, v in named_variables(model).items() if _group(name) != _BOUNDARIES}
    # A layer whose boundaries were not saved keeps those that it has.
    own |= _boundaries(model, lambda name, _: name in saved.values)
    groups, theirs = set(map(_group, own)), set(map(_group, saved.values))
    if groups - theirs:
        raise ShapeError(
            f"the checkpoint holds the state of {' and '.join(sorted(theirs))}, not of "
            f"{' and '.join(sorted(groups - theirs))}. Compile the model with the same optimizer; "
            "to change it, restore first and compile afterwards"
        )
    unused = [name for name in saved.values if _group(name) not in {"model", _BOUNDARIES, *groups}]
    saved.restore(state, own, unused)
    after_restore(model)
    for layer in derived.unfollowed(model):
        warn(
            f"What layer {layer.name!r} ({type(layer).__name__}) derives in finalize_state does "
            "not follow its restored weights. Compute it in the layer's call."
        )


def _model_variables(model: Any) -> list[Variable]:
    metrics = set(as_variables(model.metrics_variables))
    return [v for v in as_variables(model.variables) if v not in metrics]


def _boundaries(model: Any, wanted: Callable[[str, Any], bool]) -> dict[str, Variable]:
    """Those of Discretization layers, which Keras does not count among the variables."""
    found = enumerate(derived.boundaries(model).items())
    named = {f"{_BOUNDARIES}/{i}": pair for i, pair in found}
    return {n: as_variables([v])[0] for n, (layer, v) in named.items() if wanted(n, layer)}


def _group(name: str) -> str:
    return name.split("/")[0]
