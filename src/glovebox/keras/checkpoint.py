"""Which of a model's variables a checkpoint holds, and under what names."""

from collections.abc import Mapping
from typing import Any

from glovebox.client.session import Handle
from glovebox.errors import ShapeError
from glovebox.keras.state import refs
from glovebox.tensorflow.variables import tensor_type

# A zero that has the label of the table which a model was privately trained on.
LABEL = "label"


def variables(model: Any) -> dict[str, Any]:
    """By position, as Keras numbers layers afresh in each process. Seeds count; metrics do not."""
    metrics = set(refs(model.metrics_variables))
    groups = {"model": [ref for ref in refs(model.variables) if ref not in metrics]}
    if (optimizer := getattr(model, "optimizer", None)) is not None:
        if not optimizer.built:
            optimizer.build(model.trainable_variables)
        groups[f"optimizer {type(optimizer).__name__}"] = refs(optimizer.variables)
    return {f"{name}/{i}": ref for name, group in groups.items() for i, ref in enumerate(group)}


def match(model: Any, saved: Mapping[str, Handle]) -> dict[Any, Handle]:
    """The saved value for each variable. A model without an optimizer takes the weights alone."""
    own = variables(model)
    groups = {name.split("/")[0] for name in own}
    theirs = {name.split("/")[0] for name in saved if name != LABEL}
    if groups - theirs:
        raise ShapeError(
            f"the checkpoint holds the state of {' and '.join(sorted(theirs))}, not of "
            f"{' and '.join(sorted(groups - theirs))}. Compile the model with the same optimizer; "
            "to change it, restore first and compile afterwards"
        )
    names = [*own, *(name for name in saved if name.split("/")[0] in {"model", *groups})]
    for name in names:
        wanted = tensor_type(own[name].deref()) if name in own else "nothing"
        found = saved[name].type if name in saved else "nothing"
        if wanted != found:
            raise ShapeError(
                f"the checkpoint does not fit: for variable {name} it has {found}, and the model "
                f"{wanted}. Build and compile the model as it was when it was saved"
            )
    return {ref: saved[name] for name, ref in own.items()}
