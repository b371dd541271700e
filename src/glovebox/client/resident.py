"""Keeps large plain operands of products in an enclave that has workers, from one run to the next.

That enclave names a plain operand by its hash, and hashes a value that it holds only once. So the
host, whose time is cheaper, finds out whether an array is one that it has sent before.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from glovebox.core.program import Program
from glovebox.core.types import FLOAT32, Array
from glovebox.primitives.product import Matmul
from glovebox.wire.codec import NoRoomError

_SMALLEST = 1 << 20
# They take at most this part of the enclave's memory, and at most so many bytes of the host's.
_DIVISOR, _MOST = 8, 1 << 30
_SAMPLES = 61


class ResidentOperands:
    """An LRU cache. Arrays are compared bit for bit, so one that has changed is sent again."""

    def __init__(self, limit: int) -> None:
        self._capacity = min(limit // _DIVISOR, _MOST)
        # By shape and a sample of the elements: a copy of the bits, and the enclave's value.
        self.entries: dict[object, tuple[Array, Any]] = {}

    def substitute(
        self, program: Program, inputs: Sequence[Any], upload: Callable[[Array], Any]
    ) -> list[Any]:
        """The inputs, with a value that the enclave holds in place of each such operand."""
        inputs, room = list(inputs), self._capacity
        large = [index for index, x in enumerate(inputs) if _is_large(x)]
        for index in sorted(_operands(program).intersection(large)) if large else ():
            # What does not fit beside this run's earlier operands would only evict them.
            if inputs[index].nbytes <= room:
                room -= inputs[index].nbytes
                with suppress(NoRoomError):
                    inputs[index] = self._resident(inputs[index], upload)
        return inputs

    def _resident(self, array: Array, upload: Callable[[Array], Any]) -> Any:
        bits = array.view(np.uint32)
        key = array.shape, bits.flat[:: array.size // _SAMPLES].tobytes()
        entry = self.entries.pop(key, None)
        if entry is None or not np.array_equal(entry[0], bits):
            del entry
            while sum(x.nbytes for x, _ in self.entries.values()) + bits.nbytes > self._capacity:
                del self.entries[next(iter(self.entries))]
            entry = (copy := bits.copy()), upload(copy.view(FLOAT32))
        self.entries[key] = entry
        return entry[1]


def _is_large(x: Any) -> bool:
    return isinstance(x, np.ndarray) and x.dtype == FLOAT32 and x.nbytes >= _SMALLEST


def _operands(program: Program) -> set[int]:
    """The values that a product reads, as they are or rearranged."""
    found: set[int] = set()
    for value, (op, args) in reversed(list(enumerate(program.instructions, len(program.inputs)))):
        if isinstance(op, Matmul) or (op.rearranges and value in found):
            found.update(args)
    return found
