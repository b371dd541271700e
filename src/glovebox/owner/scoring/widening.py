"""Lets a program take float64 for columns that had whole numbers, and now have gaps or fractions.

It gives what the enclave would for a table with such columns. The features follow NumPy's rules,
so they are computed in floats. The model fixes its own dtypes, so it converts what it is given.
"""

from collections.abc import Collection, Sequence

import numpy as np

from glovebox.core.expr import Expr, placeholder
from glovebox.core.op import Op
from glovebox.core.program import Program, check, program_of
from glovebox.core.row_program import RowProgram
from glovebox.core.types import BOOL, FLOAT64, DType
from glovebox.primitives.families import Elementwise, Reduction
from glovebox.primitives.select import Cast, Where
from glovebox.primitives.shape import Concatenate


def widened(row: RowProgram, columns: Collection[int]) -> Program:
    """The program, with float64 for the inputs at these places. Its outputs keep their dtypes."""
    program, types = row.program, check(row.program)
    inputs = [
        placeholder(type._replace(dtype=FLOAT64) if place in columns else type)
        for place, type in enumerate(program.inputs)
    ]
    values = inputs.copy()
    for step, (op, args) in enumerate(program.instructions):
        dtypes, operands = [types[arg].dtype for arg in args], [values[arg] for arg in args]
        following = _following(op, dtypes, in_features=step < row.features)
        if not any(operands[place].dtype != dtypes[place] for place in following):
            following = range(0)
        elif isinstance(op, Cast) and _promotes(dtypes[0], np.dtype(op.dtype)):
            values.append(operands[0])
            continue
        wanted = [FLOAT64 if place in following else dtype for place, dtype in enumerate(dtypes)]
        values.append(op(*[x.astype(dtype) for x, dtype in zip(operands, wanted, strict=True)]))
    outputs: list[Expr] = [values[output].astype(types[output].dtype) for output in program.outputs]
    return program_of(outputs, inputs)[0]


def _following(op: Op, dtypes: Sequence[DType], in_features: bool) -> range:
    """The operands of an op that turn into floats together if one of them does."""
    if op.rearranges:
        return range(1)
    if isinstance(op, Concatenate):
        return range(len(dtypes))
    if not in_features or dtypes[-1] == BOOL:
        return range(0)
    if isinstance(op, Where):
        return range(1, 3)
    takes_floats = isinstance(op, Reduction) or (isinstance(op, Elementwise) and "f" in op.kinds)
    return range(len(dtypes) * takes_floats)


def _promotes(old: DType, new: DType) -> bool:
    """Whether this is a cast that joining whole numbers with wider ones makes."""
    return new.kind == "i" and np.can_cast(old, new)
