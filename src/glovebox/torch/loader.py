"""`DataLoader`: batches of a table's rows, as tensors on its enclave's device."""

import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from glovebox.core import tree
from glovebox.core.secret import Secret
from glovebox.core.types import Array, require
from glovebox.errors import UnsupportedError
from glovebox.ops.axes import as_int
from glovebox.ops.encodings import warn
from glovebox.torch.capturing.queues import drain_all
from glovebox.torch.columns import BatchColumn, as_columns
from glovebox.torch.devices import graph_for
from glovebox.torch.dtypes import TORCH_DTYPES
from glovebox.torch.geometry import Geometry, dense
from glovebox.torch.graph import SecretStorage
from glovebox.torch.provenance import source_of
from glovebox.torch.recording import current
from glovebox.torch.tensors import view_of
from glovebox.training.alignment import check_alignment
from glovebox.training.batches import Dataset
from glovebox.training.lazy_batches import LazyBatch, LazyEpochs

# PyTorch's options that are only about how the host fetches rows.
_HARMLESS = {
    *("in_order", "multiprocessing_context", "num_workers", "persistent_workers", "pin_memory"),
    *("pin_memory_device", "prefetch_factor", "timeout", "worker_init_fn"),
}
_CHOOSE_ROWS = (
    "Use shuffle=True, and choose rows with a slice, a filter or table.split. For rare classes, "
    "give the loss a weight"
)
_REFUSED = {
    "sampler": _CHOOSE_ROWS,
    "batch_sampler": _CHOOSE_ROWS,
    "collate_fn": "Transform the columns first, or each batch in the loop",
}
_REFILLED = (
    "These rows are from a filtered table, so each dropped row is replaced by a copy of a kept "
    "one, and a sum over the batches counts some rows more than once. For exact figures, join the "
    "predictions with torch.cat, and put gb.torch.secret of that into the table with assign."
)


class DataLoader:
    """As PyTorch's, for a Secret or a list or dict of them. A batch has the same structure.

    On a filtered table every batch is full of kept rows, as copies of those replace the others.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int = 1,
        shuffle: bool | None = False,
        *,
        drop_last: bool = False,
        generator: torch.Generator | None = None,
        **options: Any,
    ) -> None:
        _check_options(options)
        size = as_int(batch_size, "batch_size")
        require(size > 0, f"batch_size must be at least 1, not {size}")
        runtime, self._columns = as_columns(dataset)
        self._data = data = Dataset(runtime, self._columns, reused=True)
        check_alignment(data, data.secrets[:1], data.secrets[1:])
        self._graph, self._shuffle = graph_for(runtime), bool(shuffle)
        self._source = source_of(data.secrets)
        self._epochs = LazyEpochs(data, size, drop_last)
        self._size, self._drop_last, self.generator = size, drop_last, generator
        self._is_flat = isinstance(self._columns, list) and all(
            isinstance(column, Secret) for column in self._columns
        )
        if data.mask is not None and not shuffle:
            warn(_REFILLED)

    @property
    def batch_size(self) -> int:
        return self._size

    @property
    def drop_last(self) -> bool:
        return self._drop_last

    @property
    def dataset(self) -> "SecretRows":
        return SecretRows(self._columns, self._data.rows)

    def __len__(self) -> int:
        return self._epochs.steps

    def __iter__(self) -> Iterator[Any]:
        if current.recorder is not None:
            raise UnsupportedError(
                "a captured function cannot loop over a DataLoader. Capture the body of the loop, "
                "and pass it each batch"
            )
        _draw_seed(self.generator)  # As PyTorch's loader does, for its workers.
        return self._batches()

    def _batches(self) -> Iterator[Any]:
        random = _TorchRandom(self.generator) if self._shuffle else None
        layouts: dict[int, list[Geometry]] = {}
        for window in self._epochs.windows(random):
            unread: list[weakref.ref[SecretStorage]] = []
            for batch in window:
                if batch.size not in layouts:
                    types = self._data.batch_types(batch.size)
                    layouts[batch.size] = [dense(t.shape, TORCH_DTYPES[t.dtype]) for t in types]
                yield self._tensors(batch, layouts[batch.size], unread)
                del batch
            self._leave_window(unread)
        if random is not None and self.generator is not None:
            random.permutation(self._data.rows)  # PyTorch's sampler draws once more.

    def _tensors(
        self, batch: LazyBatch, layouts: list[Geometry], unread: list[weakref.ref[SecretStorage]]
    ) -> Any:
        graph, tensors = self._graph, []
        for index, categories in enumerate(self._data.categories):
            column = BatchColumn(batch, index, categories)
            store = SecretStorage(graph, layouts[index], None, column, self._source)
            tensors.append(view_of(store, store.geometry))
            if batch.holds_memory:
                unread.append(weakref.ref(store))
        return tensors if self._is_flat else tree.rebuild(self._columns, tensors)

    def _leave_window(self, unread: Sequence[weakref.ref[SecretStorage]]) -> None:
        """Compute all that still refers to a window, so that it is freed before the next comes."""
        if unread:
            drain_all(self._graph)
            for store in filter(None, (ref() for ref in unread)):
                store.fill()
            self._graph.cut()


class SecretRows:
    """A loader's `dataset`. Like an epoch, its length counts a filtered table's dropped rows."""

    def __init__(self, columns: Any, rows: int) -> None:
        self._columns, self._rows = columns, rows

    def __len__(self) -> int:
        return self._rows

    def __getitem__(self, index: Any) -> Any:
        """Those rows of each column, as Secrets."""
        return tree.map_leaves(lambda column: column[index], self._columns)


class _TorchRandom(np.random.RandomState):
    """Follows PyTorch's generator, and orders resident rows just as PyTorch's sampler does."""

    def __init__(self, generator: torch.Generator | None) -> None:
        self._generator = generator or torch.Generator().manual_seed(_draw_seed(None))
        twin = torch.Generator().set_state(self._generator.get_state())
        super().__init__(np.random.PCG64(_draw_seed(twin)))

    def permutation(self, x: Any) -> Array:
        if not isinstance(x, int):
            return super().permutation(x)
        order: Array = torch.randperm(x, generator=self._generator, device="cpu").numpy()
        return order


def _draw_seed(generator: torch.Generator | None) -> int:
    return int(torch.empty((), dtype=torch.int64, device="cpu").random_(generator=generator))


def _check_options(options: dict[str, Any]) -> None:
    for name, value in options.items():
        if name in _REFUSED and value is not None:
            raise UnsupportedError(
                f"DataLoader cannot take {name}, as rows never come to the host. {_REFUSED[name]}"
            )
        if name not in _REFUSED and name not in _HARMLESS:
            raise TypeError(f"DataLoader got an unexpected keyword argument {name!r}")
