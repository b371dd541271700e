"""What the two primitives of boosted trees compute, in plain NumPy."""

import numpy as np


def packed(bins):
    """Bins [..., 4 * words] as binned rows."""
    return np.ascontiguousarray(bins, np.uint8).view(np.int32)


def unpacked(binned):
    return np.ascontiguousarray(binned).view(np.uint8).astype(int)


def histogram(binned, node, terms, nodes, bins):
    found = np.zeros((*node.shape[:-1], nodes, len(bins), max(bins), 2))
    for column, count in enumerate(bins):
        own = unpacked(binned)[..., column]
        kept = (node >= 0) & (node < nodes) & (own < count)
        np.add.at(found, (*kept.nonzero()[:-1], node[kept], column, own[kept]), terms[kept])
    return found


def leaves(binned, columns, sets, values):
    found = np.empty((*binned.shape[:-1], values.shape[-2]), values.dtype)
    bins, inner = unpacked(binned), columns.shape[-1]
    for *stack, row, tree in np.ndindex(found.shape):
        node = 0
        while node < inner:
            column = columns[*stack, tree, node]
            own = bins[*stack, row, column] if 0 <= column < bins.shape[-1] else 0
            right = int.from_bytes(sets[*stack, tree, node].tobytes(), "little") >> int(own) & 1
            node = 2 * node + 1 + right
        found[*stack, row, tree] = values[*stack, tree, node - inner]
    return found


def random_forest(random, rows, words, trees, depth, set_words, stack=()):
    """The inputs of `leaves`. Some columns are out of range, and some bins beyond their sets."""
    inner = (*stack, trees, 2**depth - 1)
    return [
        packed(random.integers(0, min(40 * set_words, 256), (*stack, rows, 4 * words))),
        random.integers(-1, 4 * words + 1, inner, np.int32),
        random.integers(-(2**31), 2**31, (*inner, set_words), np.int32),
        random.integers(-999, 999, (*stack, trees, 2**depth), np.int32),
    ]
