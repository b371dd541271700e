"""A scorer's program as it is stored, and its limits. See docs/formats.md."""

from typing import NamedTuple

import msgpack

from glovebox.core.lower import encode
from glovebox.core.op import Op, View
from glovebox.core.program import Program, check, decode
from glovebox.core.types import MAX_RANK, TensorType
from glovebox.errors import ShapeError, UnsupportedError
from glovebox.sealed.fields import integer, malformed, record, unpack
from glovebox.sealed.scorer import require_within

MAX_PROGRAM_VALUES = 250_000
MAX_VALUE_ELEMENTS = 1 << 30
MAX_ROW_SCORES = 1 << 20
# In the units of `Op.cost`: a few seconds.
MAX_ROW_WORK = 1 << 32
_RANDOM = "uniform", "normal"


class RowProgram(NamedTuple):
    """A program for one row. Its inputs are the row's cells, the weights, and then constants.

    The first `features` instructions compute the model's input, and the others are the model.
    """

    program: Program
    features: int

    def encode(self) -> bytes:
        return bytes(msgpack.packb({"program": encode(self.program), "features": self.features}))

    @classmethod
    def decode(cls, data: bytes) -> "RowProgram":
        """Parse untrusted bytes. The result is well formed, and within the limits."""
        body = record(unpack(data, "program", use_list=False), "program features", "program")
        try:
            found = cls(decode(body["program"]), body["features"])
        except ShapeError:
            raise malformed("program") from None
        except UnsupportedError:
            raise UnsupportedError(
                "The scorer has an op that this Glovebox lacks. Upgrade glovebox-ml."
            ) from None
        integer(found.features, 0, len(found.program.instructions), "program")
        try:
            found.require_bounded()
        except ShapeError:
            raise malformed("program") from None
        return found

    def require_bounded(self) -> None:
        program = self.program
        count = len(program.inputs) + len(program.instructions)
        require_within(count, MAX_PROGRAM_VALUES, "values in its program")
        types = check(program)
        largest = max((type.size for type in types), default=0)
        require_within(largest, MAX_VALUE_ELEMENTS, "elements in one value")
        # Rows are stacked along one more axis.
        rank = max((len(type.shape) for type in types), default=0)
        require_within(rank, MAX_RANK - 1, "axes in one value")
        outputs = [types[output] for output in program.outputs]
        require_within(sum(y.size for y in outputs), MAX_ROW_SCORES, "scores for each row")
        require_within(work(program, types), MAX_ROW_WORK, "units of work for each row")
        if not all(y.size and y.shape[:1] == (1,) for y in outputs):
            raise ShapeError("each output of a scorer needs one entry or more for each row")
        for op, _ in program.instructions:
            if type(op).batch is Op.batch and op.name not in _RANDOM:
                raise UnsupportedError(f"A scorer cannot hold the op {op.name}.")


def is_random(program: Program) -> bool:
    return any(op.name in _RANDOM for op, _ in program.instructions)


def work(program: Program, types: list[TensorType]) -> int:
    """As `Op.cost` counts it, but an op that is no view pays for writing all of its result."""
    return sum(
        max(op.cost(types[value], *[types[arg] for arg in args]), types[value].size)
        for value, (op, args) in enumerate(program.instructions, len(program.inputs))
        if not isinstance(op, View)
    )
