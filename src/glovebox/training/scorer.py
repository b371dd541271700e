"""Seals a model for the owner: its features and forward pass as a program for one row."""

import io
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, BinaryIO, NamedTuple, Protocol

from glovebox.client.runtime import Runtime
from glovebox.client.session import Handle
from glovebox.core.graph import Node
from glovebox.core.lower import Lowered, lower
from glovebox.core.program import Instruction, Program
from glovebox.core.row_program import RowProgram, is_random
from glovebox.core.secret import Secret, node_of
from glovebox.core.types import Array
from glovebox.errors import UnsupportedError
from glovebox.ops.encodings import warn
from glovebox.rows.exporting import ResultFile, words_for
from glovebox.rows.legends import Legends, reading_words, text_size
from glovebox.sealed.description import LEGEND, SCORER, NameList
from glovebox.sealed.files import StrPath, atomic_write
from glovebox.sealed.header import ArraySpec, byte_size
from glovebox.sealed.records import encode_array
from glovebox.sealed.scorer import PARTS, ScorerDescription, require_small
from glovebox.training.batches import Dataset
from glovebox.training.scorer_features import RowFeatures
from glovebox.training.scorer_rows import Forward, record_one_row
from glovebox.training.variables import Variable


class _Linked(NamedTuple):
    """A program, and its inputs: the indices of the table's columns, weights and constants."""

    row: RowProgram
    columns: list[int]
    weights: list[Handle]
    constants: list[Array]


class HeldVariables(Protocol):
    def handles(self, variables: Sequence[Variable]) -> list[Handle]:
        """The variables' values in the enclave."""


def named_outputs(outputs: Any) -> dict[str, Secret]:
    """Nested Secrets by name. One alone is "score", and others take their keys or positions."""
    named: dict[str, Secret] = {}
    for name, output in _leaves(outputs, ""):
        while name in named:
            name += "_"
        named[name] = output
    return named


def _leaves(outputs: Any, name: str) -> Iterator[tuple[str, Secret]]:
    if hasattr(outputs, "_fields"):
        outputs = outputs._asdict()
    if isinstance(outputs, Mapping):
        for key, item in outputs.items():
            yield from _leaves(item, f"{name}_{key}" if name else str(key))
    elif isinstance(outputs, list | tuple):
        for place, item in enumerate(outputs):
            yield from _leaves(item, f"{name or 'score'}_{place}")
    elif outputs is not None:
        yield name or "score", outputs


def export_scorer(state: HeldVariables, data: Dataset, forward: Forward, path: StrPath) -> None:
    """`data` is the model's input. An earlier file at `path` stays whole unless the new one is."""
    features = RowFeatures(data.runtime, data.secrets)
    batch, outputs, tape = record_one_row(data, forward)
    model = lower(list(outputs.values()))
    needed = {source for source in model.sources if isinstance(source, Node)}
    given = {node_of(x): value for x, value in zip(batch, features.values, strict=True)}
    given = {node: value for node, value in given.items() if node in needed}
    variables = [v for v in tape.versions if node_of(tape.first(v)) in needed]
    bound: dict[Node, Handle | int] = {node_of(x): place for place, x in features.cells.items()}
    bound |= zip([node_of(tape.first(v)) for v in variables], state.handles(variables), strict=True)
    linked = _link(lower(list(given.values())), list(given), model, bound)
    if not linked.columns:
        raise UnsupportedError(
            "this model's outputs depend on no column of the table, so every row would get the "
            "same scores. Check that the model uses its input"
        )
    linked.row.require_bounded()
    if is_random(linked.row.program):
        warn(
            "This model draws random numbers when it predicts. The scorer draws its own, so its "
            "scores will differ from those of predict, as two calls of predict do."
        )

    with atomic_write(path, kind=SCORER) as file:
        _write(data.runtime, features, linked, tuple(outputs), file)


def _write(
    runtime: Runtime,
    features: RowFeatures,
    linked: _Linked,
    outputs: tuple[str, ...],
    file: BinaryIO,
) -> None:
    program, table, record = linked.row.encode(), features.source.header, features.record
    under = [features.label, *linked.weights]
    legends = Legends(runtime, len(PARTS) + len(linked.weights))
    lists: list[NameList | None] = []
    if is_joint := _is_joint(runtime, under):
        # Its reader may lack the table's key, so the names go under the scorer's own.
        for place in linked.columns:
            is_named = table.columns[place].categories
            lists.append(legends.add(features.column(place))[0] if is_named else None)
    parts = [table.raw if is_joint else record.legend, program]
    parts.append(b"".join(map(encode_array, linked.constants)))
    specs = [words_for(name, part) for name, part in zip(PARTS, parts, strict=True)]
    for number, weight in enumerate(linked.weights):
        specs.append(ArraySpec(f"weight {number}", weight.type.dtype.name, weight.type.shape))
    specs += [ArraySpec(f"{LEGEND} {n}", "int32", (size,)) for n, size in enumerate(legends.sizes)]
    if is_joint:
        specs.append(ArraySpec("reading", "int32", (text_size(record),)))
    columns = tuple(table.columns[place].name for place in linked.columns)
    description = ScorerDescription(columns, outputs, len(program), tuple(lists))
    require_small(description, sum(map(byte_size, specs)))
    result = ResultFile(runtime.session, file, specs, under, description.encode())
    for place, part in enumerate(parts):
        result.write_bytes(place, part)
    for place, weight in enumerate(linked.weights, len(parts)):
        result.write(place, weight)
    legends.write(result.write, only_used=False)
    for words in reading_words(record) if is_joint else ():
        result.write(len(specs) - 1, *runtime.handles([words]))


def _is_joint(runtime: Runtime, values: Sequence[Handle]) -> bool:
    """Only the enclave knows a value's tables, and it lists them in the header of any result."""
    empty = ResultFile(runtime.session, io.BytesIO(), [words_for("", b"")], values, b"")
    return len(empty.header.tables) > 1


def _link(
    features: Lowered, batch: list[Node], model: Lowered, bound: Mapping[Node, Handle | int]
) -> _Linked:
    """One program of the two. The outputs of `features` go to the placeholders in `batch`.

    `bound` has a column's index or a weight for every other placeholder.
    """

    def resolved(source: Any) -> Any:
        return bound.get(source, source) if isinstance(source, Node) else source

    def key(source: Any) -> object:
        return source if isinstance(source, int | Handle | Node) else id(source)

    inputs = {
        key(resolved(source)): (resolved(source), type)
        for program, sources in (features, model)
        for source, type in zip(sources, program.inputs, strict=True)
    }
    found = [source for source, _ in inputs.values()]
    columns = sorted(source for source in found if isinstance(source, int))
    weights = [source for source in found if isinstance(source, Handle)]
    constants = [source for source in found if not isinstance(source, int | Handle | Node)]
    numbers = {key(source): n for n, source in enumerate([*columns, *weights, *constants])}
    types, instructions = tuple(inputs[known][1] for known in numbers), list[Instruction]()

    def append(part: Lowered) -> tuple[int, ...]:
        values = [numbers[key(resolved(source))] for source in part.sources]
        for op, args in part.program.instructions:
            instructions.append(Instruction(op, tuple(values[arg] for arg in args)))
            values.append(len(types) + len(instructions) - 1)
        return tuple(values[output] for output in part.program.outputs)

    numbers |= zip(batch, append(features), strict=True)
    outputs = append(model)
    program = Program(types, tuple(instructions), outputs)
    row = RowProgram(program, len(features.program.instructions))
    return _Linked(row, columns, weights, constants)
