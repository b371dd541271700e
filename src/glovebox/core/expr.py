"""Expr: a value in an expression graph, with operators that record primitives.

An op's rules are written with these, and the enclave composes its own programs of them. `Secret`
is the host's subclass, whose operators follow NumPy. Whatever takes Exprs gives back their class.
"""

import math
from collections.abc import Callable
from typing import Any, NoReturn, Self, TypeVar

import numpy as np

from glovebox.core.node import Constant, ExprNode
from glovebox.core.types import INT64, DType, Shape, TensorType, require

E = TypeVar("E", bound="Expr")

# Each primitive's class, by name. `Op` fills it, and the operators below look in it.
OPS: dict[str, Any] = {}


def _operator(name: str) -> Callable[..., "Expr"]:
    return lambda *operands: OPS[name]()(*lift(*operands))


def _reflected(name: str) -> Callable[[Any, Any], "Expr"]:
    return lambda self, other: _operator(name)(other, self)


class Expr:
    """No dtype is promoted: operands have the same one, and a Python number takes it too."""

    __slots__ = ("_node",)

    def __init__(self, node: ExprNode) -> None:
        self._node = node

    @classmethod
    def _record(cls, op: object, inputs: tuple[Any, ...], type: TensorType) -> Self:
        return cls(ExprNode(op, tuple([value._node for value in inputs]), type))

    @property
    def shape(self) -> Shape:
        return self._node.type.shape

    @property
    def dtype(self) -> DType:
        return self._node.type.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def T(self) -> Self:
        return self.transpose(reversed(range(self.ndim)))

    @property
    def mT(self) -> Self:
        return self.transpose((*range(self.ndim - 2), self.ndim - 1, self.ndim - 2))

    def reshape(self, *shape: Any) -> Self:
        """Takes sizes, or one tuple of them. A size cannot be -1."""
        sizes = shape[0] if shape and isinstance(shape[0], tuple) else shape
        return self if sizes == self.shape else self._apply("reshape", sizes)

    def transpose(self, axes: Any) -> Self:
        order = tuple(axes)
        return self if order == tuple(range(self.ndim)) else self._apply("transpose", order)

    def astype(self, dtype: DType) -> Self:
        return self if dtype == self.dtype else self._apply("cast", dtype.name)

    def sum(self, axis: int | tuple[int, ...], *, keepdims: bool = False) -> Self:
        """Axes are not negative. Integers and booleans add up as int64."""
        axes = axis if isinstance(axis, tuple) else (axis,)
        total = self if self.dtype.kind == "f" else self.astype(INT64)
        if any(self.shape[place] != 1 for place in axes):
            total = total._apply("sum", axes)
        rest = tuple(size for place, size in enumerate(self.shape) if place not in axes)
        return total if keepdims else total.reshape(rest)

    def __getitem__(self, index: Any) -> Self:
        """Takes slices, None and one `...`."""
        items = list(index) if isinstance(index, tuple) else [index]
        dots = items.index(...) if ... in items else len(items)
        spare = self.ndim - sum(isinstance(item, slice) for item in items)
        items[dots : dots + 1] = [slice(None)] * spare
        slices = [item for item in items if item is not None]
        ranges = [range(size)[item] for size, item in zip(self.shape, slices, strict=True)]
        part = self
        if ranges != list(map(range, self.shape)):
            fields = [(max(r.start, 0), r.step if len(r) > 1 else 1, len(r)) for r in ranges]
            part = self._apply("slice", *zip(*fields, strict=True))
        sizes = iter(part.shape)
        return part.reshape(tuple(1 if item is None else next(sizes) for item in items))

    __neg__, __abs__, __invert__ = map(_operator, ("negative", "abs", "invert"))
    __add__, __radd__ = _operator("add"), _reflected("add")
    __sub__, __rsub__ = _operator("subtract"), _reflected("subtract")
    __mul__, __rmul__ = _operator("multiply"), _reflected("multiply")
    __truediv__, __rtruediv__ = _operator("divide"), _reflected("divide")
    __floordiv__, __pow__, __matmul__ = map(_operator, ("floor_divide", "power", "matmul"))
    __and__, __or__ = _operator("bitwise_and"), _operator("bitwise_or")
    __lt__, __le__ = _operator("less"), _operator("less_equal")
    __gt__, __ge__ = _operator("greater"), _operator("greater_equal")
    __hash__ = object.__hash__

    def __eq__(self, other: object) -> Any:
        return _operator("equal")(self, other)

    def __ne__(self, other: object) -> Any:
        return _operator("not_equal")(self, other)

    def __len__(self) -> int:
        return self.shape[0]

    def __bool__(self) -> NoReturn:
        raise TypeError("an Expr has no value to branch on")

    def _apply(self, name: str, *attributes: Any) -> Self:
        result: Self = OPS[name](*attributes)(self)
        return result


def node_of(value: Expr) -> ExprNode:
    return value._node


def type_of(value: Expr) -> TensorType:
    return value._node.type


def record_as(kind: type[E], op: object, inputs: tuple[Expr, ...], type: TensorType) -> E:
    """Add a node to the graph. Nothing is checked."""
    return kind._record(op, inputs, type)


def placeholder(type: TensorType) -> Expr:
    return record_as(Expr, None, (), type)


def constant(value: Any, like: E, dtype: DType | None = None) -> E:
    """A plain value in the class of `like`, and by default in its dtype."""
    array = np.array(value, like.dtype if dtype is None else dtype, order="C")
    return record_as(type(like), Constant(array), (), TensorType(array.shape, array.dtype))


def lift(*operands: Any) -> list[Expr]:
    """The operands, with each Python number as a constant in the dtype of the first Expr."""
    like = next(x for x in operands if isinstance(x, Expr))
    has_float = any(isinstance(x, float) for x in operands)
    require(like.dtype.kind == "f" or not has_float, f"a float does not fit {like.dtype}")
    return [x if isinstance(x, Expr) else constant(x, like) for x in operands]
