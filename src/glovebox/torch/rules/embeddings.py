"""Embeddings. An id out of range gives a row of NaN, since an error would tell the host of it."""

import math
from typing import Any

import torch

from glovebox.core.autodiff import full
from glovebox.core.secret import Secret, with_gradient
from glovebox.core.types import TensorType
from glovebox.ops import elementwise, reduce
from glovebox.ops.codes import check_lookup
from glovebox.ops.select import where
from glovebox.primitives.index import gather, scatter_add
from glovebox.torch.rules.indexing import marked
from glovebox.torch.rules.registry import aten, composite, rule

_SUM, _MEAN, _MAX = range(3)  # The modes of a bag.


def _counts(ids: Secret, table: TensorType) -> Secret:
    """[rows, 1]: how often each row is looked up."""
    zeros = full(TensorType((table.shape[0], 1), table.dtype), 0)
    return scatter_add(zeros, ids, full(TensorType((*ids.shape, 1), table.dtype), 1))


def _add_gradient(total: Secret, g: Secret, ids: Secret, padding: int, by_count: bool) -> Secret:
    """It ends in one scatter, which is how a private run knows a lookup."""
    if by_count:
        counts = gather(_counts(ids, TensorType(total.shape, total.dtype)), ids)
        g = g / elementwise.maximum(counts, 1)
    return scatter_add(total, ids if padding < 0 else where(ids == padding, -1, ids), g)


@rule(aten.embedding.default)
def embedding(table: Secret, ids: Secret, padding: int, by_count: bool, sparse: bool) -> Secret:
    if table.ndim != 2:
        raise RuntimeError("'weight' must be 2-D")
    if ids.dtype.kind != "i":
        raise RuntimeError(f"the indices must be integers, not {ids.dtype}. Convert with .long()")
    check_lookup(ids, len(table))
    inside = (ids >= 0) & (ids < len(table))
    rows = marked(gather(table, ids), inside[..., None])

    def gradient(g: Secret, table: Secret, ids: Secret) -> list[Any]:
        return [lambda total: _add_gradient(total, g, ids, padding, by_count), None]

    return with_gradient(rows, gradient, (table, ids))


@rule(aten.embedding_dense_backward.default)
def embedding_dense_backward(
    g: Secret, ids: Secret, rows: int, padding: int, by_count: bool
) -> Secret:
    zeros = full(TensorType((rows, g.shape[-1]), g.dtype), 0)
    return _add_gradient(zeros, g, ids, padding, by_count)


@composite(aten.embedding_backward.default)
def embedding_backward(
    g: torch.Tensor, ids: torch.Tensor, rows: int, padding: int, by_count: bool, sparse: bool
) -> Any:
    """Dense even with `sparse=True`: which rows were looked up is secret."""
    return aten.embedding_dense_backward(g, ids, rows, padding, by_count)


@rule(aten.embedding_renorm_.default)
def renormalize(table: Secret, ids: Secret, max_norm: float, order: float) -> Secret:
    """Shrink the rows that are looked up to a norm of at most `max_norm`."""
    sizes = elementwise.abs(table)
    if order == math.inf:
        norms = reduce.max(sizes, 1, keepdims=True)
    else:
        norms = reduce.sum(sizes**order, 1, keepdims=True) ** (1 / order)
    used = _counts(ids, TensorType(table.shape, table.dtype)) > 0
    return where(used & (norms > max_norm), table * (max_norm / (norms + 1e-7)), table)


@composite(aten.embedding_bag.default, aten.embedding_bag.padding_idx)
def embedding_bag(
    table: torch.Tensor,
    ids: torch.Tensor,
    offsets: torch.Tensor,
    by_count: bool = False,
    mode: int = _SUM,
    sparse: bool = False,
    weights: torch.Tensor | None = None,
    include_last_offset: bool = False,
    padding: int | None = None,
) -> tuple[torch.Tensor, ...]:
    """The other three results serve only PyTorch's own backward kernel, and are empty."""
    padding = -1 if padding is None else padding % len(table)
    rows = torch.embedding(table, ids, padding, by_count)
    if weights is not None:
        rows = rows * weights[:, None]
    count = len(offsets) - include_last_offset
    starts = ids.new_zeros(len(ids) + 1).index_add(0, offsets, ids.new_ones(len(offsets)))
    # One bag more takes the padding, and whatever lies past the last offset.
    bags = (starts[:-1].cumsum(0) - 1).masked_fill(ids == padding, count)
    pooled = table.new_zeros(count + 1, table.shape[1])
    if mode == _MAX:
        places = bags[:, None].expand_as(rows)
        pooled = pooled.scatter_reduce(0, places, rows, "amax", include_self=False)
    else:
        pooled = pooled.index_add(0, bags, rows)
    if mode == _MEAN:
        sizes = table.new_zeros(count + 1).index_add(0, bags, table.new_ones(len(ids)))
        pooled = pooled / sizes.clamp(min=1)[:, None]
    return pooled[:count], *(ids.new_empty(0) for _ in range(3))
