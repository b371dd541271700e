"""Train and run ordinary TensorFlow/Keras models on data you cannot see."""

import importlib
import typing

from glovebox import linalg, nn
from glovebox.core.autodiff import grad
from glovebox.core.secret import Secret
from glovebox.errors import (
    AttestationError,
    EnclaveError,
    Error,
    IntegrityError,
    PolicyError,
    ShapeError,
    TableError,
    UnsupportedError,
)
from glovebox.ops.elementwise import (
    abs,
    add,
    clip,
    divide,
    equal,
    exp,
    greater,
    greater_equal,
    isfinite,
    isnan,
    less,
    less_equal,
    log,
    log1p,
    logical_and,
    logical_not,
    logical_or,
    logical_xor,
    maximum,
    minimum,
    multiply,
    negative,
    not_equal,
    power,
    sign,
    sqrt,
    square,
    subtract,
    tanh,
)
from glovebox.ops.index import one_hot, take, take_along_axis
from glovebox.ops.order import argmax, argmin, argsort, sort
from glovebox.ops.product import dot, einsum, matmul
from glovebox.ops.reduce import all, any, cumsum, max, mean, min, prod, std, sum, var
from glovebox.ops.select import astype, where
from glovebox.ops.shape import (
    broadcast_to,
    concatenate,
    expand_dims,
    pad,
    reshape,
    split,
    squeeze,
    stack,
    stop_gradient,
    tile,
    transpose,
)
from glovebox.ops.special import erf

if typing.TYPE_CHECKING:
    from glovebox import keras as keras
    from glovebox import owner as owner
    from glovebox import tensorflow as tensorflow
    from glovebox.host import Enclave
    from glovebox.training.private import Privacy

__all__ = [
    "AttestationError",
    "Enclave",
    "EnclaveError",
    "Error",
    "IntegrityError",
    "PolicyError",
    "Privacy",
    "Secret",
    "ShapeError",
    "TableError",
    "UnsupportedError",
    "abs",
    "add",
    "all",
    "any",
    "argmax",
    "argmin",
    "argsort",
    "astype",
    "broadcast_to",
    "clip",
    "concatenate",
    "cumsum",
    "divide",
    "dot",
    "einsum",
    "equal",
    "erf",
    "exp",
    "expand_dims",
    "grad",
    "greater",
    "greater_equal",
    "isfinite",
    "isnan",
    "less",
    "less_equal",
    "linalg",
    "log",
    "log1p",
    "logical_and",
    "logical_not",
    "logical_or",
    "logical_xor",
    "matmul",
    "max",
    "maximum",
    "mean",
    "min",
    "minimum",
    "multiply",
    "negative",
    "nn",
    "not_equal",
    "one_hot",
    "pad",
    "power",
    "prod",
    "reshape",
    "sign",
    "sort",
    "split",
    "sqrt",
    "square",
    "squeeze",
    "stack",
    "std",
    "stop_gradient",
    "subtract",
    "sum",
    "take",
    "take_along_axis",
    "tanh",
    "tile",
    "transpose",
    "var",
    "where",
]

if not typing.TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        # The enclave imports this package too, and must get no framework, table reader or client.
        if name in ("keras", "owner", "tensorflow"):
            return importlib.import_module(f"glovebox.{name}")
        if name == "Enclave":
            return importlib.import_module("glovebox.host").Enclave
        if name == "Privacy":
            return importlib.import_module("glovebox.training.private").Privacy
        raise AttributeError(f"module 'glovebox' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*__all__, "keras", "owner", "tensorflow"]
