"""Gives an op a kernel that is defined apart from its class."""

from collections.abc import Callable

from glovebox.core.op import Op
from glovebox.core.types import TensorType
from glovebox.primitives.tiles import TILE

Kernel = Callable[..., None]


def kernel_of(
    op: type[Op],
    in_place: tuple[int, ...] = (),
    scratch: Callable[[TensorType], int] = lambda out: 0,
) -> Callable[[Kernel], Kernel]:
    """The function becomes the method `kernel` of `op`, so its first argument is the op.

    `in_place` is as in `Op`. `scratch` gives the bytes of its temporary arrays, from its output.
    """

    def whole_scratch(self: Op, out: TensorType, *inputs: TensorType) -> int:
        return Op.scratch(self, out, *inputs) + scratch(out)

    def bind(kernel: Kernel) -> Kernel:
        op.kernel, op.scratch = kernel, whole_scratch  # type: ignore[method-assign]
        op.in_place = in_place
        return kernel

    return bind


def tile_bytes(elements: int, each: int) -> int:
    """The scratch of a kernel that holds `each` bytes for every element of one tile."""
    return min(elements, TILE) * each


def temporaries(count: int) -> Callable[[TensorType], int]:
    """The scratch of a kernel that holds so many arrays at once, each like a tile of its output."""
    return lambda out: tile_bytes(out.size, count * out.dtype.itemsize)
