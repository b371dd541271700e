"""Rules for strings. TensorFlow itself computes an op on every public name, and a code picks."""

import math
from typing import Any

import numpy as np
import tensorflow as tf

from glovebox.core.secret import Secret, constant
from glovebox.core.types import INT32, Array
from glovebox.errors import ShapeError, UnsupportedError
from glovebox.ops.elementwise import equal
from glovebox.ops.origins import ColumnError, origins
from glovebox.ops.vocabulary import MAX_TABULATED, look_up, public_values
from glovebox.primitives.index import gather
from glovebox.tensorflow import fingerprints
from glovebox.tensorflow.folding import fold
from glovebox.tensorflow.lookup_layers import NO_INDEX, require_marked, with_gaps
from glovebox.tensorflow.rules.registry import RULES, RuleContext, rule
from glovebox.tensorflow.text import UNSEEN_NAME, Text, as_text, on_common_names, strings

# Ops whose usual rules serve for strings too, given their numbers.
_MOVES = {
    *("BroadcastTo", "ConcatV2", "EnsureShape", "ExpandDims", "Fill", "GatherNd", "GatherV2"),
    *("Identity", "Pack", "PadV2", "Rank", "Reshape", "ReverseV2", "Select", "SelectV2", "Shape"),
    *("ShapeN", "Size", "Slice", "Split", "SplitV", "Squeeze", "StopGradient", "StridedSlice"),
    *("Tile", "Transpose", "Unpack"),
}


def rule_for(op: Any, inputs: list[Any]) -> Any:
    """The op's rule, or the one that stands in for it where it is applied to secret strings."""
    usual = RULES[op.type]
    if (
        op.type.startswith("LookupTable")
        or op.type == "SparseCross"
        or usual.__module__ == __name__
    ):
        return usual
    if any(isinstance(value, Text) for value in inputs):
        return _on_strings
    has_strings = any(tensor.dtype == tf.string for tensor in (*op.inputs, *op.outputs))
    return _on_strings if has_strings and any(isinstance(x, Secret) for x in inputs) else usual


def _on_strings(context: RuleContext, *inputs: Any) -> Any:
    op = context.op
    if op.type == "Cast":
        # Hashing layers pass names on in tensors of integers, and cast those.
        return as_text(inputs[0])
    if op.type in ("Add", "AddV2"):
        return _tabulated(context, *inputs)
    if op.type in ("Equal", "NotEqual"):
        same = _equal(*inputs)
        return same if op.type == "Equal" else ~same
    if op.type not in _MOVES:
        raise UnsupportedError("strings")
    places = _string_places(op, inputs)
    texts = [as_text(inputs[place]) for place in places]
    numbers, names = on_common_names(texts) if texts[1:] else ([texts[0].numbers], texts[0].names)
    given = dict(zip(places, numbers, strict=True))
    results = RULES[op.type](context, *[given.get(p, value) for p, value in enumerate(inputs)])
    moved = results if isinstance(results, list) else [results]
    return [Text(y, names) if isinstance(y, Secret) else y for y in moved]


def _string_places(op: Any, inputs: Any) -> list[int]:
    pairs = enumerate(zip(inputs, op.inputs, strict=True))
    return [p for p, (x, tensor) in pairs if isinstance(x, Text) or tensor.dtype == tf.string]


def _equal(a: Any, b: Any) -> Secret:
    if any(isinstance(x, np.ndarray) and x.dtype.kind not in "OS" for x in (a, b)):
        raise ColumnError("it compares category names with a number. Give a name, as a string")
    first, second = sorted(map(as_text, (a, b)), key=lambda text: text.names is None)
    if first.names is None:
        return equal(first.numbers, second.numbers)
    names = np.unique(first.names)
    codes = np.arange(len(names), dtype=INT32)
    return equal(first.look_up(names, codes, -1), second.look_up(names, codes, -1))


@rule("AsString")
def _as_string(context: RuleContext, x: Any) -> Text:
    if context.attr("width") > 0 or not (isinstance(x, Text) or x.dtype.kind == "i"):
        raise UnsupportedError("floats, booleans or padding")
    require_marked(context.op.inputs[0], x)
    return x if isinstance(x, Text) else as_text(with_gaps(x))


@rule("StringToHashBucketFast")
def _farm_hash(context: RuleContext, text: Text) -> Any:
    if text.names is not None:
        return _tabulated(context, text)
    return fingerprints.bucket(fingerprints.of_decimal(text.numbers), context.attr("num_buckets"))


@rule("StringToHashBucket", "StringToHashBucketStrong")
def _other_hash(context: RuleContext, text: Text) -> Any:
    """A number outside its declared range gets no bucket."""
    if text.names is not None:
        return _tabulated(context, text)
    sources = origins(text.numbers)
    if (values := public_values(sources)) is None:
        raise ColumnError(
            f"a salted hash is computed ahead for every possible value, and {sources[0].title} has "
            f"no declared range of at most {MAX_TABULATED:,} whole numbers. Leave out salt, or ask "
            "the owner to seal the table with --range or --schema"
        )
    (buckets,) = fold(context.op, [values.astype("S").astype(object)])
    return look_up(values, buckets, text.numbers, NO_INDEX)


@rule("StringToNumber")
def _to_number(context: RuleContext, text: Text) -> Secret:
    """A missing or unseen cell gives what a missing number would."""
    if text.names is None:
        return text.numbers
    names = text.names
    gaps = np.isin(names, strings([b"", UNSEEN_NAME]))
    try:
        (numbers,) = fold(context.op, [np.where(gaps, strings([b"0"]), names)])
    except ShapeError as error:
        raise ColumnError(f"a category's name is not a number ({error})") from None
    gap = np.nan if numbers.dtype.kind == "f" else np.iinfo(numbers.dtype).min
    return gather(constant(np.where(gaps, gap, numbers)), text.numbers)


@rule("RegexFullMatch", "RegexReplace", "StaticRegexFullMatch", "StaticRegexReplace")
@rule("StringJoin", "StringLength", "StringLower", "StringStrip", "StringUpper", "Substr")
def _tabulated(context: RuleContext, *inputs: Any) -> Any:
    """An elementwise op, computed for every combination of its operands' names."""
    op = context.op
    places = [
        p for p in _string_places(op, inputs) if isinstance(inputs[p], Text) or inputs[p].ndim
    ]
    others = (value for place, value in enumerate(inputs) if place not in places)
    if not all(isinstance(value, np.ndarray) and not value.ndim for value in others):
        raise UnsupportedError("an argument that is not one constant")
    texts = [as_text(inputs[place]) for place in places]
    names = [text.names for text in texts if text.names is not None]
    if len(names) < len(texts) or math.prod(map(len, names)) > MAX_TABULATED:
        raise UnsupportedError(
            f"the text of a number, or over {MAX_TABULATED:,} combinations of category names"
        )
    grid = dict(zip(places, map(np.ravel, np.meshgrid(*names, indexing="ij")), strict=True))
    results: Array = fold(op, [grid.get(p, value) for p, value in enumerate(inputs)])[0]
    codes = texts[0].numbers
    for text, own in zip(texts[1:], names[1:], strict=True):
        codes = codes * len(own) + text.numbers
    return Text(codes, results) if results.dtype == object else gather(constant(results), codes)
