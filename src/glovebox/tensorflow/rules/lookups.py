"""Rules for lookup tables, crosses and counts: the ops of Keras's categorical layers."""

import functools
import math
from typing import Any

import numpy as np
import tensorflow as tf

from glovebox.core.autodiff import full
from glovebox.core.secret import Secret, as_secret, constant
from glovebox.core.types import BOOL, INT32, INT64, Array, TensorType
from glovebox.errors import UnsupportedError
from glovebox.ops.codes import check_lookup
from glovebox.ops.index import one_hot
from glovebox.ops.origins import ColumnError
from glovebox.ops.select import where
from glovebox.ops.shape import broadcast_to, expand_dims
from glovebox.ops.vocabulary import look_up
from glovebox.primitives.index import gather, offset_ids, scatter_add
from glovebox.tensorflow import fingerprints
from glovebox.tensorflow.lookup_layers import as_numbers, read_mark, require_marked
from glovebox.tensorflow.rules.registry import RuleContext, rule, static
from glovebox.tensorflow.text import Text, as_text, strings

# Up to this many indices in a row are counted by comparing each with every bin.
_FEW_INDICES = 8


@rule("DebugIdentity")
def _marked(context: RuleContext, x: Any) -> Any:
    return read_mark(context.attr("tensor_name"), x)


@rule("LookupTableFindV2")
def _find(context: RuleContext, table: Any, keys: Any, default: Any) -> Any:
    """The table is read now, so a step keeps the entries that it was recorded with."""
    key_type, value_type = context.attr("Tin"), context.attr("Tout")
    if not isinstance(default, np.ndarray) or default.ndim:
        raise UnsupportedError("a default that is not one constant")
    try:
        with tf.init_scope():
            entries = tf.raw_ops.LookupTableExportV2(
                table_handle=table, Tkeys=key_type, Tvalues=value_type
            )
    except tf.errors.OpError:
        raise ColumnError(
            "it has no vocabulary. Give it one, or call net.adapt(layer, column) first"
        ) from None
    known, values, names = entries[0].numpy(), entries[1].numpy(), None
    default = default.item()
    if value_type == tf.string:
        names = strings([default, *values])
        values, default = np.arange(1, len(names), dtype=INT32), 0
    if key_type == tf.string:
        found = as_text(keys).look_up(known, values, default)
    else:
        require_marked(context.op.inputs[1], keys)
        found = look_up(known, values, as_numbers(as_secret(keys)), default)
    return found if names is None else Text(found, names)


@rule("LookupTableSizeV2")
def _table_size(context: RuleContext, table: Any) -> Array:
    with tf.init_scope():
        return np.asarray(tf.raw_ops.LookupTableSizeV2(table_handle=table))


@rule("SparseCross")
def _cross(context: RuleContext, *columns: Any) -> list[Any]:
    if context.attr("N") or not context.attr("hashed_output"):
        raise UnsupportedError("sparse inputs, or without hashing")
    if any(column.shape[1:] != (1,) for column in columns):
        raise UnsupportedError("several values in a row")
    words = map(_fingerprint, columns, context.attr("dense_types"))
    word = functools.reduce(fingerprints.joined, words, constant(context.attr("hash_key")))
    buckets = fingerprints.bucket(word, context.attr("num_buckets") or 2**63 - 1)
    rows = len(buckets)
    return [np.indices((rows, 1)).reshape(2, -1).T, buckets[:, 0], np.array([rows, 1])]


def _fingerprint(column: Any, dtype: Any) -> Secret:
    """A cross takes an integer as it is."""
    if dtype != tf.string and not isinstance(column, Text):
        return as_numbers(as_secret(column)).astype(INT64)
    text = as_text(column)
    if text.names is None:
        return fingerprints.of_decimal(text.numbers)
    with tf.init_scope():
        words = tf.fingerprint(tf.constant(text.names)).numpy().view("<i8")[:, 0]
    return gather(constant(words), text.numbers)


@rule("SparseToDense")
def _to_dense(context: RuleContext, indices: Any, shape: Any, values: Any, default: Any) -> Secret:
    shape = static(shape)
    if not np.array_equal(static(indices), np.indices(shape).reshape(len(shape), -1).T):
        raise UnsupportedError("entries that are left out")
    return broadcast_to(values, math.prod(shape)).reshape(shape)


@rule("DenseBincount")
def _bincount(context: RuleContext, ids: Any, size: Any, weights: Any) -> Secret:
    ids = as_secret(ids)
    bins = _fixed_length(context.op.inputs[1]) if isinstance(size, Secret) else static(size)
    if bins is None:
        raise UnsupportedError("a length that depends on data (give equal minlength and maxlength)")
    check_lookup(ids, bins, "bins")
    if ids.shape[-1] <= _FEW_INDICES:
        hits = one_hot(ids, bins, dtype=context.dtype)
        counts = (where(hits, expand_dims(weights, -1), 0) if weights.size else hits).sum(-2)
    else:
        rows = ids.reshape(-1, ids.shape[-1])
        each = as_secret(weights if weights.size else np.ones((), context.dtype))
        zeros = full(TensorType((len(rows) * bins,), each.dtype), 0)
        each = broadcast_to(each, ids.shape).reshape(rows.shape)
        flat = scatter_add(zeros, as_secret(offset_ids(rows, bins)), each)
        counts = flat.reshape(*ids.shape[:-1], bins)
    return counts.astype(BOOL) if context.attr("binary_output") else counts


def _fixed_length(size: Any) -> int | None:
    """The length that tf.math.bincount writes as min(n, max(n, the largest index + 1))."""
    if size.op.type != "Minimum" or (inner := size.op.inputs[1].op).type != "Maximum":
        return None
    most, least = (tf.get_static_value(op.inputs[0]) for op in (size.op, inner))
    return int(most) if most is not None and most == least else None
