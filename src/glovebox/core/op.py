"""The base of every primitive, and the types that its rules use. See docs/adding-an-op.md."""

import dataclasses
import inspect
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple, TypeAlias, dataclass_transform

from glovebox.core import expr
from glovebox.core.expr import E, Expr, record_as, type_of
from glovebox.core.node import ExprNode
from glovebox.core.types import Array, Shape, TensorType, check_shape
from glovebox.errors import UnsupportedError

OPS: dict[str, type["Op"]] = expr.OPS

# NumPy passes an operand that it must cast or cannot walk through a buffer of this many elements.
_BUFFER_SIZE = 8192
# Bytes for the Python objects and iterators of one call.
_CALL_OVERHEAD = 8192

# A gradient rule gives each input an Expr, None, or a function that adds the input's gradient to a
# running total. The last form keeps the gradient of a lookup or a slice as small as the lookup.
InputGrad: TypeAlias = Expr | Callable[[Expr], Expr] | None
InputGrads: TypeAlias = Sequence[InputGrad]
# For each input of an op: the axis that holds its rows, or None if every row needs all of it.
RowAxes: TypeAlias = list[int | None]


class Batched(NamedTuple):
    """An input of a batching rule. If it differs from row to row, its first axis is the rows."""

    value: Expr
    by_row: bool

    @property
    def row_type(self) -> TensorType:
        """Its type in the program for one row."""
        return TensorType(self.value.shape[self.by_row :], self.value.dtype)

    def spread(self, rows: int) -> Expr:
        """With an axis for the rows, even if it is the same for all."""
        if self.by_row:
            return self.value
        spread: Expr = expr.OPS["broadcast"]((rows, *self.value.shape))(self.value)
        return spread

    def aligned(self, rank: int) -> Expr:
        """Ready to broadcast against operands that have `rank` axes, counting that of the rows."""
        if not self.by_row:
            return self.value
        rows, *own = self.value.shape
        return self.value.reshape(rows, *[1] * (rank - self.value.ndim), *own)


@dataclass_transform(frozen_default=True)
class Op:
    """A primitive, with all its rules. Calling an instance records it.

    A subclass's fields are its static attributes, each an int, a str or a tuple of ints. They and
    the input types come from an untrusted host, so `infer` must refuse whatever the kernel could
    not run. After that a kernel is total: for any input values it writes every byte of `out`, and
    neither raises nor warns. What it allocates depends on shapes and strides, never on values: near
    a limit on memory, the host can tell whether an allocation failed.
    """

    name: ClassVar[str]
    # The inputs whose memory the kernel may be given as `out`.
    in_place: ClassVar[tuple[int, ...]] = ()
    # Whether it only moves or converts the elements of its first input. See `ops.codes`.
    rearranges: ClassVar[bool] = False

    def __init_subclass__(cls, name: str | None = None) -> None:
        # Most ops add no field, and making a dataclass of each would slow every import.
        if inspect.get_annotations(cls) or not dataclasses.is_dataclass(cls):
            dataclasses.dataclass(frozen=True)(cls)
        if name is not None:
            if name in OPS:
                raise ValueError(f"an op named {name} exists already")
            cls.name = name
            OPS[name] = cls

    def __call__(self, *inputs: E) -> E:
        out = self.infer(*[type_of(value) for value in inputs])
        check_shape(out.shape)
        return record_as(type(inputs[0]), self, inputs, out)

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

    def constant_time(self, *guarded: bool) -> "Op | None":
        """The op to run if no branch or address may depend on the inputs that are `guarded`.

        That is this op if its `kernel` qualifies, or else a twin that only the planner makes. None
        says that only its step in the C++ core does. Asked only of an enclave with the core.
        """
        return None

    def gradient(self, *args: Any, **unused: Any) -> InputGrads:
        """Each input's gradient, from the cotangent, the output and the inputs. By default none."""
        return [None] * (len(args) - 2)

    def batch(self, shape: Shape, *inputs: Any, **unused: Any) -> Expr:
        """The op for many rows at once, from `Batched` inputs. `shape` is [rows, *its own shape].

        Differential privacy rests on this rule: no bit of a row's result may depend on another row.
        """
        raise UnsupportedError(f"private training has no rule for the op {self.name}")

    def row_axes(self, axis: int, count: int, out: Shape, *inputs: Shape) -> RowAxes | None:
        """Where the `count` rows along `axis` of the result are in the inputs.

        An axis may hold several entries of each row, as after a reshape. The row is then the outer
        index. None says that the op mixes rows, which is always safe: it is computed whole.
        """
        return None

    def row_selection(self, axis: int, *inputs: ExprNode) -> range | Array | None:
        """Which entries of its first input it takes along `axis`, if the host knows them."""
        return None

    def on_rows(self, axis: int, shape: Shape, *inputs: E) -> E:
        """The op on other rows along `axis`, which give `shape`. Any selection has been made."""
        return self(*inputs)


class View(Op):
    """An op that only looks at its input's memory in another way. See `planner/layout.py`."""

    def view(self, x: Array) -> Array:
        raise NotImplementedError

    def cost(self, out: TensorType, *inputs: TensorType) -> int:
        return 0

    def constant_time(self, *guarded: bool) -> Op:
        return self

    def kernel(self, x: Array, out: Array) -> None:
        out[...] = self.view(x)
