"""Lets a program take float64 for columns that had whole numbers, and now have gaps or fractions.

It gives what the enclave would for a table with such columns. The features follow NumPy's rules,
so they are computed in floats. The model fixes its own dtypes, so it converts what it is given.
There a gap becomes the least integer, which no vocabulary or embedding takes for a value.
"""

from collections.abc import Collection, Sequence

import numpy as np

from glovebox.core.expr import Expr, placeholder
from glovebox.core.op import Op
from glovebox.core.program import Program, check, program_of
from glovebox.core.row_program import RowProgram
from glovebox.core.types import BOOL, FLOAT64, Array, DType
from glovebox.primitives.elementwise import isnan
from glovebox.primitives.families import Elementwise, Reduction
from glovebox.primitives.select import Cast, Where, where
from glovebox.primitives.shape import Concatenate


def widened(row: RowProgram, columns: Collection[int]) -> tuple[Program, list[Array]]:
    """The program with float64 for the inputs at these places, and the constants that it adds.

    Its outputs keep their dtypes.
    """
    program, types = row.program, check(row.program)
    inputs = [
        placeholder(type._replace(dtype=FLOAT64) if place in columns else type)
        for place, type in enumerate(program.inputs)
    ]
    # `moved` says whether a value has cells of those columns, at most cast to another float.
    values, moved = inputs.copy(), [place in columns for place in range(len(inputs))]
    for step, (op, args) in enumerate(program.instructions):
        dtypes, operands = [types[arg].dtype for arg in args], [values[arg] for arg in args]
        following = _following(op, dtypes, in_features := step < row.features)
        has_gaps = any(moved[args[place]] for place in following)
        if not any(operands[place].dtype != dtypes[place] for place in following):
            following = range(0)
        elif isinstance(op, Cast) and _promotes(dtypes[0], np.dtype(op.dtype)):
            values.append(operands[0])
            moved.append(has_gaps)
            continue
        wanted = [FLOAT64 if place in following else dtype for place, dtype in enumerate(dtypes)]
        convert = Expr.astype if in_features else _converted
        operands = [convert(x, dtype) for x, dtype in zip(operands, wanted, strict=True)]
        is_cast = isinstance(op, Cast) and has_gaps
        value = convert(operands[0], types[len(values)].dtype) if is_cast else op(*operands)
        values.append(value)
        moved.append(has_gaps and value.dtype.kind == "f")
    outputs = [_converted(values[output], types[output].dtype) for output in program.outputs]
    return program_of(outputs, inputs)


def _converted(x: Expr, dtype: DType) -> Expr:
    if x.dtype.kind == "f" and dtype.kind == "i":
        return where(isnan(x), int(np.iinfo(dtype).min), x.astype(dtype))
    return x.astype(dtype)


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
