"""Inputs of equal types and very different values, on which a kernel must take the same time."""

from collections.abc import Callable
from typing import NamedTuple

import kernel_cases
import numpy as np
from kernel_cases import MATRIX_OPS


class Trial(NamedTuple):
    """`call` reads the `buffers`. `make(kind, random)` gives contents of that class for them.

    `before` has to precede each call, and reads no cell.
    """

    call: Callable[[], object]
    buffers: list[np.ndarray]
    make: Callable[[str, np.random.Generator], list[np.ndarray]]
    before: Callable[[], object] = lambda: None


def _limits(type):
    if type.dtype.kind == "f":
        return np.finfo(type.dtype)
    return np.iinfo(type.dtype if type.dtype.kind == "i" else np.int8)


def _zeros(type, random, name):
    return np.zeros(*type)


def _equal(type, random, name):
    """Every index is the same, every key is tied, and a matrix has rank one."""
    return np.ones(*type)


def _sorted(type, random, name):
    """A matrix is far from definite, and its pivots are in its last row."""
    return np.sort(kernel_cases.ordinary(type, random), axis=None).reshape(type.shape)


def _huge(type, random, name):
    """Of either sign. Indices are out of range."""
    return random.uniform(-1, 1, type.shape) * (0.99 * _limits(type).max)


def _tiny(type, random, name):
    """Half are denormal, and the others' products underflow. Integers are from -2 to 2."""
    if type.dtype.kind != "f":
        return random.integers(-2, 3, type.shape)
    # By their bits, as arithmetic would flush the denormals.
    words = random.integers(1, 2 << _limits(type).nmant, type.shape, f"i{type.dtype.itemsize}")
    return words.view(type.dtype)


def _spread(type, random, name):
    """Of every magnitude at which a function may change its method."""
    top = 40 if type.dtype.kind == "f" else _limits(type).bits - 1
    return random.uniform(-1, 1, type.shape) * 2.0 ** random.integers(-6, top, type.shape)


def _nan(type, random, name):
    return np.full(type.shape, np.nan if type.dtype.kind == "f" else -1)


def _infinite(type, random, name):
    ends = (-np.inf, np.inf) if type.dtype.kind == "f" else (_limits(type).min, _limits(type).max)
    return random.choice(ends, type.shape)


def _wild(type, random, name):
    return kernel_cases.wild(type, random)


def _singular(type, random, name):
    """A matrix fails only at its last column. Other values are ordinary ones, drawn again."""
    x = kernel_cases.ordinary(type, random, name)
    if name in MATRIX_OPS and x.size:
        x[..., -1] = 0
    return x


CLASSES = {
    "ordinary": kernel_cases.ordinary,
    **{fill.__name__[1:]: fill for fill in (_zeros, _equal, _sorted, _huge, _tiny, _spread)},
    **{fill.__name__[1:]: fill for fill in (_nan, _infinite, _wild, _singular)},
}


def filled(kind, type, random, name=None):
    """An array of one of the CLASSES. `name` is that of the op, which may want matrices."""
    return np.asarray(CLASSES[kind](type, random, name)).astype(type.dtype, order="C")
