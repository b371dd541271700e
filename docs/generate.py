"""Writes the pages that are made from the code: `python docs/generate.py`. A test keeps them true."""

import inspect
import textwrap
from pathlib import Path
from typing import Any

import numpy as np

import glovebox as gb
import glovebox.api  # It registers every function.
from glovebox.core.op import OPS
from glovebox.core.registry import FUNCTIONS
from glovebox.tensorflow.replay import CONTROL
from glovebox.tensorflow.rules import RULES

NOTICE = "<!-- Written by docs/generate.py. -->"


def names(found: list[str]) -> str:
    return textwrap.fill(", ".join(f"`{name}`" for name in sorted(found)), 110)


def tensorflow_ops() -> str:
    return f"""{NOTICE}

# TensorFlow ops

A traced model or function may apply these ops to secret values and to variables. Any stateless op may be applied
to constants and shapes: TensorFlow evaluates those while tracing. Sizes and axes must be such constants, but a
slice of a fixed size may start anywhere.

{names(list(RULES))}

## Control flow

{names([*CONTROL, "IdentityN"])}

A condition on a secret runs both branches, which must agree in their shapes. A loop is unrolled, up to 10,000
turns, so its length must follow from shapes. `tf.custom_gradient` is honoured. Assertions and prints are skipped.

## Adding one

Write a rule in `src/glovebox/tensorflow/rules/` with the functions on Secrets. It needs no gradient.
"""


def summary(thing: object) -> str:
    return " ".join((inspect.getdoc(thing) or "").split()).replace("|", "\\|").replace("*", "\\*")


def functions(prefix: str, module: Any) -> str:
    rows = ["| Function | Result |", "|---|---|"]
    for name in sorted(FUNCTIONS.keys() & module.__all__):
        function = getattr(module, name)
        signature = inspect.signature(function)
        bare = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
        rows.append(f"| `{prefix}.{name}{inspect.Signature(bare)}` | {summary(function)} |")
    return "\n".join(rows)


def operators() -> str:
    others = [name for name in FUNCTIONS.keys() - gb.__all__ if hasattr(np, name)]
    primitives = "\n".join(f"| `{name}` | {summary(op)} |" for name, op in sorted(OPS.items()))
    return f"""{NOTICE}

# Operators

Any operand may be a Secret, an array, a number or a TensorFlow tensor, and every float operand gets a gradient.
Shapes, axes and slice bounds are plain; shapes and axes may be TensorFlow tensors. A mistake raises `ShapeError` where the op is written. No value makes an
op fail: the tables say what an undefined case gives. Kinks and ties take TensorFlow's gradients.

## By NumPy's rules

Broadcasting, dtype promotion, negative axes, `keepdims` and empty tensors work as in NumPy 2, except that a Python
number always takes its partner's precision. Python's operators and indexing work, and so does NumPy's function of
the same name, as in `np.exp(secret)`.

{functions("gb", gb)}

These have no `gb.` name; call NumPy's:

{names(others)}

## By TensorFlow's rules

Channels come last, `name=` is ignored, and `max_pool2d` and `avg_pool2d` are the pools' other names.
A random function takes `seed=None` for a fresh seed, an integer for a repeatable one, or two
integers as TensorFlow's stateless ops do. Inside a `tf.function`, the first two give new numbers on each run.

{functions("gb.nn", gb.nn)}

[Linear algebra](linalg.md) has `gb.linalg`.

## Primitives

The enclave runs only these; all else is composed of them. See [Adding an op](adding-an-op.md).

| Op | Result |
|---|---|
{primitives}
"""


PAGES = {"operators.md": operators, "tensorflow-ops.md": tensorflow_ops}

if __name__ == "__main__":
    for name, page in PAGES.items():
        Path(__file__).with_name(name).write_text(page())
