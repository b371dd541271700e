"""The lazy graph behind the device's tensors. A node is a whole ATen op.

An op is translated once for each set of shapes, to a small program called a fragment. Recording it
again takes one lookup, and a step that repeats the same fragments finds its whole program ready.
"""

import itertools
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

from glovebox.core.lower import lower
from glovebox.core.program import Program
from glovebox.core.secret import Secret, constant, node_of, placeholder
from glovebox.core.types import Array, Shape, TensorType
from glovebox.ops.codes import categories
from glovebox.primitives.shape import Transpose

# Equal constants up to this size share one input of a program.
_SHARED_BYTES = 64
_serials = itertools.count()


class Form(NamedTuple):
    """What a rule can see of a value, beside its type."""

    categories: tuple[int, int] = (0, 0)
    # The value is this transpose of what is computed and kept, as after a convolution.
    axes: Shape | None = None

    def applied(self, kept: Secret) -> Secret:
        return kept if self.axes is None else Transpose(self.axes)(kept)

    def kept_type(self, type: TensorType) -> TensorType:
        axes = self.axes or range(len(type.shape))
        sizes = dict(zip(axes, type.shape, strict=True))
        return TensorType(tuple(sizes[axis] for axis in sorted(sizes)), type.dtype)

    def placeholder(self, type: TensorType) -> Secret:
        return placeholder(self.kept_type(type), self.categories)


class Fragment:
    """One object for each distinct program of an op, so that they compare by identity."""

    def __init__(self, program: Program) -> None:
        self.program = program


_fragments = weakref.WeakValueDictionary[Program, Fragment]()


class PlainInput(NamedTuple):
    """A constant of a fragment. Those with equal keys become one input of a program."""

    key: object
    source: Array


class TracedOp(NamedTuple):
    """A fragment's inputs are the op's operands, and then these constants."""

    fragment: Fragment
    constants: list[PlainInput]
    # For each output: its form, and the type of what is kept.
    outputs: list[tuple[Form, TensorType]]


def trace(outputs: Sequence[Secret], inputs: Sequence[Secret]) -> TracedOp:
    """The computation from the placeholders `inputs` to `outputs`."""
    forms, kept = [], []
    for output in outputs:
        node = node_of(output)
        axes = node.op.axes if isinstance(node.op, Transpose) else None
        kept.append(output if axes is None else Secret(node.inputs[0]))
        forms.append(Form(categories(output), axes))
    program, sources = lower(kept, inputs)
    fragment = _fragments.get(program) or _fragments.setdefault(program, Fragment(program))
    types = [node_of(secret).type for secret in kept]
    constants = list(map(plain_input, sources[len(inputs) :]))
    return TracedOp(fragment, constants, list(zip(forms, types, strict=True)))


def plain_input(array: Array) -> PlainInput:
    if array.nbytes > _SHARED_BYTES:
        return PlainInput(object(), array)
    return PlainInput(f"{array.dtype}{array.shape}".encode() + array.tobytes(), array)


class LazyCall:
    __slots__ = ("constants", "fragment", "inputs", "serial")

    def __init__(
        self, fragment: Fragment, inputs: list["LazyValue"], constants: list[PlainInput]
    ) -> None:
        self.fragment, self.inputs, self.constants = fragment, inputs, constants
        self.serial = next(_serials)


class LazyValue:
    """An immutable value: either an output of a `call`, or `kept`, which is a Secret.

    Once it has been computed it has a `handle`, and lets go of all that it was made from.
    """

    __slots__ = ("call", "form", "handle", "index", "kept", "type")

    def __init__(self, call: LazyCall | None, index: int, form: Form, type: TensorType) -> None:
        self.call, self.index, self.form, self.type = call, index, form, type
        self.kept: Secret | None = None
        self.handle: Any = None

    @classmethod
    def of(cls, secret: Secret) -> "LazyValue":
        node = node_of(secret)
        value = cls(None, 0, Form(categories(secret)), node.type)
        value.kept = secret
        return value


def calls_behind(values: Sequence[LazyValue]) -> list[LazyCall]:
    """The calls that the values still need, oldest first."""
    found = dict.fromkeys([value.call for value in values if value.call is not None])
    stack = list(found)
    while stack:
        for value in stack.pop().inputs:
            if (call := value.call) is not None and call not in found:
                found[call] = None
                stack.append(call)
    return sorted(found, key=lambda call: call.serial)


def expand(value: LazyValue, stored: Any) -> Secret:
    """The value as a Secret of primitives. `stored(value)` gives one that is in the enclave."""
    results: dict[LazyCall, list[Secret]] = {}

    def kept(value: LazyValue) -> Secret:
        if value.call is not None:
            value.kept, value.call = results[value.call][value.index], None
        elif value.kept is None:
            value.kept = stored(value)
        assert value.kept is not None
        return value.kept

    for call in calls_behind([value]):
        program = call.fragment.program
        known = [*map(kept, call.inputs), *[constant(plain.source) for plain in call.constants]]
        for op, args in program.instructions:
            known.append(op(*[known[arg] for arg in args]))
        results[call] = [known[output] for output in program.outputs]
    return value.form.applied(kept(value))
