"""Computes lazy values: joins their fragments into one program, and runs it."""

from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

from glovebox.client.runtime import Runtime
from glovebox.core.graph import Node, Stored
from glovebox.core.program import Instruction, Program
from glovebox.core.secret import Secret, node_of
from glovebox.core.types import TensorType
from glovebox.ops.meaning import with_meaning
from glovebox.torch.values import LazyCall, LazyValue, calls_behind
from glovebox.training.loop import with_layer_products

_CACHED_PROGRAMS = 128
# The bytes that one program may overwrite. Old and new values both exist while it runs.
_REPLACED_BYTES = 16 << 20


class ProgramRunner:
    """Has one enclave's programs, by the fragments and the wiring that they were joined from."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._programs: OrderedDict[tuple[Any, ...], tuple[Program, object]] = OrderedDict()

    def stored(self, value: LazyValue) -> Secret:
        """A value that has been computed, as a Secret without a history."""
        source = Stored(value.handle, value.form.categories)
        return Secret(Node(source, (), value.type, self._runtime))

    def compute(self, values: Sequence[LazyValue]) -> None:
        """Give each value a handle. A failure leaves the others as they were."""
        values = [value for value in dict.fromkeys(values) if value.handle is None]
        calls = calls_behind(values)
        needed = dict.fromkeys([*values, *[value for call in calls for value in call.inputs]])
        self._compute_secrets([v for v in needed if v.call is None and v.handle is None])
        del needed
        if values := [value for value in values if value.handle is None]:
            self._run(values, calls)

    def _compute_secrets(self, values: list[LazyValue]) -> None:
        secrets = [value.kept for value in values if value.kept is not None]
        handles = self._runtime.handles(secrets) if secrets else []
        for value, secret, handle in zip(values, secrets, handles, strict=True):
            value.handle = handle
            if not isinstance((node := node_of(secret)).op, Stored):
                value.kept = with_meaning(self.stored(value), node.meaning)

    def _run(self, values: list[LazyValue], calls: list[LazyCall]) -> None:
        # An input is numbered from -1 down, and a call's outputs from 0 up.
        inputs: dict[object, int] = {}
        sources: list[Any] = []
        firsts: dict[LazyCall, int] = {}
        wiring: list[Any] = []
        count = 0
        for call in calls:
            wiring.append(call.fragment)
            for value in call.inputs:
                if value.call is not None:
                    wiring.append(firsts[value.call] + value.index)
                    continue
                if value not in inputs:
                    sources.append(value.handle)
                    inputs[value] = -len(sources)
                wiring.append(inputs[value])
            for name, array in call.constants:
                if name not in inputs:
                    sources.append(array)
                    inputs[name] = -len(sources)
                wiring.append(inputs[name])
            firsts[call] = count
            count += len(call.fragment.program.outputs)
        wiring += [firsts[value.call] + value.index for value in values if value.call is not None]

        key = tuple(wiring)
        found = self._programs.pop(key, None) or (_joined(wiring, len(sources)), object())
        self._programs[key] = program, name = found
        if len(self._programs) > _CACHED_PROGRAMS:
            self._programs.popitem(last=False)
        types = [value.type for value in values]
        handles = self._runtime.session.run(program, sources, types, key=name)
        for value, handle in zip(values, handles, strict=True):
            value.handle, value.call = handle, None


def _joined(wiring: list[Any], input_count: int) -> Program:
    """Each fragment in `wiring` is followed by its operands' numbers. The outputs' come last."""
    types: dict[int, TensorType] = {}
    instructions: dict[Instruction, int] = {}
    results: list[int] = []
    outputs = []

    def resolve(number: int) -> int:
        return results[number] if number >= 0 else -1 - number

    items = iter(wiring)
    for item in items:
        if isinstance(item, int):
            outputs.append(resolve(item))
            continue
        known = [resolve(next(items)) for _ in item.program.inputs]
        types.update(zip(known, item.program.inputs, strict=True))
        for op, args in item.program.instructions:
            instruction = Instruction(op, tuple([known[arg] for arg in args]))
            known.append(instructions.setdefault(instruction, input_count + len(instructions)))
        results += [known[output] for output in item.program.outputs]
    inputs = tuple(types[number] for number in range(input_count))
    return with_layer_products(Program(inputs, tuple(instructions), tuple(outputs)))


def in_parts(values: list[LazyValue], overwritten: set[LazyValue]) -> list[list[LazyValue]]:
    """Groups to compute in turn, so that a large model's old state is freed as the new is made.

    A weight stays with its optimizer's state. What a later group needs is kept for it, and if that
    would take more memory than it saves, there is one group.
    """
    if (replaced := sum(value.type.nbytes for value in overwritten)) <= _REPLACED_BYTES:
        return [values]
    used = {value for call in calls_behind(values) for value in call.inputs}
    outputs: dict[LazyCall | None, list[LazyValue]] = {}
    for value in values:
        outputs.setdefault(value.call, []).append(value)
    parts, size = [outputs.pop(None, [])], _REPLACED_BYTES
    part_of: dict[LazyCall, int] = {}
    carried: set[LazyValue] = set()
    for last in [value for value in values if value not in used and value.call is not None]:
        if size >= _REPLACED_BYTES:
            parts.append([])
            size = 0
        stack = [last]
        while stack:
            if (call := (value := stack.pop()).call) is None:
                continue
            if call not in part_of:
                part_of[call] = len(parts) - 1
                parts[-1] += (made := outputs.pop(call, []))
                size += sum(output.type.nbytes for output in made if output in overwritten)
                stack += call.inputs
            elif part_of[call] < len(parts) - 1:
                parts[part_of[call]].append(value)
                carried.add(value)
    extra = sum(value.type.nbytes for value in carried.difference(values))
    return parts if extra < replaced else [values]
