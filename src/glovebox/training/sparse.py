"""Sparse gradients: that of an embedding is zero outside the rows that a batch looked up."""

from typing import NamedTuple

from glovebox.core.autodiff import full
from glovebox.core.graph import Constant, Node
from glovebox.core.secret import Secret, node_of, type_of
from glovebox.core.types import INT64
from glovebox.ops.select import where
from glovebox.ops.shape import concatenate
from glovebox.primitives.index import ScatterAdd, gather, scatter_add
from glovebox.primitives.order import Sort
from glovebox.primitives.shape import Broadcast


class SparseGradient(NamedTuple):
    """Zeros, with `values[i]` added to row `ids[i]`. An id may occur several times."""

    values: Secret
    ids: Secret

    def coalesced(self) -> "SparseGradient":
        """With each row's whole gradient in one place and zeros at its repeats, fit to square."""
        ids, values = Sort(0)(self.ids, self.ids), Sort(0)(self.values, self.ids)
        is_first = concatenate([[True], ids[1:] != ids[:-1]])
        runs = is_first.cumsum() - 1
        totals = scatter_add(full(type_of(self.values), 0), runs, values)
        return SparseGradient(gather(totals, where(is_first, runs, -1)), ids)


def as_sparse(gradient: Secret) -> SparseGradient | None:
    """None unless the gradient comes from lookups alone."""
    node, ids, values = node_of(gradient), [], []
    while isinstance(node.op, ScatterAdd):
        node, chosen, rows = node.inputs
        ids.append(Secret(chosen).reshape(chosen.type.size).astype(INT64))
        values.append(Secret(rows).reshape(chosen.type.size, *gradient.shape[1:]))
    if not (ids and is_zeros(node)):
        return None
    return SparseGradient(concatenate(values), concatenate(ids))


def is_zeros(node: Node) -> bool:
    base = node.inputs[0].op if isinstance(node.op, Broadcast) else node.op
    return isinstance(base, Constant) and not base.value.any()
