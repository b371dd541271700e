"""The names of a model's optimizers in a checkpoint.

A model's own train_step builds each optimizer for the weights that it is first given. The name
says which they are, by position, so that `restore` can build it before any step has run.
"""

import itertools
import re
from collections.abc import Iterable
from typing import Any

from glovebox.errors import UnsupportedError
from glovebox.keras import internals
from glovebox.keras.optimizers import optimizers_of
from glovebox.keras.requirements import overrides
from glovebox.tensorflow.variables import TensorFlowVariable
from glovebox.training.variables import Variable


def named_optimizers(model: Any, variables: list[Variable]) -> dict[str, Any]:
    """`variables` are the model's, in the checkpoint's order."""
    if not overrides(model, "train_step"):
        if (optimizer := getattr(model, "optimizer", None)) is None:
            return {}
        if not optimizer.built:
            optimizer.build(model.trainable_variables)
        return {_standard_name(optimizer): optimizer}
    found = {}
    for attribute, optimizer in optimizers_of(model).items():
        own = internals.optimized_variables(optimizer) if optimizer.built else []
        if attribute == "optimizer" and list(map(id, own)) == list(
            map(id, model.trainable_variables)
        ):
            found[_standard_name(optimizer)] = optimizer
        else:
            positions = [_position(variable, variables, attribute) for variable in own]
            found[_prefix(attribute, optimizer) + (_as_ranges(positions) or "nothing")] = optimizer
    return found


def build_as_saved(model: Any, variables: list[Variable], names: Iterable[str]) -> None:
    """Build the optimizers of a model's own train_step that these names say were built."""
    if not overrides(model, "train_step"):
        return
    originals = {TensorFlowVariable(variable): variable for variable in model.variables}
    by_position = [originals[variable] for variable in variables if variable in originals]
    for (attribute, optimizer), name in itertools.product(optimizers_of(model).items(), names):
        if optimizer.built:
            continue
        if attribute == "optimizer" and name == _standard_name(optimizer):
            optimizer.build(model.trainable_variables)
        elif name.startswith(prefix := _prefix(attribute, optimizer)):
            ranges = re.findall(r"([0-9]{1,9})-([0-9]{1,9})", name.removeprefix(prefix))
            if own := [
                v for first, last in ranges for v in by_position[int(first) : int(last) + 1]
            ]:
                optimizer.build(own)


def _standard_name(optimizer: Any) -> str:
    return f"optimizer {type(optimizer).__name__}"


def _prefix(attribute: str, optimizer: Any) -> str:
    return f"{_standard_name(optimizer)} ({attribute.replace('/', '.')}) for "


def _position(variable: Any, variables: list[Variable], attribute: str) -> int:
    if (own := TensorFlowVariable(variable)) not in variables:
        raise UnsupportedError(
            f"the model's {attribute} trains the variable {own.name!r}, which is not among "
            "model.variables, so a checkpoint would lose it. Make it with self.add_weight, or keep "
            "its layer in an attribute of the model"
        )
    return variables.index(own)


def _as_ranges(positions: list[int]) -> str:
    """[0, 1, 2, 5] as "0-2,5-5"."""
    runs = itertools.groupby(enumerate(positions), lambda pair: pair[1] - pair[0])
    return ",".join(f"{run[0][1]}-{run[-1][1]}" for run in (list(run) for _, run in runs))
