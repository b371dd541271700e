"""Writes the pages that are made from the code: `python docs/generate.py`. A test keeps them true."""

import inspect
import textwrap
from pathlib import Path
from typing import Any

import numpy as np
import torch

import glovebox as gb
import glovebox.api  # It registers every function.
from glovebox.core.op import OPS
from glovebox.core.registry import FUNCTIONS
from glovebox.tensorflow.replay import CONTROL
from glovebox.tensorflow.rules import RULES
from glovebox.torch.rules import registry as torch_rules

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


def aten_names(ops: Any) -> str:
    return names(list({op.overloadpacket.__name__ for op in ops if op.namespace == "aten"}))


def pytorch_ops() -> str:
    rules = torch_rules.RULES
    random = {op for op in rules if torch.Tag.nondeterministic_seeded in op.tags}
    decomposed = {op for op in rules if rules[op].on_tensors} - random | set(torch_rules.COMPOSITES)
    return f"""{NOTICE}

# PyTorch ops

PyTorch turns each call into ATen ops, and an [enclave's device](pytorch.md) translates those. So `F.linear` runs because `addmm`
does, and `F.cross_entropy` because `_log_softmax` and `nll_loss_forward` do. Any other op raises `UnsupportedError`, which
names the op and your line.

## Where results differ from PyTorch's

No secret value can cause an error, because the error would reveal something about it. The result is marked instead. The
**mark** is NaN for floats, and the dtype's smallest value for integers. Booleans have no spare value, and get `False`.

| Case | Result |
|---|---|
| Reading at an index out of range: `x[ids]`, `gather`, `index_select`, `take`, `embedding`, `one_hot` | The mark, in the entries that were read with that index |
| Writing at an index out of range: `x[ids] = y`, `scatter`, `index_add` and the like | The mark, in the whole tensor |
| A label out of range in `cross_entropy` or `nll_loss`, other than `ignore_index` | NaN for its loss and its gradient |
| A probability or a target outside [0, 1] in `binary_cross_entropy` | NaN |
| A singular matrix in `inv` or `solve`, or one that is not positive definite in `cholesky` | NaN. The `info` of the `_ex` forms is 1 |
| An integer divided by zero | 0 |
| A float that does not fit an integer dtype | The nearest int32 or int64, and 0 for NaN |
| Equal values in `sort`, `topk`, `kthvalue` and `median` | They keep their order. PyTorch promises that only with `stable=True` |
| Random ops | Other numbers than the CPU's, from the same distribution. `torch.manual_seed` repeats them |

An index that is on the CPU is not secret, so one that is out of range raises `IndexError`.

## What is refused

| Call | Why | Use instead |
|---|---|---|
| `x[mask]`, `masked_select`, `x[mask] = tensor` | The number of elements would be secret | `torch.where` or `masked_fill`. `x[mask] = number` works, and so does a mask on the CPU |
| `nonzero`, `torch.where(mask)` | The same | `nonzero_static` |
| `unique`, `bincount` | The same | `one_hot(ids, n).sum(0)`, or the table's `value_counts` |
| `repeat_interleave` with secret counts | The same | Give `output_size` |
| float16, bfloat16 and complex numbers | The enclave has no such dtypes | float32 |
| `svd`, `eig`, `eigh`, `qr`, `lu`, `lstsq`, FFTs, `ctc_loss`, `grid_sample` in 3-D or with reflection, Bessel functions, sparse tensors | They have no translation | |

Some of PyTorch's own code reads a value, which [needs the grant's consent](pytorch.md) as `item()` does: `allclose`, `equal`,
`cov`, `gaussian_nll_loss`, `one_hot` without `num_classes`, and the checks in `torch.distributions`. Turn those checks off with
`torch.distributions.Distribution.set_default_validate_args(False)`.

`searchsorted`, `bucketize`, `isin` and `cdist` compare every pair of entries, so their memory grows with both sizes.

## The ops

Their in-place, `out=` and `_foreach_` forms run too, and so do all views, such as `reshape`, `permute` and slices.

### Translated by a rule

{aten_names(rules.keys() - {*random, *decomposed})}

### Written with other ops

{aten_names(decomposed)}

### Random

{aten_names(random)}

## How they are checked

`tests/pytorch/test_opinfo.py` runs the sample inputs of PyTorch's OpInfo database in an enclave and on the CPU, and compares
values and gradients. It fails if no sample reaches one of the ops above, or if a sample is refused and
`tests/pytorch/refused.toml` does not list its op with that reason. Random ops are compared by their distributions.

```sh
.venv/bin/pytest tests/pytorch/test_opinfo.py                            # a few samples of each op, in float32
GLOVEBOX_OPINFO=all .venv/bin/pytest tests/pytorch/test_opinfo.py        # all, in float32, float64, int64 and bool
GLOVEBOX_OPINFO="sum tanh" .venv/bin/pytest tests/pytorch/test_opinfo.py # all samples of these ops
```

## Adding one

If PyTorch has a decomposition of the op, add its name to `src/glovebox/torch/rules/decompositions.py`. Otherwise write a rule in
that folder with the functions on Secrets, as `registry.py` describes. PyTorch's autograd gives the gradient. If the op has no
OpInfo, add a case to `tests/torch_op_samples.py`.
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


PAGES = {
    "operators.md": operators,
    "pytorch-ops.md": pytorch_ops,
    "tensorflow-ops.md": tensorflow_ops,
}

if __name__ == "__main__":
    for name, page in PAGES.items():
        Path(__file__).with_name(name).write_text(page())
