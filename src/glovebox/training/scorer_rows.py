"""Records a model for one row, unless it mixes the rows of a batch. No privacy rests on this."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from glovebox.core.graph import Node, ancestors
from glovebox.core.lower import interpret, lower
from glovebox.core.row_program import is_random
from glovebox.core.secret import Secret, node_of, type_of
from glovebox.core.types import Array, TensorType
from glovebox.errors import UnsupportedError
from glovebox.rows.row_rules import operands
from glovebox.training.batches import Dataset
from glovebox.training.scorer_features import ONE_ROW
from glovebox.training.variables import Variable, VariableTape

# Records a model's forward pass on placeholders for a batch: its outputs by name, and its tape.
Forward: TypeAlias = Callable[[Sequence[Secret]], tuple[Mapping[str, Secret], VariableTape]]


class Recording(NamedTuple):
    """A forward pass on the placeholders in `batch`."""

    batch: Sequence[Secret]
    outputs: Mapping[str, Secret]
    tape: VariableTape


def record_one_row(data: Dataset, forward: Forward) -> Recording:
    """The forward pass for one row. Raises UnsupportedError if that is not what a batch gives."""
    single, pair = (Recording(batch, *forward(batch)) for batch in map(data.placeholders, (1, 2)))
    _require_no_memory(single)
    outputs = {}
    for (name, y), both in zip(single.outputs.items(), pair.outputs.values(), strict=True):
        if both.shape[:1] != (2,) or both.size != 2 * y.size or not y.size:
            raise UnsupportedError(
                f"a scorer gives scores for each row, but the output {name!r} has the shape "
                f"{both.shape} for 2 rows. Export a model whose outputs start with the batch axis"
            )
        # A model that squeezes its output leaves a single row no axis.
        outputs[name] = y.reshape(1, *both.shape[1:])
    single = single._replace(outputs=outputs)
    _require_rows_apart(single, pair)
    return single


def _require_no_memory(recording: Recording) -> None:
    batch, outputs, tape = recording
    used, rows = _sources(list(outputs.values())), set(map(node_of, batch))
    for variable, new in tape.written.items():
        if node_of(tape.first(variable)) in used and rows & _sources([new]):
            raise UnsupportedError(
                f"{ONE_ROW}, but this model carries {variable.name} from one batch to the next, "
                "as a stateful recurrent layer does. Export a model without that state"
            )


def _require_rows_apart(single: Recording, pair: Recording) -> None:
    """Try random rows beside other neighbours, and alone. The host's weights stand in."""
    random = np.random.default_rng(0)
    variables = {v: _nonzero(v, random) for v in [*single.tape.versions, *pair.tape.versions]}
    one, other = zip(*[_random_rows(type_of(x), random) for x in pair.batch], strict=True)
    together, alone = _Interpreter(pair, variables), _Interpreter(single, variables)
    expected, agree = together.run(one), True
    for kept in range(2):
        rows = [changed.copy() for changed in other]
        for changed, original in zip(rows, one, strict=True):
            changed[kept] = original[kept]
        for y, found in zip(expected, together.run(rows), strict=True):
            agree &= np.allclose(found[kept], y[kept], 1e-5, 1e-7, equal_nan=True)
    if not together.is_random:
        # Kernels round otherwise for another number of rows, and a discrete output may then flip.
        for y, found in zip(expected, alone.run([x[1:] for x in one]), strict=True):
            scale = (
                np.abs(np.nan_to_num(y[1], posinf=0, neginf=0)).max() if y.dtype.kind == "f" else 0
            )
            agree &= not scale or np.allclose(
                found[0], y[1], 0, 1e-2 * scale + 1e-4, equal_nan=True
            )
    if not agree:
        raise UnsupportedError(
            f"{ONE_ROW}, but this model's output for a row depends on the rest of its batch. "
            "Leave out reductions over the first axis, the batch's size, and training=True on "
            "BatchNormalization"
        )


class _Interpreter:
    """Runs a recording on the host. Ones stand in for any value that only the enclave has."""

    def __init__(self, recording: Recording, variables: Mapping[Variable, Array]) -> None:
        batch, outputs, tape = recording
        inputs = [*batch, *map(tape.first, tape.versions)]
        self._program, sources = lower(list(outputs.values()), inputs)
        self._fixed = [variables[variable] for variable in tape.versions]
        for source in sources[len(inputs) :]:
            self._fixed.append(source if isinstance(source, np.ndarray) else np.ones(*source.type))
        self.is_random = is_random(self._program)

    def run(self, batch: Sequence[Array]) -> list[Array]:
        return interpret(self._program, [*batch, *self._fixed])


def _sources(values: Sequence[Secret]) -> set[Node]:
    return set(ancestors(map(node_of, values), operands))


def _nonzero(variable: Variable, random: np.random.Generator) -> Array:
    """Weights that start at zero would hide all that comes before them."""
    value = np.asarray(variable.read())
    if value.dtype.kind != "f" or value.any():
        return value
    scale = math.sqrt(max(1, math.prod(value.shape[:-1])))
    return np.asarray(random.uniform(0.1, 1, value.shape) / scale, value.dtype)


def _random_rows(type: TensorType, random: np.random.Generator) -> tuple[Array, Array]:
    """Two batches that differ in every element."""
    one: Array
    other: Array
    if type.dtype.kind == "f":
        one, other = random.uniform(0.1, 1, type.shape), random.uniform(2, 50, type.shape)
    else:
        one = random.integers(2, size=type.shape)
        other = 1 - one
    return one.astype(type.dtype), other.astype(type.dtype)
