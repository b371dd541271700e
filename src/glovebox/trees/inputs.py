"""From a Table or a matrix, labels and weights to what a fit reads."""

from dataclasses import dataclass
from typing import Any

from glovebox.client.runtime import Runtime
from glovebox.core.secret import Secret
from glovebox.core.types import Array
from glovebox.ops.names import CategorySet


@dataclass(frozen=True, eq=False)
class Features:
    """A model's input. The `parts` carry no mask, and a dropped row may hold anything."""

    runtime: Runtime
    # Each is [rows] or [rows, several], and keeps its meaning.
    parts: tuple[Secret, ...]
    # One for each of the model's columns, or None for a matrix.
    names: tuple[str, ...] | None
    mask: Secret | None


@dataclass(frozen=True, eq=False)
class Classes:
    """A category column's `names`, where class i is code i, or else public `values` in order."""

    count: int
    names: CategorySet | None = None
    values: Array | None = None


@dataclass(frozen=True, eq=False)
class Examples:
    features: Features
    # [rows]: int32 class numbers, or float32 for a regressor. 0 where the weight is 0.
    targets: Secret
    # float32 [rows]: 0 for a dropped row, and for one with no label.
    weights: Secret
    # None for a regressor.
    classes: Classes | None


def read_features(x: Any, names: tuple[str, ...] | None = None) -> Features:
    """With the `names` that a model was fitted on, a Table gives those columns, in that order."""
    raise NotImplementedError


def read_classes(y: Any, n_classes: int | None) -> Classes:
    """From public facts alone."""
    raise NotImplementedError


def read_examples(
    features: Features, y: Any, sample_weight: Any, classes: Classes | None
) -> Examples:
    """Labels are matched to `classes` by name or value. A regressor has no classes."""
    raise NotImplementedError
