"""Traces the user's own tf.functions in line.

Such a function keeps its traces. It would otherwise hand us one with TensorFlow's gradient ops or
16-bit floats, and later hand plain Keras one with our marker ops.
"""

import contextlib
import inspect
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from glovebox.tensorflow import internals
from glovebox.tensorflow.patching import patched_class
from glovebox.tensorflow.source_lines import is_users


def inlining_functions() -> contextlib.AbstractContextManager[None]:
    def call(original: Callable[..., Any], function: Any, /, *args: Any, **kwargs: Any) -> Any:
        code = getattr(inspect.unwrap(function.python_function), "__code__", None)
        if tf.executing_eagerly() or (code and not is_users(code.co_filename)):
            return original(function, *args, **kwargs)
        typed = map(_as_specified, args, function.input_signature or ())
        args = (*typed, *args[len(function.input_signature or ()) :])
        outputs = internals.run_body(function, *args, **kwargs)
        return tf.nest.map_structure(_as_output, outputs)

    return patched_class(internals.Function, "__call__", call)


def _as_specified(value: Any, spec: Any) -> Any:
    return tf.convert_to_tensor(value, spec.dtype) if isinstance(spec, tf.TensorSpec) else value


def _as_output(value: Any) -> Any:
    return value if value is None or tf.is_tensor(value) else tf.convert_to_tensor(value)
