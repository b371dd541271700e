"""Gives an op a kernel that is defined apart from its class."""

from collections.abc import Callable

from glovebox.core.op import Op

Kernel = Callable[..., None]


def kernel_of(op: type[Op]) -> Callable[[Kernel], Kernel]:
    """The function becomes the method `kernel` of `op`, so its first argument is the op."""

    def bind(kernel: Kernel) -> Kernel:
        op.kernel = kernel  # type: ignore[method-assign]
        return kernel

    return bind
