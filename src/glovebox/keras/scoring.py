"""A Keras model's forward pass, as a scorer for the owner."""

from collections.abc import Sequence
from typing import Any

from glovebox.core.secret import Secret
from glovebox.errors import UnsupportedError
from glovebox.keras.steps import Steps
from glovebox.sealed.files import StrPath
from glovebox.tensorflow.internals import all_layers
from glovebox.training import scorer
from glovebox.training.batches import Dataset
from glovebox.training.scorer_features import ONE_ROW
from glovebox.training.state import State
from glovebox.training.variables import VariableTape


def require_stateless(model: Any) -> None:
    """Before any trace, since such a layer takes only the batch size that it was built for."""
    for layer in all_layers(model):
        if getattr(layer, "stateful", False) is True:
            raise UnsupportedError(
                f"{ONE_ROW}, but the layer {layer.name!r} is stateful, so it remembers earlier "
                "batches. Export a model with the same weights and stateful=False"
            )


def export_scorer(model: Any, state: State, steps: Steps, data: Dataset, path: StrPath) -> None:
    def forward(batch: Sequence[Secret]) -> tuple[dict[str, Secret], VariableTape]:
        outputs, tape = steps.forward(data, batch)
        return _by_name(model, outputs), tape

    scorer.export_scorer(state, data, forward, path)


def _by_name(model: Any, outputs: Any) -> dict[str, Secret]:
    """One output is "score". Several take their keys, their layers' names or their positions."""
    layers = getattr(model, "output_names", None) or ()
    is_flat = isinstance(outputs, list | tuple) and all(isinstance(y, Secret) for y in outputs)
    if is_flat and not hasattr(outputs, "_fields"):
        if len(outputs) == 1:
            (outputs,) = outputs
        elif len(set(layers)) == len(outputs):
            outputs = dict(zip(layers, outputs, strict=True))
    return scorer.named_outputs(outputs)
