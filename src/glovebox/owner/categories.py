"""Turning the text of a category column into codes. Names stay in Arrow: there may be millions."""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from glovebox.owner.reading.cells import with_plain_spaces
from glovebox.owner.reading.shapes import to_mask
from glovebox.owner.reading.source import changed_while_reading
from glovebox.sealed.table import UNSEEN

# Arrow builds a hash table at each look-up. Among more texts than this, searching is quicker.
_MAX_HASHED = 1 << 18


class Codebook:
    """The codes of one column. It counts its gaps, and the cells and names that had no code.

    `texts` are the column's distinct texts, and `names` the category of each, or "" if it means
    no value. The categories are `known`, if given, and otherwise those names in sorted order.
    """

    def __init__(self, texts: pa.Array, names: pa.Array, known: Sequence[str] | None) -> None:
        self.dropped_full_stops = False
        self.unseen_cells = self.gaps = 0
        self.unseen = names[:0]
        if len(texts) > _MAX_HASHED:
            order, same = pc.sort_indices(texts), names.equals(texts)
            texts = texts.take(order)
            names = texts if same else names.take(order)
        self._texts, self._is_gap = texts, to_mask(pc.equal(names, ""))
        if known is None:
            self.names, self._codes = _sorted_names(names)
            return
        self.names = pa.array(known, pa.string())
        codes = pc.index_in(names, self.names)
        # Some exports end each line with a full stop. Drop it only if no name matches a known
        # category with it, and every name matches one without it.
        if codes.null_count == len(codes):
            stripped = pc.index_in(pc.replace_substring_regex(names, r"[.]$", ""), self.names)
            self.dropped_full_stops = not stripped.null_count
            codes = stripped if self.dropped_full_stops else codes
        self.unseen = names.filter(codes.is_null()).unique()
        self._codes = codes.fill_null(UNSEEN).to_numpy()

    def encode(self, cells: pa.Array) -> np.ndarray:
        encoded = cells.dictionary_encode()
        places, indices = self._find(encoded.dictionary), encoded.indices.to_numpy()
        codes, is_gap = self._codes[places], self._is_gap[places]
        if is_gap.any() or (codes == UNSEEN).any():
            counts = np.bincount(indices, minlength=len(places))
            self.gaps += int(counts[is_gap].sum())
            self.unseen_cells += int(counts[codes == UNSEEN].sum())
        return np.asarray(codes.take(indices))

    def _find(self, texts: pa.Array) -> np.ndarray:
        if len(self._texts) <= _MAX_HASHED:
            places = pc.index_in(texts, self._texts).fill_null(0).to_numpy()
        else:
            places = _search(self._texts, texts)
        if not pc.all(pc.equal(self._texts.take(places), texts)).as_py():
            raise changed_while_reading()
        return np.asarray(places)


def with_order(order: tuple[str, ...] | None, names: pa.Array) -> tuple[str, ...] | None:
    """The categories of a column whose source orders them. A missing one comes last."""
    if order is None:
        return None
    return tuple(dict.fromkeys([*order, *([""] if pc.any(pc.equal(names, "")).as_py() else [])]))


def lookalike_notes(column: str, names: pa.Array) -> Iterator[str]:
    """A note if some of these distinct names differ only in spaces that nobody can tell apart."""
    others = names.filter(pc.invert(pc.string_is_ascii(names)))
    plain = with_plain_spaces(others)
    if not len(changed := plain.filter(pc.not_equal(plain, others))):
        return
    distinct = changed.unique()
    if count := len(changed) - len(distinct) + int(to_mask(pc.is_in(names, distinct)).sum()):
        yield (
            f"Column {column!r} has category names that differ from another only in a no-break or "
            f"invisible space: {count:,}. They are separate categories. If they mean the same, "
            "write them with ordinary spaces."
        )


def _sorted_names(names: pa.Array) -> tuple[pa.Array, np.ndarray]:
    """The distinct names in sorted order, and the place of each given name among them."""
    if to_mask(pc.less(names[:-1], names[1:])).all():
        return names, np.arange(len(names), dtype=np.int32)
    order = pc.sort_indices(names).to_numpy()
    ordered = names.take(order)
    is_new = np.append(True, to_mask(pc.not_equal(ordered[:-1], ordered[1:])))
    codes = np.empty(len(names), np.int32)
    codes[order] = np.cumsum(is_new, dtype=np.int32) - 1
    return ordered.filter(is_new), codes


def _search(ordered: pa.Array, texts: pa.Array) -> np.ndarray:
    """For each text, the last place in `ordered` that is not above it: a binary search of all."""
    order = pc.sort_indices(texts).to_numpy()  # Then each round reads `ordered` from start to end.
    texts, places, size = texts.take(order), np.zeros(len(texts), np.int64), len(ordered)
    while half := size // 2:
        places += half * to_mask(pc.less_equal(ordered.take(places + half), texts))
        size -= half
    places[order] = places.copy()
    return places
