"""Keras's data arguments, as a feed of rows and the row numbers of each batch."""

import functools
import math
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import keras
import numpy as np

from glovebox.client.runtime import Runtime
from glovebox.client.session import Sizes
from glovebox.core import tree
from glovebox.core.secret import Secret, as_secret, type_of
from glovebox.core.types import Array, TensorType, as_int, require
from glovebox.errors import UnsupportedError
from glovebox.frame.table import Table
from glovebox.ops.codes import categories
from glovebox.ops.elementwise import rint
from glovebox.ops.select import where
from glovebox.ops.shape import broadcast_to
from glovebox.rows.collect import collect
from glovebox.rows.feed import Feed, working_bytes
from glovebox.rows.rowwise import RowWise

# Data that takes this much work for each element is kept between epochs, if it can be resident.
_COSTLY = 64


def as_secrets(x: Any, y: Any, sample_weight: Any, class_weight: Any = None) -> tuple[Any, ...]:
    """(x, y, sample_weight) as Keras's steps get them, with as many of the three as there are."""
    require(x is not None, "x is missing; pass the model's inputs")
    x, y, weights = map(_convert, (x, y, sample_weight))
    if class_weight is not None:
        require(weights is None, "pass sample_weight or class_weight, not both")
        require(isinstance(y, Secret), "class_weight needs a model with one output, and its y")
        weights = _class_weights(y, class_weight)
    if isinstance(weights, Secret) and y is not None:
        weights = tree.map_leaves(lambda _, shared=weights: shared, y)  # type: ignore[misc]
    data = (x,) if y is None else (x, y) if weights is None else (x, y, weights)
    shapes = [leaf.shape for leaf in tree.leaves(data) if leaf is not None]
    require(
        shapes and all(shape and shape[0] == shapes[0][0] for shape in shapes),
        f"x, y and the weights must have one number of rows, but their shapes are {shapes}",
    )
    require(shapes[0][0], "there are no rows")
    return data


def _convert(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _convert(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return tuple(map(_convert, value))
    if value is None:
        return None
    if isinstance(value, Table) or not hasattr(value, "shape"):
        raise UnsupportedError(
            f"found {type(value).__name__} in a model's data. Pass Secrets or arrays, such as "
            "table.features([...]) or np.array([...]), and let batch_size do the batching"
        )
    secret = as_secret(value)
    return secret.astype(keras.config.floatx()) if secret.dtype.kind == "f" else secret


def _class_weights(y: Secret, class_weight: Any) -> Secret:
    require(isinstance(class_weight, Mapping), "class_weight must be a dict of classes to weights")
    require(y.ndim in (1, 2), f"class_weight needs one label for each row, not shape {y.shape}")
    if y.ndim == 2:
        y = y[:, 0] if y.shape[1] == 1 else y.argmax(1)
    classes, weights = rint(y), broadcast_to(np.ones((), keras.config.floatx()), len(y))
    for label, weight in class_weight.items():
        number = int(label) if str(label).lstrip("-").isdigit() else label
        code = as_int(number, "a key of class_weight (a category's code)")
        weights = where(classes == code, float(weight), weights)
    return weights


def split_off(data: tuple[Any, ...], fraction: float) -> tuple[Any, Any]:
    """The first rows, and the last `fraction` of them, as `validation_split` cuts."""
    rows = len(next(leaf for leaf in tree.leaves(data) if leaf is not None))
    cut = math.floor(rows * (1.0 - fraction))
    require(0 < cut < rows, f"validation_split={fraction} of {rows} rows leaves one part empty")

    def part(chosen: slice) -> Any:
        return tree.map_leaves(lambda leaf: None if leaf is None else leaf[chosen], data)

    return part(slice(cut)), part(slice(cut, None))


class Data:
    """The tensors of one call. `reused` says that they will be gone through more than once."""

    def __init__(self, runtime: Runtime, data: tuple[Any, ...], reused: bool = False) -> None:
        self.secrets = [leaf for leaf in tree.leaves(data) if leaf is not None]
        runtime.require_own(self.secrets)
        self._runtime, self._reused = runtime, reused
        self.rows = len(self.secrets[0])
        self.categories = tuple(categories(secret, plain=True) for secret in self.secrets)
        self._structure = tree.map_leaves(lambda leaf: leaf is not None, data)

    @functools.cached_property
    def plan(self) -> RowWise:
        return RowWise(self.secrets)

    @functools.cached_property
    def feed(self) -> Feed:
        runtime = self._runtime
        feed = Feed(runtime, self.plan)
        if self._kept_bytes(feed.sizes):
            return Feed(runtime, RowWise(list(map(runtime.stored, collect(runtime, feed)))))
        return feed

    def working_bytes(self, sizes: Sizes) -> int:
        """About the most that a pass takes in the enclave. Joining what is kept copies it twice."""
        return working_bytes(self.plan, sizes) + 3 * self._kept_bytes(sizes)

    def _kept_bytes(self, sizes: Sizes) -> int:
        """The size of the computed tensors, if they are to be kept between epochs."""
        if not self._reused:
            return 0
        types = [type_of(secret) for secret in self.secrets]
        work = self.plan.row_cost * self.rows / max(1, sum(type.size for type in types))
        # What takes no more than a chunk is kept between epochs, as keeping it costs nothing.
        room = sizes.resident if work > _COSTLY else sizes.chunk
        size = sum(type.nbytes for type in types)
        return size if work > 1 and size <= room else 0

    def batch_types(self, size: int) -> tuple[TensorType, ...]:
        return tuple(TensorType((size, *s.shape[1:]), s.dtype) for s in self.secrets)

    def signature(self, size: int) -> object:
        """Equal for two batches that trace alike."""
        return repr(self._structure), self.batch_types(size)

    def pack(self, tensors: Any) -> Any:
        remaining = iter(tensors)
        return tree.map_leaves(lambda given: next(remaining) if given else None, self._structure)


class Batches:
    """Which rows go into which step, by Keras's rules. The order is the host's, and public."""

    def __init__(self, data: Data, batch_size: int | None, steps: int | None, shuffle: Any) -> None:
        for name, value in (("batch_size", batch_size), ("the number of steps", steps)):
            require(value is None or as_int(value, name) > 0, f"{name} must be at least 1")
        self._data, self._shuffle, self._limited = data, shuffle, steps is not None
        asked = int(batch_size or (math.ceil(data.rows / steps) if steps else 32))
        self.size = min(data.rows, asked)
        self.steps = int(steps or math.ceil(data.rows / self.size))
        self.sizes = [size for size in (self.size, data.rows % self.size) if size]
        self.restart()

    def restart(self) -> None:
        self._windows: Iterator[Array] = iter(())
        # The rows that this pass has still to give: of its current window, and in all.
        self._rest, self._left = np.empty(0, np.int64), 0

    def epoch(self) -> Iterator[Array]:
        """The positions of the rows in each window. Only the last may end in a short batch.

        With a fixed number of steps an epoch goes on where the last one stopped.
        """
        if not self._limited or not self._left:
            self.restart()
            self._windows, self._left = self._order(), self._data.rows
        wanted = min(self._left, self.steps * self.size)
        if math.ceil(wanted / self.size) < self.steps:
            warnings.warn("The rows ran out before the number of steps was reached.", stacklevel=2)
        while wanted:
            window = self._rest if len(self._rest) else next(self._windows)
            taken, self._rest = window[:wanted], window[wanted:]
            wanted, self._left = wanted - len(taken), self._left - len(taken)
            yield taken

    def _order(self) -> Iterator[Array]:
        # NumPy's global generator, which keras.utils.set_random_seed seeds.
        feed, size = self._data.feed, self.size
        if self._shuffle == "batch":
            return (
                w[np.lexsort((np.random.random(len(w)), w // size))] for w in feed.in_order(size)
            )
        return feed.shuffled(size) if self._shuffle else feed.in_order(size)
