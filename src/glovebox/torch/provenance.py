"""Warns when weights meet rows that are encoded otherwise than those that they have learnt from.

A storage's `source` passes from a batch to all that is computed from it, and so to the gradients.
An optimizer's step then adds each gradient's source to what its weight has `learnt`.
"""

import weakref
from collections.abc import Iterable, Sequence
from typing import Any

from glovebox.core.secret import Secret
from glovebox.training.encodings import Preparation, TrainedOn, preparation_of


class DataOrigin(TrainedOn):
    """One object for each way to prepare rows, so that they compare by identity."""

    def __init__(self, preparation: Preparation) -> None:
        super().__init__()
        self.add_prepared(preparation)
        self._preparation = preparation
        self._checked: set[frozenset[TrainedOn]] = {frozenset()}

    def meet(self, operands: Iterable[Any]) -> None:
        """For an op that has these rows among its operands."""
        for tensor in operands:
            if (learnt := tensor.store.learnt) not in self._checked:
                self._checked.add(learnt)
                TrainedOn.union(learnt).check_prepared(self._preparation)

    def teach(self, weight: Any) -> None:
        store = weight.store
        store.source = None
        if self not in store.learnt:
            store.learnt |= {self}


_sources = weakref.WeakValueDictionary[Preparation, DataOrigin]()


def source_of(columns: Sequence[Secret]) -> DataOrigin | None:
    """None if they are not made of a table's columns."""
    preparation = preparation_of(columns)
    if not preparation.encodings and not any(order for order, _ in preparation.inputs):
        return None
    return _sources.setdefault(preparation, DataOrigin(preparation))
