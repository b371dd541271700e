"""Divides a table's rows in two, as for training and testing."""

from collections.abc import Sequence
from numbers import Real

import numpy as np

from glovebox.core.secret import Secret, constant, node_of
from glovebox.core.types import INT64, Array
from glovebox.errors import TableError
from glovebox.frame.filters import narrowed
from glovebox.frame.ordering import equality_keys, positions
from glovebox.frame.relation import Relation
from glovebox.ops.select import where
from glovebox.primitives.index import gather
from glovebox.rows.segments import segment_scans, segment_starts
from glovebox.rows.sorting import sort_rows

Parts = tuple[Relation, Relation]


def shuffled(relation: Relation, fraction: float, seed: int | None) -> Parts:
    """Parts whose rows the host knows."""
    cut, order = _cut(relation.rows, fraction), _permutation(relation.rows, seed)
    return _taken(relation, order[:cut]), _taken(relation, order[cut:])


def stratified(
    relation: Relation, fraction: float, seed: int | None, by: Sequence[Secret]
) -> Parts:
    """Sorts the rows by class, at random within each, and deals them out in a public pattern.

    Any run of the pattern is within one row of `fraction`, so every class is.
    """
    rows, runtime = relation.rows, relation.runtime
    _cut(rows, fraction)
    keys = [*equality_keys(relation, by), constant(_permutation(rows, seed))]
    (places,) = sort_rows(runtime, keys, [positions(rows)])
    pattern = np.diff(np.rint(np.arange(rows + 1) * float(fraction))) > 0
    return _dealt(relation, places, constant(pattern))


def grouped(relation: Relation, fraction: float, seed: int | None, by: Sequence[Secret]) -> Parts:
    """Sorts the groups into a random order, and cuts between two, nearest to `fraction`."""
    rows, runtime = relation.rows, relation.runtime
    _cut(rows, fraction)
    keys, place = equality_keys(relation, by), positions(rows)
    *keys, places = sort_rows(runtime, keys, [*keys, place])
    # Each group takes the draw at its first position, so its size does not sway its turn. Dropped
    # rows come last.
    draws = constant(_permutation(rows, seed))
    if relation.mask is not None:
        draws = where(keys[0], rows, draws)
    (turns,) = segment_scans(runtime, segment_starts(runtime, keys), [("first", draws)])
    turns, places = sort_rows(runtime, [turns], [turns, places])
    first, last = (
        segment_scans(runtime, segment_starts(runtime, [turns], back), [("first", place)], back)[0]
        for back in (False, True)
    )
    kept = rows if relation.mask is None else relation.mask.sum()
    # A group goes where its middle falls. Of two groups or more, each part gets at least one.
    is_first = (first.astype(INT64) + last + 1) / 2 <= kept * float(fraction)
    return _dealt(relation, places, (is_first & (last < kept - 1)) | (first == 0))


def _dealt(relation: Relation, places: Secret, is_first: Secret) -> Parts:
    """`is_first` tells the part of the row at each of `places`."""
    (is_first,) = sort_rows(relation.runtime, [places], [is_first])
    return narrowed(relation, is_first), narrowed(relation, ~is_first)


def _cut(rows: int, fraction: float) -> int:
    if not isinstance(fraction, Real) or not 0 < fraction < 1:
        raise TableError(f"the fraction must lie between 0 and 1, not {fraction!r}")
    cut = round(rows * fraction)
    if cut in (0, rows):
        raise TableError(f"splitting {rows} rows at {fraction} leaves one part empty")
    return cut


def _permutation(rows: int, seed: int | None) -> Array:
    # RandomState, because NumPy never changes its stream.
    return np.random.RandomState(seed).permutation(rows)


def _taken(relation: Relation, rows: Array) -> Relation:
    streamed = any(node_of(secret).streamed for secret in relation.secrets)
    chosen = constant(rows) if streamed else relation.runtime.upload(rows)
    return relation.with_secrets([gather(secret, chosen) for secret in relation.secrets])
