"""Lets Keras's lookup and hashing layers be traced on codes and integers.

A category column enters a model as its codes, but these layers must see what the codes stand for.
So while a model is traced, their inputs and outputs pass through a mark: an identity op with a
note, on which the replay acts. A StringLookup needs none on its input, which it casts to strings.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from glovebox.core.graph import Node
from glovebox.core.secret import Secret, constant
from glovebox.core.types import INT64
from glovebox.ops.elementwise import isnan
from glovebox.ops.origins import ColumnError, Origin, by_name, origins, with_origin, with_sources
from glovebox.ops.select import where
from glovebox.ops.vocabulary import whole_number
from glovebox.primitives.index import gather
from glovebox.primitives.select import Cast
from glovebox.tensorflow import lookup_internals
from glovebox.tensorflow.internals import all_layers
from glovebox.tensorflow.patching import patched
from glovebox.tensorflow.text import as_text, is_decimal

LOOKUPS = (keras.layers.IntegerLookup, keras.layers.StringLookup)
HASHES = (keras.layers.Hashing, keras.layers.HashedCrossing)
# The index of a value that has none. Unlike -1, it is no row of a table when counted from the end.
NO_INDEX = -(2**31)
# The integer of a missing cell, as TensorFlow casts NaN on x86.
_GAP = -(2**63)
# The notes of a mark. That of a layer's indices ends in their number.
_NUMBERS, _NUMBERS_OR_NAMES, _INDICES = "glovebox numbers", "glovebox any", "glovebox indices "


def declares_inputs(model: Any) -> bool:
    """Whether `model.inputs` gives the dtypes that it casts its inputs to."""
    return isinstance(model, keras.Function | keras.Sequential) and hasattr(model, "inputs")


def vocabularies(layers: list[Any]) -> list[Any]:
    """The tables of the lookup layers. `adapt` and `set_vocabulary` put new ones in their place."""
    return [layer.lookup_table for layer in layers if isinstance(layer, LOOKUPS)]


@contextlib.contextmanager
def on_codes(model: Any) -> Iterator[None]:
    """While tracing `model`: mark its lookups, and have them give dense tensors."""
    with contextlib.ExitStack() as stack:
        for layer in all_layers(model):
            if isinstance(layer, (*LOOKUPS, *HASHES, keras.layers.CategoryEncoding)):
                stack.enter_context(patched(layer, "sparse", False))
            if isinstance(layer, LOOKUPS + HASHES):
                call = _marking(layer, layer.call, declares_inputs(model))
                stack.enter_context(patched(layer, "call", call))
            if isinstance(layer, keras.utils.FeatureSpace):
                select = functools.partial(_features_of, layer)
                stack.enter_context(lookup_internals.selecting_features(layer, select))
            if isinstance(layer, keras.Sequential) and any(
                isinstance(part, keras.utils.FeatureSpace) for part in layer.layers
            ):
                # A FeatureSpace cannot tell its output's shape, so the model is built by a trace.
                traced = functools.partial(keras.Operation.compute_output_spec, layer)
                stack.enter_context(patched(layer, "compute_output_spec", traced))
        yield


def _features_of(space: Any, columns: dict[str, Any]) -> dict[str, Any]:
    if missing := [name for name in space.features if name not in columns]:
        raise ValueError(f"FeatureSpace {space.name!r} needs the column {missing[0]!r}")
    return {
        name: tf.cast(columns[name], tf.string)
        if feature.dtype == "string" and tf.is_tensor(columns[name])
        else columns[name]
        for name, feature in space.features.items()
    }


def _marking(layer: Any, call: Callable[..., Any], typed: bool) -> Callable[..., Any]:
    """Where the model does not declare its dtypes, a hashing layer takes names as they are."""
    is_lookup = isinstance(layer, LOOKUPS)
    inverts = is_lookup and layer.invert
    takes_strings = isinstance(layer, keras.layers.StringLookup) or isinstance(
        getattr(layer, "mask_value", None), str | bytes
    )

    def marked_input(x: Any) -> Any:
        if not isinstance(x, tf.Tensor) or x.dtype == tf.string or inverts:
            return x
        if takes_strings:
            return tf.cast(x, tf.string)
        note = _NUMBERS if is_lookup or typed or x.dtype.is_floating else _NUMBERS_OR_NAMES
        return _mark(tf.cast(x, tf.int64) if x.dtype.is_integer else x, note)

    @functools.wraps(call)
    def marked(inputs: Any, *args: Any, **kwargs: Any) -> Any:
        outputs = call(tf.nest.map_structure(marked_input, inputs), *args, **kwargs)
        if layer.output_mode != "int" or inverts or not isinstance(outputs, tf.Tensor):
            return outputs
        if is_lookup and not layer.num_oov_indices:
            outputs = tf.where(outputs < 0, tf.constant(NO_INDEX, outputs.dtype), outputs)
        with tf.init_scope():
            count = layer.vocabulary_size() if is_lookup else layer.num_bins
        return _mark(outputs, f"{_INDICES}{count}")

    return marked


def _mark(tensor: Any, note: str) -> Any:
    return tf.raw_ops.DebugIdentity(input=tensor, tensor_name=note)


def read_mark(note: str, x: Any) -> Any:
    """What a marked value is in a replay: a Secret, or a Text."""
    if note.startswith(_INDICES):
        count = int(note.removeprefix(_INDICES))
        return with_origin(x, Origin(range=(0, count - 1)), count)
    if note == _NUMBERS_OR_NAMES:
        names = (name for origin in origins(x) for name in origin.names or ())
        if not all(is_decimal(name.encode()) for name in names if name):
            return as_text(x)
    return as_numbers(x) if note in (_NUMBERS, _NUMBERS_OR_NAMES) else x


def as_numbers(x: Secret) -> Secret:
    """For a lookup: category codes as the numbers that they are named by, and gaps as no number."""
    if not any(origin.is_codes for origin in origins(x)):
        return with_gaps(x)
    codes, origin = by_name(x)
    numbers = (_GAP, *named_numbers(origin))
    found = gather(constant(numbers, INT64), codes + 1)
    return with_origin(found, Origin(origin.column, values=numbers))


def require_marked(tensor: Any, x: Any) -> None:
    """Refuse codes that a layer without marks compares with its mask token, or divides."""
    if not isinstance(x, Secret) or not any(origin.is_codes for origin in origins(x)):
        return
    if any(op.type in ("Equal", "FloorMod") for op in tensor.consumers()):
        raise ColumnError(
            "a lookup or hashing layer that is called from a plain function would take category "
            "codes for its mask token or its buckets. Make it a layer of the model, or give the "
            "layer itself to gb.tensorflow.function"
        )


def named_numbers(origin: Origin) -> list[int]:
    """The whole number that each category's name is. Raises ColumnError if one is not."""
    numbers = []
    for name in origin.public_names():
        if (number := whole_number(name) if name else _GAP) is None:
            raise ColumnError(
                f"{origin.title} has the category {name!r}, where the model takes whole numbers. "
                'Use keras.Input(dtype="string") and StringLookup. To look up the codes '
                "themselves, add 0 to the column"
            )
        numbers.append(number)
    return numbers


def with_gaps(x: Secret) -> Secret:
    """`x`, but the least integer where it was cast from NaN, which the enclave casts to 0."""
    if x.dtype.kind == "f":
        filled = where(isnan(x), float(_GAP), x)
    else:
        filled = with_sources(x, _truncates, _truncated)
    first, *others = origins(x)
    return filled if others or filled is x else with_origin(filled, first)


def _truncates(node: Node) -> bool:
    kinds = [part.type.dtype.kind for part in (*node.inputs, node)]
    return isinstance(node.op, Cast) and kinds == ["f", "i"]


def _truncated(cast: Node) -> Secret:
    return where(isnan(Secret(cast.inputs[0])), int(np.iinfo(cast.type.dtype).min), Secret(cast))
