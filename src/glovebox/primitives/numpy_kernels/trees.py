"""What stands in for native/trees/ without the C++ core. It is not constant-time."""

import numpy as np

from glovebox.core.types import INT64, Array

# So many rows are taken at a time.
_ROWS = 4096


def tree_histogram_bytes(rows: int, nodes: int, columns: int, widest: int, threads: int) -> int:
    return 64 * min(rows, _ROWS) + 8 * (nodes * widest + 1) + 4096


def tree_histogram(
    binned: Array, node: Array, terms: Array, bins: tuple[int, ...], out: Array, threads: int
) -> None:
    out[...] = 0
    for start in range(0, len(binned), _ROWS):
        rows = slice(start, start + _ROWS)
        nodes = node[rows].astype(INT64)
        inside = (nodes >= 0) & (nodes < len(out))
        for column, count in enumerate(bins):
            own = binned[rows, column // 4] >> 8 * (column % 4) & 255
            # What is out of range goes to one further cell.
            unused = len(out) * count
            cells = np.where(inside & (own < count), nodes * count + own, unused)
            for term in range(2):
                sums = np.bincount(cells, terms[rows, term], unused + 1)
                out[:, column, :count, term] += sums[:unused].reshape(-1, count)
                del sums


def tree_leaves_bytes(words: int, threads: int) -> int:
    return 96 * _ROWS


def tree_leaves(
    binned: Array, columns: Array, sets: Array, leaves: Array, out: Array, threads: int
) -> None:
    inner = columns.shape[1]
    for start in range(0, len(binned), _ROWS):
        rows = binned[start : start + _ROWS]
        for tree in range(len(leaves)):
            node = np.zeros(len(rows), INT64)
            for _ in range(inner.bit_length()):
                column = columns[tree][node]
                bins = _read(rows, np.arange(len(rows)), column >> 2) >> 8 * (column & 3) & 255
                node = 2 * node + 1 + (_read(sets[tree], node, bins >> 5) >> (bins & 31) & 1)
            out[start : start + _ROWS, tree] = leaves[tree][node - inner]


def _read(table: Array, rows: Array, words: Array) -> Array:
    """table[rows, words], or 0 for a word that is out of range."""
    inside = (words >= 0) & (words < table.shape[1])
    found: Array = table[rows, words * inside] * inside
    return found
