"""The base of every primitive, and the registry of them."""

import dataclasses
import inspect
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, TypeAlias, dataclass_transform

from glovebox.core.secret import Secret, record, type_of
from glovebox.core.types import Array, TensorType, check_shape

OPS: dict[str, type["Op"]] = {}

# NumPy passes an operand that it must cast or cannot walk through a buffer of this many elements.
_BUFFER_SIZE = 8192
# Bytes for the Python objects and iterators of one call.
_CALL_OVERHEAD = 8192

# A gradient rule gives each input a Secret, None, or a function that adds the input's share to a
# running total. The last form keeps the gradient of a lookup or a slice as small as the lookup.
InputGrad: TypeAlias = Secret | Callable[[Secret], Secret] | None
InputGrads: TypeAlias = Sequence[InputGrad]


@dataclass_transform(frozen_default=True)
class Op:
    """A primitive: its shape rule, cost, kernel and gradient. Calling an instance records it.

    A subclass's fields are its static attributes, each an int, a str or a tuple of ints. They and
    the input types come from an untrusted host, so `infer` must refuse whatever the kernel could
    not run. After that a kernel is total: for any input values it writes every byte of `out`, and
    neither raises nor warns. What it allocates depends on shapes and strides, never on values: near
    a limit on memory, the host can tell whether an allocation failed.
    """

    name: ClassVar[str]
    # The inputs whose memory the kernel may be given as `out`.
    in_place: ClassVar[tuple[int, ...]] = ()

    def __init_subclass__(cls, name: str | None = None) -> None:
        # Most ops add no field, and making a dataclass of each would slow every import.
        if inspect.get_annotations(cls) or not dataclasses.is_dataclass(cls):
            dataclasses.dataclass(frozen=True)(cls)
        if name is not None:
            if name in OPS:
                raise ValueError(f"an op named {name} exists already")
            cls.name = name
            OPS[name] = cls

    def __call__(self, *inputs: Secret) -> Secret:
        type = self.infer(*[type_of(secret) for secret in inputs])
        check_shape(type.shape)
        return record(self, inputs, type)

    def infer(self, *inputs: Any, **unused: Any) -> TensorType:
        """The output's type, from the inputs' types. Raises ShapeError."""
        raise NotImplementedError

    def cost(self, out: TensorType, *inputs: TensorType) -> int:
        """The work, in units of one simple operation on one element: about a nanosecond."""
        return max([out.size, *(type.size for type in inputs)])

    def scratch(self, out: TensorType, *inputs: TensorType) -> int:
        """The most bytes that the kernel holds at once beside its operands, over all its threads.

        This default covers ufuncs that write into `out`. A kernel adds its temporary arrays to it.
        """
        types = (out, *inputs)
        buffered = min(max(type.size for type in types), _BUFFER_SIZE)
        widest = max(type.dtype.itemsize for type in types)
        return _CALL_OVERHEAD + 64 * len(inputs) + 3 * buffered * widest

    def kernel(self, *inputs: Any, **out: Any) -> None:
        """Write the result into `out`, which is contiguous. Inputs may have any strides."""
        raise NotImplementedError

    def gradient(self, *args: Any, **unused: Any) -> InputGrads:
        """Given the cotangent, the output and the inputs, each input's share. By default, none."""
        return [None] * (len(args) - 2)


class View(Op):
    """An op that only looks at its input's memory in another way. See `planner/layout.py`."""

    def view(self, x: Array) -> Array:
        raise NotImplementedError

    def cost(self, out: TensorType, *inputs: TensorType) -> int:
        return 0

    def kernel(self, x: Array, out: Array) -> None:
        out[...] = self.view(x)
