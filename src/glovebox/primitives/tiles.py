"""Cuts a kernel's work into tiles, so that its temporary arrays stay small and in the cache."""

import math
from collections.abc import Iterable
from typing import Any

from glovebox.core.types import Shape

# Elements in one tile.
TILE = 1 << 15


def tiles(shape: Shape, size: int = TILE) -> Iterable[tuple[Any, ...]]:
    """Indices that cover `shape` in row-major order, at most `size` elements each.

    Each has a slice for every axis and then `...`, so it gives a view, even of a scalar.
    """
    if math.prod(shape) <= size:
        return [(slice(None),) * len(shape) + (...,)]
    step = max(1, size // math.prod(shape[1:]))
    return (
        (slice(start, start + step), *rest)
        for start in range(0, shape[0], step)
        for rest in tiles(shape[1:], size)
    )
