"""Slips that Keras lets pass, and that a user who sees no loss would never notice."""

from typing import Any, NoReturn

import keras

from glovebox.core import tree
from glovebox.core.secret import Secret
from glovebox.keras.state import as_variables
from glovebox.ops.codes import categories
from glovebox.ops.encodings import warn
from glovebox.tensorflow.internals import all_layers
from glovebox.training.alignment import check_alignment
from glovebox.training.batches import Dataset
from glovebox.training.host_values import host_value


def check_targets(model: Any, data: Dataset) -> None:
    x, y = [*data.pack(data.secrets), None][:2]
    check_alignment(data, _secrets(x), _secrets(y))
    losses = tree.leaves(model.loss)
    if isinstance(y, Secret) and len(losses) == 1 and _is_binary(losses[0]):
        fewest, _ = categories(y)
        if fewest > 2:
            warn(
                f"The loss needs labels of 0 and 1, but y holds the codes of {fewest} categories, "
                "of which one may stand for gaps. Compare the column with one name or code, as in "
                'table["label"] == "yes", or use sparse_categorical_crossentropy.'
            )


def check_adapted(model: Any) -> None:
    for layer in all_layers(model):
        if isinstance(layer, keras.layers.Normalization) and _is_unadapted(layer):
            warn(
                f"Layer {layer.name!r} (Normalization) has not been adapted, so it scales nothing. "
                "Call net.adapt(layer, x) before fit, or give the layer a mean and a variance."
            )


class HiddenHistory(dict[str, Any]):
    """The `history` of a fit whose logs are hidden."""

    def __missing__(self, name: str) -> NoReturn:
        raise KeyError(
            f"{name}: this fit did not show its logs. Pass net.sealed_history to box.export for "
            "the owner, or fit with reveal_logs=True under a byte budget"
        )


def _secrets(value: Any) -> list[Secret]:
    return [leaf for leaf in tree.leaves(value) if leaf is not None]


def _is_binary(loss: Any) -> bool:
    classes = keras.losses.BinaryCrossentropy, keras.losses.BinaryFocalCrossentropy
    names = "bce", "binary_crossentropy", "binary_focal_crossentropy"
    return isinstance(loss, classes) or getattr(loss, "__name__", loss) in names


def _is_unadapted(layer: Any) -> bool:
    if not layer.built or layer.input_mean is not None:
        return False
    mean, variance = as_variables([layer.adapt_mean, layer.adapt_variance])
    return not (host_value(mean).outdated or mean.read().any() or (variance.read() != 1).any())
