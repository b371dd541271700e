"""Keras's data arguments, as Secrets and batches."""

import math
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np

from glovebox.client.runtime import Runtime
from glovebox.core import tree
from glovebox.core.secret import Secret, as_secret
from glovebox.core.types import require
from glovebox.errors import UnsupportedError
from glovebox.frame.table import Table
from glovebox.keras.inputs import match_inputs
from glovebox.ops.axes import as_int
from glovebox.ops.elementwise import rint
from glovebox.ops.masks import common_mask
from glovebox.ops.select import where
from glovebox.ops.shape import broadcast_to
from glovebox.training.batches import Batches, Dataset
from glovebox.training.filtered import split_kept


def as_secrets(
    model: Any, x: Any, y: Any, sample_weight: Any, class_weight: Any = None
) -> tuple[Any, ...]:
    """(x, y, sample_weight) as Keras's steps get them, with as many of the three as there are."""
    require(x is not None, "x is missing; pass the model's inputs")
    x, y, weights = map(_convert, (match_inputs(model, x), y, sample_weight))
    if class_weight is not None:
        require(weights is None, "pass sample_weight or class_weight, not both")
        require(isinstance(y, Secret), "class_weight needs a model with one output, and its y")
        weights = _class_weights(y, class_weight)
    if isinstance(weights, Secret) and y is not None:
        weights = tree.map_leaves(lambda _, shared=weights: shared, y)  # type: ignore[misc]
    data = (x,) if y is None else (x, y) if weights is None else (x, y, weights)
    shapes = [leaf.shape for leaf in tree.leaves(data) if leaf is not None]
    require(
        shapes and all(shape and shape[0] == shapes[0][0] for shape in shapes),
        f"x, y and the weights must have one number of rows, but their shapes are {shapes}",
    )
    require(shapes[0][0], "there are no rows")
    return data


def _convert(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _convert(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return tuple(map(_convert, value))
    if value is None:
        return None
    if isinstance(value, Table) or not hasattr(value, "shape"):
        raise UnsupportedError(
            f"found {type(value).__name__} in a model's data. Pass Secrets or arrays, such as "
            "table.features([...]) or np.array([...]), and let batch_size do the batching"
        )
    secret = as_secret(value)
    return secret.astype(keras.config.floatx()) if secret.dtype.kind == "f" else secret


def _class_weights(y: Secret, class_weight: Any) -> Secret:
    require(isinstance(class_weight, Mapping), "class_weight must be a dict of classes to weights")
    require(y.ndim in (1, 2), f"class_weight needs one label for each row, not shape {y.shape}")
    if y.ndim == 2:
        y = y[:, 0] if y.shape[1] == 1 else y.argmax(1)
    classes, weights = rint(y), broadcast_to(np.ones((), keras.config.floatx()), len(y))
    for label, weight in class_weight.items():
        number = int(label) if str(label).lstrip("-").isdigit() else label
        code = as_int(number, "a key of class_weight (a category's code)")
        weights = where(classes == code, float(weight), weights)
    return weights


def split_off(
    runtime: Runtime, data: tuple[Any, ...], fraction: float, private: bool
) -> tuple[Any, Any]:
    """The first rows, and the last `fraction` of them, as `validation_split` cuts.

    A private run counts dropped rows too, as a row's part must not depend on other rows.
    """
    secrets = [leaf for leaf in tree.leaves(data) if leaf is not None]
    rows = len(secrets[0])
    cut = math.floor(rows * (1.0 - fraction))
    require(0 < cut < rows, f"validation_split={fraction} of {rows} rows leaves one part empty")
    if not private and common_mask(secrets) is not None:
        return split_kept(runtime, data, fraction)

    def part(chosen: slice) -> Any:
        return tree.map_leaves(lambda leaf: None if leaf is None else leaf[chosen], data)

    return part(slice(cut)), part(slice(cut, None))


def as_batches(
    data: Dataset, size: int | None, steps: int | None, shuffle: Any = False, in_place: bool = False
) -> Batches:
    """With Keras's defaults. keras.utils.set_random_seed seeds the generator that shuffles."""
    for name, value in (("batch_size", size), ("the number of steps", steps)):
        require(value is None or as_int(value, name) > 0, f"{name} must be at least 1")
    size = size or (math.ceil(data.rows / steps) if steps else 32)
    return Batches(data, int(size), None if steps is None else int(steps), shuffle, in_place)


def require_all_steps(data: Dataset, steps: int | None, name: str) -> None:
    if steps is not None and data.mask is not None:
        raise UnsupportedError(
            f"{name} cannot be used on a filtered table, as it is secret how many batches its kept "
            "rows fill. Leave it out, and give batch_size"
        )
