"""What to write in place of each kind of thing that the enclave cannot run."""

import re
from collections.abc import Collection

_VALUES = "Its size depends on values, and sizes are public."
_SIZE = (
    f"{_VALUES} Take the largest size that can occur, and mask the rest, as with "
    "tf.sequence_mask(lengths, maxlen)."
)
_COMPLEX = (
    "The enclave has no complex numbers. Keep the real and imaginary parts apart, and write a "
    "Fourier transform as products with constant matrices."
)
_PYTHON = (
    "The enclave runs no Python. Write what tf.py_function or tf.numpy_function calls with "
    "keras.ops or TensorFlow's ops."
)
_TEXT = (
    "Text does not enter the enclave. Have the owner seal token ids as integer columns, or the "
    "text as a category column, and give those to an Embedding."
)

# By the class of the layer that the problem is in.
BY_LAYER = {"TextVectorization": _TEXT}

# By a function of TensorFlow's or Keras's that made the op. Several of them emit the same ops.
_BY_FUNCTION = {
    "boolean_mask": f"{_VALUES} In place of tf.boolean_mask or x[mask], keep the shape with "
    "tf.where(mask, x, 0). For a mean, divide the sum of that by the sum of the mask.",
    "bincount": f"{_VALUES} Sum tf.one_hot(ids, depth) over the rows, with a fixed depth.",
    "repeat_with_axis": f"{_VALUES} Repeat by a constant, or use tf.gather with as many indices "
    "as the result has rows.",
}

# By the type of an op that has no rule. The first pattern that is found in it counts.
_BY_OP = {
    r"PyFunc": _PYTHON,
    r"^Where$": f"{_VALUES} Keep the shape with the three-argument tf.where(condition, x, y), or "
    "find one position with tf.argmax.",
    r"Unique|ListDiff": f"{_VALUES} To find which ids occur, or how often, sum "
    "tf.one_hot(ids, depth) over the rows. Or sort, and compare each value with the next.",
    r"DynamicPartition|DynamicStitch": f"{_VALUES} Compute each part on all the rows, and choose "
    "between the results with tf.where.",
    r"^(Sparse)?Segment": f"{_VALUES} Use tf.math.unsorted_segment_sum with a fixed count.",
    r"^UnsortedSegment": "Group with tf.one_hot(ids, count) as a mask, and reduce over the rows.",
    r"NonMaxSuppression": f"{_VALUES} Return all the boxes with their scores, or a fixed number "
    "of them by tf.math.top_k.",
    r"Ragged|Sparse": "Sparse and ragged tensors have sizes that depend on values. Use a dense "
    "tensor, padded to a fixed size, with a mask.",
    r"^Range$": _SIZE,
    r"Case$": "Choose among the branches with nested tf.cond, or with tf.where.",
    r"String|Regex|Unicode|Substr": _TEXT,
    r"LookupTable|HashTable": "Use IntegerLookup or StringLookup, or tf.gather from a constant.",
    r"FFT|Complex": _COMPLEX,
    r"Shuffle": "Shuffle with tf.gather(x, tf.argsort(keras.random.uniform([n]))).",
    r"Multinomial": "Sample with tf.argmax(logits - log(-log(u)), -1), where u is from "
    "keras.random.uniform.",
    r"Random|TruncatedNormal": "Draw with keras.random.normal or uniform, and transform that.",
    r"Summary|File": "The enclave has no files. Return the value in the step's logs, or keep it "
    "in a metric.",
    r"": "Write it with the ops that docs/tensorflow-ops.md lists.",
}

# By any other reason.
_BY_REASON = {
    r"rows of a filtered table": "How many rows are kept is secret. Compute each row by itself, "
    "and combine rows only by sums, means, extremes and matrix products. Or use the table before "
    "it was filtered, with the condition as sample_weight.",
    r"size or an axis that depends": _SIZE,
    r"loop whose length depends": "The number of turns is public. Loop a fixed number of times, "
    "and keep what has finished unchanged with tf.where(done, old, new).",
    r"loop of more than": "Use fewer turns, or write the loop as ops on whole tensors.",
    r"branches give different shapes": "Both branches run, and one result is selected. Pad them "
    "to one shape.",
    r"variable that changes its shape": "Give the variable its largest shape, and assign parts "
    "of it with tf.where.",
    r"dtype string": _TEXT,
    r"float16": "The enclave has no 16-bit floats. Leave out the cast, and use the policy "
    "mixed_float16 or mixed_bfloat16, which runs in float32, or float32 itself.",
    r"dtype complex": _COMPLEX,
}

_PYTHON_BRANCH = (
    "Python's if, while, and, or and not on a tensor",
    "A step is traced once, without values. Choose with keras.ops.where or keras.ops.cond, and "
    "combine conditions with & and |. Or put the code in a tf.function, which converts if and "
    "while.",
)
_PYTHON_VALUE = (
    "a tensor's value read in Python, as by .numpy(), float() or NumPy",
    "A step is traced once, without values. Keep it a tensor, and compute with keras.ops or "
    "TensorFlow's ops. For a size, use x.shape; to see a figure, return it in the step's logs.",
)
# By the text of the error that TensorFlow or Python raises while tracing: a reason and a remedy.
_BY_ERROR = {
    r"symbolic `tf.Tensor` as a Python `bool`": _PYTHON_BRANCH,
    r"Iterating over a symbolic `tf.Tensor`": (
        "a Python loop over a tensor",
        "Loop over tf.unstack(x) or range(x.shape[0]), or use ops on the whole tensor.",
    ),
    r"len is not well defined for a symbolic": ("len() of a tensor", "Use x.shape[0]."),
    r"Tensors with unknown rank are not supported": (
        "a result of unknown shape, as tf.py_function and tf.numpy_function give",
        f"{_PYTHON} Give any other result its shape with tf.ensure_shape.",
    ),
    r"'SymbolicTensor' object has no attribute '(numpy|item|tolist)'": _PYTHON_VALUE,
    r"Cannot convert a symbolic tf.Tensor|numpy\(\) is only available": _PYTHON_VALUE,
    r"not 'SymbolicTensor'|'SymbolicTensor' object cannot be interpreted": _PYTHON_VALUE,
    r"returned non-\w+ \(type SymbolicTensor\)|passed to SymbolicTensor.__format__": _PYTHON_VALUE,
}


def for_problem(reason: str, layer: str, functions: Collection[str]) -> str | None:
    """`functions` names those on the op's stack. None where the reason is all there is to say."""
    found = [BY_LAYER[layer]] if layer in BY_LAYER else []
    found += [remedy for name, remedy in _BY_FUNCTION.items() if name in functions]
    if op := re.fullmatch(r"TensorFlow op (\w+)", reason):
        found += [remedy for pattern, remedy in _BY_OP.items() if re.search(pattern, op[1])]
    found += [remedy for pattern, remedy in _BY_REASON.items() if re.search(pattern, reason)]
    return found[0] if found else None


def for_error(error: BaseException) -> tuple[str, str] | None:
    """A reason and a remedy, if the error comes from code that needs a tensor's value."""
    return next((found for text, found in _BY_ERROR.items() if re.search(text, str(error))), None)
