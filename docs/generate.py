"""Writes the pages that are made from the code: `python docs/generate.py`. A test keeps them true."""

import textwrap
from pathlib import Path

from glovebox.tensorflow.replay import CONTROL
from glovebox.tensorflow.rules import RULES

NOTICE = "<!-- Written by docs/generate.py. -->"


def names(found: list[str]) -> str:
    return textwrap.fill(", ".join(f"`{name}`" for name in sorted(found)), 110)


def tensorflow_ops() -> str:
    return f"""{NOTICE}

# TensorFlow ops

A traced model or function may apply these ops to secret values and to variables. Any stateless op may be applied
to constants and shapes: TensorFlow evaluates those while tracing. Sizes, axes and slice bounds must be such
constants.

{names(list(RULES))}

## Control flow

{names([*CONTROL, "IdentityN"])}

A condition on a secret runs both branches, which must agree in their shapes. A loop is unrolled, up to 10,000
turns, so its length must follow from shapes. `tf.custom_gradient` is honoured. Assertions and prints are skipped.

## Adding one

Write a rule in `src/glovebox/tensorflow/rules/` with the functions on Secrets. It needs no gradient.
"""


PAGES = {"tensorflow-ops.md": tensorflow_ops}

if __name__ == "__main__":
    for name, page in PAGES.items():
        Path(__file__).with_name(name).write_text(page())
