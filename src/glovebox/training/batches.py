"""The data of a model's call, and which of its rows go into which step."""

import functools
import math
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np

from glovebox.client.runtime import Runtime
from glovebox.client.session import Sizes
from glovebox.core import tree
from glovebox.core.secret import Secret, placeholder, type_of
from glovebox.core.types import BOOL, Array, TensorType, require
from glovebox.ops.codes import categories
from glovebox.ops.masks import common_mask, masked, unmasked
from glovebox.ops.meaning import has_kind
from glovebox.ops.origins import column_placeholder, origins
from glovebox.ops.select import where
from glovebox.rows.collect import collect
from glovebox.rows.feed import Feed, working_bytes
from glovebox.rows.rowwise import RowWise
from glovebox.training.filtered import kept_first

# Data that takes more work than this for each element, in the units of `Op.cost`, is cached
# between epochs if it is small enough to be resident.
_COSTLY = 64


class Dataset:
    """Nested Secrets with one number of rows. `reused` says that there will be several epochs.

    If they come from a filtered table, `mask` says which rows count, and the `secrets` carry none.
    A step's `inputs` are the secrets, and then the mask.
    """

    def __init__(self, runtime: Runtime, data: Any, reused: bool = False) -> None:
        given: list[Secret] = [leaf for leaf in tree.leaves(data) if leaf is not None]
        self.secrets, self.mask = list(map(unmasked, given)), common_mask(given)
        self.inputs = self.secrets if self.mask is None else [*self.secrets, self.mask]
        runtime.require_own(self.inputs)
        require(
            not any(has_kind(secret, "id") for secret in self.secrets),
            "a model cannot take ids, which are hashes. For an Embedding, the owner seals the "
            "column with --categorical",
        )
        require(
            not any(has_kind(secret, "text") for secret in self.secrets),
            'a model takes a column of text as table.tokens("name"), which gives its input_ids '
            "and attention_mask",
        )
        self.runtime, self._reused = runtime, reused and self.mask is None
        self.rows = len(self.secrets[0])
        self.categories = tuple(categories(secret, plain=True) for secret in self.secrets)
        self._origins = list(map(origins, self.secrets))
        self._structure = tree.map_leaves(lambda leaf: leaf is not None, data)
        # A step that looks names up is right for those names alone.
        self._description = repr((self._structure, self._origins, self.mask is None))

    @functools.cached_property
    def plan(self) -> RowWise:
        return RowWise(self.inputs)

    @functools.cached_property
    def feed(self) -> Feed:
        feed = Feed(self.runtime, self.plan)
        if self._cached_bytes(feed.sizes):
            return Feed(self.runtime, RowWise(collect(feed)))
        return feed

    @functools.cached_property
    def has_rows(self) -> Secret | None:
        """Whether the mask keeps any row."""
        return None if self.mask is None else self.runtime.materialize([self.mask.sum() > 0])[0]

    def unfiltered(self) -> "Dataset":
        return self if self.mask is None else Dataset(self.runtime, self.pack(self.secrets))

    def unless_empty(self, figures: Any) -> Any:
        """Nested figures of these rows, such as metrics. Floats are NaN if no row is kept."""

        def known(x: Secret | None) -> Secret | None:
            return x if x is None or x.dtype.kind != "f" else where(self.has_rows, x, np.nan)

        return figures if self.mask is None else tree.map_leaves(known, figures)

    def working_bytes(self, sizes: Sizes) -> int:
        """About the most that an epoch takes in the enclave. Filling the cache copies it twice."""
        return working_bytes(self.plan, sizes) + 3 * self._cached_bytes(sizes)

    def _cached_bytes(self, sizes: Sizes) -> int:
        """The size of the computed tensors if they are to be cached between epochs, or else 0."""
        if not self._reused:
            return 0
        types = list(map(type_of, self.secrets))
        work = self.plan.row_cost * self.rows / max(1, sum(type.size for type in types))
        # Cheap data is cached too if it fits in one chunk, since that takes no extra memory.
        room = sizes.resident if work > _COSTLY else sizes.chunk
        size = sum(type.nbytes for type in types)
        return size if work > 1 and size <= room else 0

    def batch_types(self, size: int) -> tuple[TensorType, ...]:
        return tuple(TensorType((size, *s.shape[1:]), s.dtype) for s in self.secrets)

    def placeholders(self, size: int) -> list[Secret]:
        """Stand-ins for a batch of that size, to record a step on."""
        return list(map(column_placeholder, self.batch_types(size), self.categories, self._origins))

    def step_inputs(self, size: int) -> tuple[list[Secret], list[Secret]]:
        """Stand-ins for a batch of the `inputs`, and for the data as a model is to see it.

        A single row needs no mask, as the whole step is skipped if it is dropped.
        """
        batch = self.placeholders(size)
        if self.mask is None:
            return batch, batch
        keep = placeholder(TensorType((size,), BOOL))
        return [*batch, keep], [masked(x, keep if size > 1 else None) for x in batch]

    def signature(self, size: int) -> object:
        """Equal for two batches that trace alike."""
        return self._description, self.batch_types(size)

    def pack(self, tensors: Any) -> Any:
        """One tensor for each Secret, in the structure that the data was given in."""
        remaining = iter(tensors)
        return tree.map_leaves(lambda given: next(remaining) if given else None, self._structure)


class Batches:
    """Cuts a Dataset into batches of `size`. The order of the rows is the host's, and public.

    An epoch is one pass over the rows, or `steps` batches. `shuffle` is a boolean, or "batch" to
    shuffle only within each batch. It draws on NumPy's global generator.

    Of a filtered table the kept rows come first, unless they must stay `in_place`.
    """

    def __init__(
        self,
        data: Dataset,
        size: int,
        steps: int | None = None,
        shuffle: bool | str = False,
        in_place: bool = False,
    ) -> None:
        self.compacts = data.mask is not None and not in_place
        self._compacted: Feed | None = None
        self.data, self._shuffle, self._limited = data, shuffle, steps is not None
        self.size = min(data.rows, size)
        self.steps = steps or math.ceil(data.rows / self.size)
        # Those that occur: the full size, and that of a short last batch.
        self.sizes = [size for size in (self.size, data.rows % self.size) if size]
        self.restart()

    @property
    def feed(self) -> Feed:
        """Where the positions of the current epoch are."""
        return self._compacted or self.data.feed

    def forget_feed(self) -> None:
        """Make it again when it is next needed, with all that it has spooled."""
        self._compacted = None
        vars(self.data).pop("feed", None)

    def restart(self) -> None:
        self._windows: Iterator[Array] = iter(())
        # What this pass has still to give: the rest of its current window, and how many in all.
        self._rest, self._left = np.empty(0, np.int64), 0

    def epoch(self) -> Iterator[Array]:
        """The positions of the rows in each window. Only the last may end in a short batch.

        With a fixed number of steps an epoch goes on where the last one stopped.
        """
        if not self._limited or not self._left:
            self.restart()
            self._windows, self._left = self._order(), self.data.rows
        wanted = min(self._left, self.steps * self.size)
        if math.ceil(wanted / self.size) < self.steps:
            warnings.warn("The rows ran out before the number of steps was reached.", stacklevel=2)
        while wanted:
            window = self._rest if len(self._rest) else next(self._windows)
            taken, self._rest = window[:wanted], window[wanted:]
            wanted, self._left = wanted - len(taken), self._left - len(taken)
            yield taken

    def _order(self) -> Iterator[Array]:
        shuffles = bool(self._shuffle) and self._shuffle != "batch"
        if self.compacts and (shuffles or self._compacted is None):
            data, self._compacted = self.data, None  # Two copies are never held at once.
            order = np.random.permutation(data.rows) if shuffles else None
            rows = kept_first(data.runtime, data.inputs, order)
            self._compacted = Feed(data.runtime, RowWise(rows))
        feed, size = self.feed, self.size
        if self._shuffle == "batch":
            return (
                w[np.lexsort((np.random.random(len(w)), w // size))] for w in feed.in_order(size)
            )
        return feed.shuffled(size) if shuffles and not self.compacts else feed.in_order(size)
