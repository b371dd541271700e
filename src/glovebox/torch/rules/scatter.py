"""Writing by index. If a secret index is out of range, the whole result is marked."""

import math
from collections.abc import Sequence
from typing import Any

from glovebox.core.secret import Secret
from glovebox.core.types import BOOL, INT64, Shape, broadcast_shapes, require
from glovebox.ops import reduce
from glovebox.ops.shape import moveaxis
from glovebox.primitives import elementwise as primitives
from glovebox.primitives.index import gather, scatter_add
from glovebox.primitives.order import Sort
from glovebox.primitives.select import mask
from glovebox.primitives.shape import broadcast_to, concatenate
from glovebox.torch.rules.elementwise import scaled
from glovebox.torch.rules.indexing import (
    check_fit,
    check_mask,
    checked,
    flat_index,
    has_mask,
    is_one_for_each_lane,
    lookup,
    marked,
    padded,
    without_masks,
)
from glovebox.torch.rules.operands import (
    Operand,
    cast,
    choose,
    full,
    positions,
    resized,
    with_axis,
)
from glovebox.torch.rules.registry import aten, overload, rule

_COMBINERS = {"prod": primitives.multiply, "amax": primitives.maximum, "amin": primitives.minimum}


def _counts(table: Secret, ids: Secret) -> Secret:
    """How often each row is named, ready to broadcast against the table."""
    counts = scatter_add(full(table.shape[:1], 0, INT64), ids, full(ids.shape, 1, INT64))
    return padded(counts, table.ndim)


def _merged(table: Secret, ids: Secret, rows: Secret, how: str) -> Secret:
    """For each row of the table that is named, the last of its updates, or all of them combined."""
    rows, ids = Sort(0)(rows, ids), Sort(0)(ids, ids)
    reach = 1
    while how in _COMBINERS and reach < len(ids):
        same = padded(ids[reach:] == ids[:-reach], rows.ndim)
        later = choose(same, _COMBINERS[how](rows[:-reach], rows[reach:]), rows[reach:])
        rows, reach = concatenate([rows[:reach], later]), 2 * reach
    is_last = concatenate([ids[:-1] != ids[1:], full((1,), True, BOOL)])
    places = positions(ids.shape, 0)
    last = scatter_add(full(table.shape[:1], 0, INT64), choose(is_last, ids, -1), places)
    return gather(rows, last)


def _written(table: Secret, ids: Secret, rows: Secret, how: str, include_self: bool) -> Secret:
    if how in ("sum", "mean"):
        counts = _counts(table, ids)
        total = scatter_add(table if include_self else mask(table, counts == 0), ids, rows)
        if how == "sum":
            return total
        divisor = cast(primitives.maximum(counts + int(include_self), cast(1, INT64)), table.dtype)
        return total / divisor if table.dtype.kind == "f" else total // divisor
    require(how == "last" or how in _COMBINERS, f"there is no reduction named {how!r}")
    merged = _merged(table, ids, rows, how)
    if how != "last" and include_self:
        merged = _COMBINERS[how](table, merged)
    return choose(_counts(table, ids) > 0, merged, table)


def _write(
    table: Secret, ids: Secret, valid: Secret, rows: Secret, how: str, include_self: bool = True
) -> Secret:
    """`table`, with `rows` put at `ids`. `how` is "last", or the name of a reduction."""
    require(rows.dtype == table.dtype, f"the source must be {table.dtype}, not {rows.dtype}")
    if not ids.size:
        return table
    rows = rows.reshape((ids.size, *table.shape[1:]))
    return marked(
        _written(table, ids.reshape(ids.size), rows, how, include_self), reduce.all(valid)
    )


@rule(aten.scatter_reduce.two)
def _scatter_reduce(
    x: Secret, dim: int, index: Secret, source: Operand, how: str, *, include_self: bool = True
) -> Secret:
    if not index.size:
        return x
    table, axis = with_axis(x, dim)
    ids, valid = checked(index, table.shape[axis])
    ids = padded(ids, 1)
    check_fit(ids, table.shape, axis)
    source = padded(source, 1) if isinstance(source, Secret) else full(ids.shape, source, x.dtype)
    check_fit(ids, source.shape)
    source = source[tuple(map(slice, ids.shape))]
    if is_one_for_each_lane(ids, table.shape, axis) and how in ("last", "sum") and include_self:
        require(source.dtype == x.dtype, f"the source must be {x.dtype}, not {source.dtype}")
        hits = ids == positions(table.shape, axis)
        found = choose(hits, source if how == "last" else table + source, table)
        return marked(found, reduce.all(valid)).reshape(x.shape)
    ids = flat_index(table.shape, axis, ids)
    return _write(x.reshape(x.size), ids, valid, source, how, include_self).reshape(x.shape)


@rule(aten.scatter.src, aten.scatter.value, aten.scatter.reduce, aten.scatter.value_reduce)
def _scatter(x: Secret, dim: int, index: Secret, source: Operand, reduce: str = "last") -> Secret:
    how = {"add": "sum", "multiply": "prod"}.get(reduce, reduce)
    return _scatter_reduce(x, dim, index, source, how)


@rule(aten.scatter_add.default)
def _scatter_add(x: Secret, dim: int, index: Secret, source: Secret) -> Secret:
    return _scatter_reduce(x, dim, index, source, "sum")


@rule(aten.index_reduce.default)
def _index_reduce(
    x: Secret, dim: int, index: Secret, source: Secret, how: str, *, include_self: bool = True
) -> Secret:
    require(index.ndim <= 1, "the index must be a vector")
    whole, axis = with_axis(x, dim)
    source, expected = padded(source, 1), resized(whole.shape, axis, index.size)
    require(source.shape == expected, f"the source's shape must be {expected}, not {source.shape}")
    table, rows = moveaxis(whole, axis, 0), moveaxis(source, axis, 0)
    found = _write(table, *checked(index, len(table)), rows, how, include_self)
    return moveaxis(found, 0, axis).reshape(x.shape)


@rule(aten.index_add.default)
def _index_add(x: Secret, dim: int, index: Secret, source: Secret, *, alpha: float = 1) -> Secret:
    return _index_reduce(x, dim, index, scaled(source, alpha), "sum")


@rule(aten.index_copy.default)
def _index_copy(x: Secret, dim: int, index: Secret, source: Secret) -> Secret:
    return _index_reduce(x, dim, index, source, "last")


@rule(aten.index_fill.int_Scalar, aten.index_fill.int_Tensor)
def _index_fill(x: Secret, dim: int, index: Secret, value: Operand) -> Secret:
    whole, axis = with_axis(x, dim)
    return _index_put(whole, [*[None] * axis, index], cast(value, x.dtype)).reshape(x.shape)


@rule(aten.put.default)
def _put(x: Secret, index: Secret, source: Secret, accumulate: bool = False) -> Secret:
    require(index.size == source.size, "the index and the source need as many elements")
    ids, valid = checked(index, x.size, wraps=True)
    found = _write(x.reshape(x.size), ids, valid, source, "sum" if accumulate else "last")
    return found.reshape(x.shape)


def _spread(values: Secret, shape: Shape) -> Secret:
    """As in an assignment, the values may have extra axes of size 1 in front."""
    while values.ndim > len(shape) and values.shape[0] == 1:
        values = values.reshape(values.shape[1:])
    return broadcast_to(values, shape)


@rule(aten.index_put.default, overload("_index_put_impl"), overload("_unsafe_index_put"))
def _index_put(
    x: Secret,
    indices: Sequence[Secret | None],
    values: Secret,
    accumulate: bool = False,
    unsafe: bool = False,
) -> Secret:
    values = cast(values, x.dtype) if values.size == 1 else values
    require(values.dtype == x.dtype, f"the values must be {x.dtype}, not {values.dtype}")
    (axis, first), *others = [pair for pair in enumerate(indices) if pair[1] is not None]
    if first is not None and has_mask(indices) and not others:
        after = x.ndim - axis - first.ndim
        if math.prod(values.shape[: max(values.ndim - after, 0)]) == 1:  # The same for each place.
            check_mask(first, x.shape, axis)
            values = _spread(values, x.shape[x.ndim - after :])
            return choose(
                padded(first, first.ndim + after), x + values if accumulate else values, x
            )
    found = lookup(x, without_masks(x, indices))
    places, rest = found.result_axes, found.table.shape[1:]
    values = _spread(values, (*rest[: places.start], *found.ids.shape, *rest[places.start :]))
    rows = moveaxis(values, places, range(len(places)))
    table = _write(found.table, found.ids, found.valid, rows, "sum" if accumulate else "last")
    front = table.reshape((*[x.shape[axis] for axis in found.axes], *rest))
    return moveaxis(front, range(len(found.axes)), found.axes)


def _ranks(condition: Secret) -> Secret:
    """For each true entry, how many true ones precede it. The others get -1."""
    return choose(condition, reduce.cumsum(condition).reshape(condition.shape) - 1, -1)


@rule(aten.masked_scatter.default)
def _masked_scatter(x: Secret, condition: Secret, source: Secret) -> Secret:
    require(source.dtype == x.dtype, f"the source must be {x.dtype}, not {source.dtype}")
    condition = broadcast_to(condition, broadcast_shapes(x.shape, condition.shape))
    found = choose(condition, gather(source.reshape(source.size), _ranks(condition)), x)
    return marked(found, condition.sum() <= source.size)


@rule(aten.masked_scatter_backward.default)
def _masked_scatter_backward(g: Secret, condition: Secret, shape: Sequence[int]) -> Secret:
    zeros = full((math.prod(shape),), 0, g.dtype)
    return scatter_add(zeros, _ranks(broadcast_to(condition, g.shape)), g).reshape(tuple(shape))


@rule(aten.max_unpool2d.default, aten.max_unpool3d.default)
def _max_unpool(x: Secret, indices: Secret, size: Sequence[int], *window: Any) -> Secret:
    require(indices.shape == x.shape, f"the indices' shape must be {x.shape}, not {indices.shape}")
    planes = x.shape[: -len(size)]
    values, ids = (
        part.reshape((*planes, math.prod(x.shape[-len(size) :]))) for part in (x, indices)
    )
    zeros = full((*planes, math.prod(size)), 0, x.dtype)
    return _scatter(zeros, -1, ids, values).reshape((*planes, *size))
