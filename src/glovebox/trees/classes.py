"""A classifier's classes, which come from public facts alone."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import numpy as np

from glovebox.core.secret import Secret, constant
from glovebox.core.types import BOOL, FLOAT32, FLOAT64, INT32, Array, require
from glovebox.errors import ShapeError
from glovebox.ops.categories import as_category, as_name, names_of
from glovebox.ops.deferred import once
from glovebox.ops.masks import unmasked
from glovebox.ops.meaning import has_kind
from glovebox.ops.names import CategorySet, PublicNames, counting
from glovebox.ops.order import argsort
from glovebox.ops.origins import origins
from glovebox.ops.select import where
from glovebox.ops.times import time_kind
from glovebox.primitives.index import gather, scatter_add
from glovebox.sealed.description import NO_CODE
from glovebox.trees.columns import looked_up, numbers_as_names, plain_values, read_vector

MAX_CLASSES = 256
_USE_REGRESSOR = "For a quantity, use BoostingRegressor"


@dataclass(frozen=True, eq=False)
class Classes:
    """Class i is the category `codes[i]` of `names`, or else the public number `values[i]`.

    `count` is at least 2, so a label with one possible value has a second class that is empty.
    """

    count: int
    names: CategorySet | None = None
    values: Array | None = None
    # int32. None if class i is code i.
    codes: Secret | None = None
    # Whether the fit's labels or weights could have had a fault, which a prediction must show.
    needs_gap: bool = False

    def numbers(self, labels: Secret) -> Secret:
        """float32 [rows]: each row's class, or NaN if it has none."""
        if self.names is not None:
            return self._by_name(self.names, labels)
        require(
            not has_kind(labels, "category"),
            "y holds categories, and the model's classes are numbers. Give labels of one kind",
        )
        assert self.values is not None
        found = constant(np.nan, FLOAT32)
        for number, value in enumerate(self.values):
            found = where(labels == value, constant(number, FLOAT32), found)
        return found

    def labels(self, numbers: Secret) -> Secret:
        """The label of each class number. Any other number, such as -1, gives a gap.

        Whole numbers have no gap, and give -1 or, if that is a class, one less than the least.
        Booleans give False.
        """
        if self.names is not None:
            # A lookup that is out of range gives 0.
            codes = gather(self._codes(self.names) - NO_CODE, numbers) + NO_CODE
            return as_category(codes, self.names)
        assert self.values is not None
        found = gather(constant(self.values), numbers)
        if found.dtype == BOOL:
            return found
        gap = np.nan if found.dtype.kind == "f" else min(-1, int(self.values.min()) - 1)
        return where((numbers >= 0) & (numbers < len(self.values)), found, gap)

    def predictions(self, numbers: Secret) -> Secret:
        """As `labels`, but in float64 if a gap is needed and their own dtype has none."""
        labels = self.labels(numbers)
        if not self.needs_gap or self.names is not None or labels.dtype.kind == "f":
            return labels
        return where(numbers >= 0, labels.astype(FLOAT64), np.nan)

    def _codes(self, names: CategorySet) -> Secret:
        return counting(names.count) if self.codes is None else self.codes

    def _by_name(self, names: CategorySet, labels: Secret) -> Secret:
        if not has_kind(labels, "category"):
            named = numbers_as_names(labels, "y")
            if named is None:
                raise ShapeError(
                    "y holds numbers, and the model's classes are names. Give labels of one kind"
                )
            labels = named
        codes = self._codes(names)
        places = where(codes == names.missing, 0, counting(len(codes)) + 1)
        table = once(scatter_add(constant(np.zeros(names.count, INT32)), codes, places))
        found = looked_up(table, names, labels)
        return where(found > 0, (found - 1).astype(FLOAT32), np.nan)


def read_classes(y: Any, n_classes: Any) -> Classes:
    """`n_classes` is None, a count, or a list of the classes."""
    labels = unmasked(read_vector("y", y))
    require(time_kind(labels) is None, f"y holds times, which are no classes. {_USE_REGRESSOR}")
    if isinstance(n_classes, Iterable) and not isinstance(n_classes, str):
        return _listed(labels, list(n_classes))
    require(
        n_classes is None
        or (isinstance(n_classes, Integral) and 2 <= int(n_classes) <= MAX_CLASSES),
        f"n_classes is a number from 2 to {MAX_CLASSES}, or a list of classes, not {n_classes!r}",
    )
    if has_kind(labels, "category"):
        return _of_categories(names_of(labels), n_classes)
    values = _possible_values(labels, n_classes)
    return Classes(max(2, len(values)), values=values.astype(labels.dtype))


def _listed(labels: Secret, listed: list[Any]) -> Classes:
    names = list(map(as_name, listed))
    require(
        2 <= len(set(names)) == len(names) <= MAX_CLASSES and all(names),
        f"n_classes must list 2 to {MAX_CLASSES} classes, each once and none missing",
    )
    if has_kind(labels, "category"):
        own = names_of(labels)
        for name in names:
            is_known = own.public is None or name in own.public
            require(is_known, f"n_classes lists {name!r}, which is no category of y")
        return Classes(len(names), PublicNames.of(names, own.encoding.column))
    require(
        all(isinstance(value, Real | np.bool_) for value in listed),
        f"y holds numbers, so n_classes must list numbers, not {listed!r}",
    )
    values = np.array(listed).astype(labels.dtype)
    fits = labels.dtype.kind == "f" or (values == listed).all()
    require(fits, f"y holds {labels.dtype}, so it cannot have all of the classes {listed!r}")
    return Classes(len(values), values=values)


def _of_categories(names: CategorySet, count: int | None) -> Classes:
    """A secret name may be that of gaps, or repeat another table's. Only `count` can say so."""
    if names.public is not None:
        named = [code for code, name in enumerate(names.public) if name]
        require(
            count in (None, len(named)),
            f"n_classes is {count}, but y has {len(named)} categories. Leave n_classes out, or "
            "list the classes that you want",
        )
        _require_few(len(named))
        codes = constant(named, INT32) if 0 < len(named) < names.count else None
        return Classes(max(2, len(named)), names, codes=codes)
    if count is None:
        _require_few(names.count)
        return Classes(max(2, names.count), names)
    in_use, is_spare = names.in_use(), counting(names.count) == names.missing
    is_spare = is_spare if in_use is None else is_spare | ~in_use
    return Classes(count, names, codes=once(argsort(is_spare.astype(INT32))[:count].astype(INT32)))


def _require_few(count: int) -> None:
    require(
        count <= MAX_CLASSES,
        f"y has {count:,} categories, and a classifier takes at most {MAX_CLASSES}. List the "
        "classes as n_classes=[...], and keep their rows with a filter",
    )


def _possible_values(labels: Secret, count: int | None) -> Array:
    """Those that a plain label has, the whole numbers of a declared range, or else 0, 1, ..."""
    if labels.dtype == BOOL:
        require(count in (None, 2), f"n_classes is {count}, but y holds booleans")
        return np.array([False, True])
    known = _known_values(labels, count)
    if count is None:
        return np.arange(2) if known is None or np.isin(known, (0, 1)).all() else known
    return known if known is not None and len(known) == count else np.arange(count)


def _known_values(labels: Secret, count: int | None) -> Array | None:
    if (plain := plain_values(labels)) is not None:
        values = np.unique(plain[np.isfinite(plain)])
        require(
            len(values) <= MAX_CLASSES and (values == np.floor(values)).all(),
            f"classes are at most {MAX_CLASSES} whole numbers, and y has others. {_USE_REGRESSOR}",
        )
        return values
    first, *others = origins(labels)
    if others or first.range is None:
        return None
    low, high = math.ceil(first.range[0]), math.floor(first.range[1])
    if 0 <= high - low < MAX_CLASSES:
        return np.arange(low, high + 1)
    require(
        count is not None,
        f"the range of y, {first.range[0]} to {first.range[1]}, must hold 1 to {MAX_CLASSES} whole "
        f"numbers for them to be classes. List the classes as n_classes=[...]. {_USE_REGRESSOR}",
    )
    return None
