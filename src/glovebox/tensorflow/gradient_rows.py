"""An embedding's gradient from a traced tape, as the rows that were looked up."""

from typing import Any

import numpy as np
import tensorflow as tf

from glovebox.core.secret import Secret, as_secret
from glovebox.tensorflow.gradient_paths import MARKER, gradient_calls
from glovebox.training.sparse import SparseGradient, as_sparse

_TOKENS = (b"rows", b"coalesced rows")


def as_rows(gradient: Any, coalesce: bool) -> Any:
    """While tracing: IndexedSlices, if a tape gave this gradient for lookups alone."""
    if not tf.is_symbolic_tensor(gradient):
        return gradient
    call = gradient_calls(gradient.graph).get(gradient.op)
    if call is None or not call.sparse[gradient.value_index]:
        return gradient
    values, ids = tf.raw_ops.PyFuncStateless(
        input=[gradient], token=_TOKENS[coalesce], Tout=[gradient.dtype, tf.int64]
    )
    values.set_shape([None, *gradient.shape[1:]])
    ids.set_shape([None])
    return tf.IndexedSlices(values, ids, tf.constant(tuple(gradient.shape), tf.int64))


def asks_for_rows(op: Any) -> bool:
    return bool(op.type == MARKER and op.get_attr("token") in _TOKENS)


def rows_of(op: Any, gradient: Secret) -> SparseGradient:
    if (sparse := as_sparse(gradient)) is None:
        return SparseGradient(gradient, as_secret(np.arange(len(gradient))))
    return sparse.coalesced() if op.get_attr("token") == _TOKENS[True] else sparse
