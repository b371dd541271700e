"""`cut` and `qcut`: numbers or times as categories, one for each interval."""

from collections.abc import Iterable, Sequence
from functools import reduce
from itertools import pairwise
from numbers import Integral
from operator import add
from typing import Any

import numpy as np

from glovebox.core.secret import Secret, constant, node_of
from glovebox.core.types import FLOAT64, INT32, Array, require
from glovebox.frame.options import refuse_options, require_choice
from glovebox.ops.categories import as_name, from_names
from glovebox.ops.elementwise import clip, isfinite
from glovebox.ops.gaps import with_misses_as_gaps
from glovebox.ops.masks import mask_of, masked, unmasked
from glovebox.ops.meaning import has_kind
from glovebox.ops.select import where
from glovebox.ops.shape import stack
from glovebox.ops.times import is_time, seconds, time_kind
from glovebox.primitives.index import gather
from glovebox.rows.quantiles import Bracket, rows_at
from glovebox.rows.sorting import sort_rows
from glovebox.sealed.description import NO_CODE

# Each row is compared with every edge.
_MAX_BINS = 1000


def cut(
    x: Secret,
    bins: int | Iterable[Any],
    right: bool = True,
    labels: Iterable[Any] | bool | None = None,
    retbins: bool = False,
    *,
    include_lowest: bool = False,
    duplicates: str = "raise",
    **options: Any,
) -> Any:
    """The interval that each value lies in, as a category, or with `labels=False` as a number.

    `bins` are the edges, or a number of equal bins between the least and the greatest finite value.
    A value in no interval gives a gap. `retbins` also gives the edges.
    """
    refuse_options("cut", {k: v for k, v in options.items() if k != "ordered"})
    values, mask = _values(x, "cut"), mask_of(x)
    if isinstance(bins, Integral):
        _require_bins(count := int(bins))
        edges: Any = _equal_edges(values, mask, count, right)
        names = [f"{place} of {count}" for place in range(1, count + 1)]
    else:
        edges, texts = plain_edges(x, bins, duplicates)
        names = _interval_names(texts, right, include_lowest)
    found = masked(_binned(values, edges, right, include_lowest, names, labels), mask)
    return (found, edges) if retbins else found


def qcut(
    x: Secret,
    q: int | Iterable[float],
    labels: Iterable[Any] | bool | None = None,
    retbins: bool = False,
    *,
    duplicates: str = "raise",
    **options: Any,
) -> Any:
    """As `cut`, between quantiles of the kept rows: those in `q`, or for `q` bins of equal counts.

    The edges are secret, so a bin between two equal ones is empty, and is no error.
    """
    refuse_options("qcut", options)
    require_choice("duplicates", duplicates, "raise", "drop")
    values, mask = _values(x, "qcut"), mask_of(x)
    if isinstance(q, Integral):
        _require_bins(count := int(q))
        # A share that was rounded down would move a value on its edge into the next bin.
        shares = np.linspace(0, 1, count + 1)
        shares = np.where(shares * count == np.arange(count + 1), shares, np.nextafter(shares, 1))
    else:
        shares, _ = plain_edges(None, q, duplicates)
        require(shares[0] >= 0 and shares[-1] <= 1, "quantiles lie between 0 and 1")
    edges = _quantiles(values, mask, shares)
    names = _interval_names([f"{100 * share:.6g}%" for share in shares], True, True)
    found = masked(_binned(values, edges, True, True, names, labels), mask)
    return (found, edges) if retbins else found


def _values(x: Any, function: str) -> Secret:
    require(
        isinstance(x, Secret) and x.ndim == 1 and not has_kind(x, "category"),
        f'{function} takes one column of numbers or times, as in table["age"]',
    )
    return with_misses_as_gaps(unmasked(x))


def _require_bins(count: int) -> None:
    require(0 < count <= _MAX_BINS, f"there can be 1 to {_MAX_BINS:,} bins, not {count:,}")


def plain_edges(x: Secret | None, given: Any, duplicates: str) -> tuple[Any, list[str]]:
    """The edges, and how each is written."""
    require_choice("duplicates", duplicates, "raise", "drop")
    if isinstance(given, Secret):
        require(given.ndim == 1, f"secret edges have one axis, not {given.shape}")
        _require_bins(len(given) - 1)
        return given, [f"edge {place}" for place in range(len(given))]
    require(isinstance(given, Iterable), f"give a whole number of bins, or edges, not {given!r}")
    listed = list(given)
    if (kind := time_kind(x)) and is_time(listed):
        edges, texts = seconds(listed, kind), list(map(str, listed))
    else:
        edges = np.array(listed)
        require(edges.dtype.kind in "iuf" and edges.ndim == 1, f"{given!r} are not plain numbers")
        texts = list(map(str, edges))
    require(bool((edges[1:] >= edges[:-1]).all()), "the edges must rise, and none can be a gap")
    edges, firsts = np.unique(edges, return_index=True)
    require(
        duplicates == "drop" or len(edges) == len(texts),
        'an edge is given twice. Leave one out, or pass duplicates="drop"',
    )
    _require_bins(len(edges) - 1)
    return edges, [texts[place] for place in firsts]


def _equal_edges(values: Secret, mask: Secret | None, count: int, right: bool) -> Secret:
    """As in pandas, a thousandth of the range is added at the end that its bin leaves out."""
    finite = masked(masked(values.astype(FLOAT64), mask), isfinite(values))
    low, high, place = finite.min(), finite.max(), np.arange(count + 1)
    is_flat = low == high
    margin = where(is_flat, where(low == 0, 0.001, 0.001 * abs(low)), 0)
    low, high = low - margin, high + margin
    edges = where(place == count, high, place * ((high - low) / count) + low)
    extra = where(is_flat, 0, (high - low) * 0.001)
    return where(place == (0 if right else count), edges - extra if right else edges + extra, edges)


def _quantiles(values: Secret, mask: Secret | None, shares: Array) -> Secret:
    runtime = node_of(values).runtime
    require(
        runtime is not None, "qcut takes a column of a sealed table; for plain values use pandas"
    )
    values = values.astype(FLOAT64) if mask is None else where(mask, values.astype(FLOAT64), np.nan)
    bracket = Bracket.around(((values == values).sum() - 1) * shares)
    (ordered,) = sort_rows(runtime, [values], [values])
    low, high = rows_at(runtime, ordered, stack([bracket.low, bracket.high]))
    # Rounding must not carry an edge past a value.
    return clip(bracket.between(low, high), low, high)


def _interval_names(edges: Sequence[str], right: bool, include_lowest: bool) -> list[str]:
    names = [f"({a}, {b}]" if right else f"[{a}, {b})" for a, b in pairwise(edges)]
    return ["[" + names[0][1:], *names[1:]] if include_lowest else names


def _binned(
    values: Secret, edges: Any, right: bool, include_lowest: bool, names: list[str], labels: Any
) -> Secret:
    passed = (values > edge if right else values >= edge for edge in edges)
    codes = reduce(add, [past.astype(INT32) for past in passed]) - 1
    if include_lowest:
        codes = where(values == edges[0], 0, codes)
    inside = (codes >= 0) & (codes < len(names))
    if labels is False:
        return where(inside, codes.astype(FLOAT64), np.nan)
    if labels is not None:
        is_list = isinstance(labels, Iterable) and not isinstance(labels, str)
        given = list(map(as_name, labels)) if is_list else []
        require(len(given) == len(names), f"labels is False, or has {len(names)}: one for each bin")
        if len(names := list(dict.fromkeys(given))) < len(given):
            codes = gather(constant([*map(names.index, given)], INT32), codes)
    return from_names(where(inside, codes, NO_CODE), names)
