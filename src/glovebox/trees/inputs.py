"""From a Table or a matrix, labels and weights to what a fit reads."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from glovebox.client.runtime import Runtime
from glovebox.core.graph import Alias, Node
from glovebox.core.secret import Secret, is_lazy, node_of
from glovebox.core.types import BOOL, FLOAT32, require
from glovebox.errors import ShapeError, TableError
from glovebox.frame.alignment import orders_of
from glovebox.frame.facts import derived_facts
from glovebox.frame.table import Table, relation_of
from glovebox.ops.categories import has_name, names_of
from glovebox.ops.elementwise import isinf, isnan
from glovebox.ops.encodings import warn
from glovebox.ops.gaps import isna, with_misses_as_gaps
from glovebox.ops.masks import common_mask, masked, unmasked
from glovebox.ops.meaning import has_kind
from glovebox.ops.select import where
from glovebox.ops.shape import stack
from glovebox.rows.records import plain
from glovebox.sealed.header import Column
from glovebox.training.alignment import check_alignment
from glovebox.training.batches import Dataset
from glovebox.trees.classes import Classes
from glovebox.trees.columns import read_column, read_vector

_NO_CLASS = (
    "y has a label that is none of the model's classes. Numbers with no declared range are taken "
    "to be 0 or 1. Give n_classes, as a count or a list, or drop those rows with a filter"
)
_INFINITE = "y has a label that is infinite in float32. Drop those rows with a filter, or scale y"
_BAD_WEIGHT = "sample_weight has a negative or infinite weight. Clip the weights, with gb.clip"


@dataclass(frozen=True, eq=False)
class Features:
    """A model's input. The `parts` carry no mask, and a dropped row may hold anything."""

    runtime: Runtime
    # Each is [rows] or [rows, several], and keeps its meaning.
    parts: tuple[Secret, ...]
    # One for each of the model's columns, or None for a matrix.
    names: tuple[str, ...] | None
    mask: Secret | None
    # One for each part.
    schema: tuple[Column, ...] = ()

    @property
    def rows(self) -> int:
        return len(self.parts[0])

    @property
    def places(self) -> list[range]:
        """For each part, which of the model's columns it holds."""
        found, start = [], 0
        for part in self.parts:
            found.append(range(start, start := start + math.prod(part.shape[1:])))
        return found

    @property
    def width(self) -> int:
        return self.places[-1].stop


@dataclass(frozen=True, eq=False)
class Examples:
    """All of it is computed row by row."""

    features: Features
    # float32 [rows]: class numbers, or a regressor's labels. NaN for a row that does not count.
    targets: Secret
    # float32 [rows], and 0 for a row that does not count. None if all weigh the same.
    weights: Secret | None
    # None for a regressor.
    classes: Classes | None
    # By its cause: which rows are left out for a label or a weight that cannot be right.
    faults: Mapping[str, Secret] = field(default_factory=dict)


def runtime_among(*values: Any) -> Runtime | None:
    """That of the first Table or Secret that has one."""
    for value in values:
        if isinstance(value, Table):
            return relation_of(value).runtime
        if isinstance(value, Secret) and (runtime := node_of(value).runtime) is not None:
            found: Runtime = runtime
            return found
    return None


def read_features(
    x: Any, names: tuple[str, ...] | None = None, runtime: Runtime | None = None
) -> Features:
    """With the `names` that a model was fitted on, a Table gives those columns, in that order.

    Plain rows need a `runtime`.
    """
    columns, schema = _columns_of(x)
    if columns is None:
        parts, own_names = {"X": _read_matrix(x, names)}, None
    else:
        wanted = list(columns) if names is None else _holding(columns, names)
        require(wanted, "X has no columns")
        parts = {name: read_column(name, columns[name]) for name in wanted}
        own_names = tuple(n for name, part in parts.items() for n in _column_names(name, part))
    _require_usable(parts)
    if names is not None and own_names not in (None, names):
        _refuse_other_shapes(names, own_names or ())
    if (runtime := runtime or runtime_among(x, *parts.values())) is None:
        raise ShapeError(
            "trees are fitted in an enclave, and these rows are plain. Give a table from box.load, "
            "or put a matrix in the enclave with box.encrypt"
        )
    runtime.require_own(list(parts.values()))
    bare = {name: _flattened(with_misses_as_gaps(unmasked(x))) for name, x in parts.items()}
    specs = [schema.get(name) or derived_facts(name, x, None).schema for name, x in bare.items()]
    mask = common_mask(list(parts.values()))
    return Features(runtime, tuple(bare.values()), own_names, mask, tuple(specs))


def _columns_of(x: Any) -> tuple[Mapping[str, Any] | None, Mapping[str, Column]]:
    """The columns and the schema of a Table, a DataFrame or a dict. A matrix has neither."""
    if isinstance(x, Table):
        return {name: x[name] for name in relation_of(x).values}, x.schema
    if isinstance(x, Mapping) or (hasattr(x, "columns") and hasattr(x, "items")):
        pairs = [(str(name), column) for name, column in x.items()]
        require(len(dict(pairs)) == len(pairs), "X has two columns of one name. Rename or drop one")
        return dict(pairs), {}
    return None, {}


def _read_matrix(x: Any, names: tuple[str, ...] | None) -> Secret:
    matrix = read_column("X", x)
    if names is not None and is_lazy(x):
        raise TableError(
            "the model was fitted on a table, and finds its columns by name. Give it a Table, and "
            "not a matrix"
        )
    require(
        is_lazy(x) or not has_kind(matrix, "category"),
        "a plain matrix must hold numbers. For categories, give a DataFrame",
    )
    return matrix


def _column_names(name: str, part: Secret) -> list[str]:
    if part.ndim < 2:
        return [name]
    return [f"{name}[{place}]" for place in range(math.prod(part.shape[1:]))]


def _holding(columns: Mapping[str, Any], names: Sequence[str]) -> list[str]:
    """The columns that hold a model's `names`, of which "pixels[3]" is in "pixels"."""

    def holder(name: str) -> str:
        stem, _, place = name.rpartition("[")
        is_element = name not in columns and place.endswith("]") and place[:-1].isdigit()
        return stem if is_element else name

    wanted = list(dict.fromkeys(map(holder, names)))
    if lacking := [name for name in wanted if name not in columns]:
        shown = ", ".join(map(repr, lacking[:8])) + ", ..." * (len(lacking) > 8)
        raise TableError(
            f"the model was fitted on columns that these rows lack: {shown}. Rename theirs to "
            "match, or assign the missing ones, as gaps if need be"
        )
    return wanted


def _refuse_other_shapes(names: Sequence[str], found: Sequence[str]) -> None:
    odd = min(set(names) ^ set(found)).rsplit("[", 1)[0]
    raise TableError(
        f"the column {odd!r} has another number of values in each row than the model was fitted on"
    )


def _require_usable(parts: Mapping[str, Secret]) -> None:
    first = next(iter(parts.values()))
    for name, part in parts.items():
        if has_kind(part, "id"):
            raise TableError(
                f"{name!r} holds ids, which are hashes, so trees cannot split on them. Leave it "
                f"out, with drop(columns=[{name!r}]), or have it sealed with --categorical"
            )
        if has_kind(part, "text"):
            raise TableError(
                f"{name!r} holds text, which trees cannot split on. Leave it out, with "
                f"drop(columns=[{name!r}]), or assign numbers that are made from its tokens"
            )
        require(
            part.ndim and part.size,
            f"{name!r} needs at least one row and one column, and has the shape {part.shape}",
        )
        require(
            len(part) == len(first),
            f"{name!r} has {len(part):,} rows, and the first column {len(first):,}",
        )


def _flattened(part: Secret) -> Secret:
    return part.reshape(len(part), -1) if part.ndim > 2 else part


def read_examples(
    features: Features, y: Any, sample_weight: Any, classes: Classes | None
) -> Examples:
    """Labels are matched to `classes` by name or value. A regressor has no classes."""
    given = {"y": read_vector("y", y)}
    if sample_weight is not None:
        given["sample_weight"] = read_vector("sample_weight", sample_weight)
    mask = _shared_mask(features, given)
    labels = with_misses_as_gaps(unmasked(given["y"]))
    _warn_if_among(features, labels)
    targets, faults = _targets(labels, classes)
    weights = None
    if sample_weight is not None:
        weights = _as_numbers("sample_weight", unmasked(given["sample_weight"]))
        faults[_BAD_WEIGHT] = ((weights < 0) | isinf(weights)) & ~isnan(targets)
        targets = where((weights > 0) & ~isinf(weights), targets, np.nan)
    if mask is not None:
        targets = where(mask, targets, np.nan)
        faults = {cause: rows & mask for cause, rows in faults.items()}
    if weights is not None:
        weights = where(isnan(targets), 0, weights)
    return Examples(replace(features, mask=mask), targets, weights, classes, faults)


def _targets(labels: Secret, classes: Classes | None) -> tuple[Secret, dict[str, Secret]]:
    if classes is None:
        values = _as_numbers("y", labels)
        faults = {_INFINITE: isinf(values)} if labels.dtype.kind == "f" else {}
        return where(isinf(values), np.nan, values), faults
    numbers = classes.numbers(labels)
    if labels.dtype == BOOL and classes.names is None:
        return numbers, {}
    if has_kind(labels, "category") and classes.names is names_of(labels) and classes.codes is None:
        return numbers, {}
    present = has_name(labels) if has_kind(labels, "category") else ~isna(labels)
    return numbers, {_NO_CLASS: present & isnan(numbers)}


def _as_numbers(name: str, column: Secret) -> Secret:
    remedy = "Use BoostingClassifier" if name == "y" else "Compute a number from them"
    require(not has_kind(column, "category"), f"{name} holds categories, not numbers. {remedy}")
    return plain(with_misses_as_gaps(column)).astype(FLOAT32)


def _shared_mask(features: Features, given: Mapping[str, Secret]) -> Secret | None:
    """The rows that count in all of them. Refuses rows that do not pair up."""
    orders = set().union(*map(orders_of, features.parts))
    for name, column in given.items():
        if len(column) != features.rows:
            raise TableError(
                f"{name} has {len(column):,} rows, and X has {features.rows:,}. Take both from the "
                "same table. A filter does not change a table's length"
            )
        if orders and (own := orders_of(column)) and not own & orders:
            raise TableError(
                f"{name} comes from another table than X, or from the same one before it was "
                "sorted, split or merged, so the rows do not pair up. Take both from one table, as "
                'in train.drop(columns=["label"]) and train["label"]'
            )
    first = masked(features.parts[0], features.mask)
    data = Dataset(features.runtime, [first, *given.values()])
    check_alignment(data, data.secrets[:1], data.secrets[1:])
    return data.mask


def _warn_if_among(features: Features, labels: Secret) -> None:
    """Such a model looks perfect, and its user cannot look at the trees to find out why."""
    for part, column in zip(features.parts, features.schema, strict=False):
        if _unaliased(part) is _unaliased(labels):
            warn(
                f"X holds the label, {column.name!r}, so the trees will only copy it. Leave it "
                f"out, with drop(columns=[{column.name!r}])."
            )


def _unaliased(value: Secret) -> Node:
    node = node_of(value)
    while isinstance(node.op, Alias):
        node = node.inputs[0]
    return node


def find_faults(examples: Examples) -> Secret | None:
    """Whether some row's label or weight cannot be right. None if it is known that none is.

    Raises ShapeError, with the cause, if the grants let the host know.
    """
    if not examples.faults:
        return None
    runtime = examples.features.runtime
    (handle,) = runtime.handles([stack([rows.sum() > 0 for rows in examples.faults.values()])])
    found = runtime.stored(handle)
    if not handle.free:
        return runtime.materialize([found.sum() > 0])[0]
    for cause, is_found in zip(examples.faults, runtime.values([found])[0], strict=True):
        require(not is_found, cause)
    return None
