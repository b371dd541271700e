"""Ops whose kernels are in native/oblivious/, or without the C++ core, in `numpy_kernels`."""

from typing import Any

from glovebox.core import native
from glovebox.core.op import Op
from glovebox.core.threads import thread_count
from glovebox.core.types import TensorType

kernels: Any = native.kernels()


class Compiled(Op):
    """Its kernel calls `kernels`, which know its scratch by its name. The core's are oblivious."""

    def constant_time(self, *guarded: bool) -> Op:
        return self

    def scratch(self, out: TensorType, *inputs: TensorType) -> int:
        own: int = kernels.workspace(
            self.name, getattr(self, "axis", 0), thread_count(), out, *inputs
        )
        return super().scratch(out, *inputs) + own
