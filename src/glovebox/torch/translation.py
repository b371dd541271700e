"""Applies an op's rule to Secrets, with PyTorch's conventions for arguments and results."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from glovebox.core import tree
from glovebox.core.secret import Secret, constant
from glovebox.core.types import INT64, Array
from glovebox.errors import UnsupportedError
from glovebox.torch import geometry as geometries
from glovebox.torch import internals, views
from glovebox.torch.dtypes import NARROW, TORCH_DTYPES, enclave_dtype, stored_dtype
from glovebox.torch.geometry import Geometry, dense
from glovebox.torch.graph import LazyGraph
from glovebox.torch.reading import secret_of
from glovebox.torch.recording import Rehearsal, recording
from glovebox.torch.rules.registry import AtenRule, Mutation, aten, overload
from glovebox.torch.tensors import SecretTensor, tensor_of

_PLACEMENT = {"device", "generator", "layout", "memory_format", "non_blocking", "pin_memory"}
# The ops that take and give the narrow integer dtypes.
_COPIES = {
    *(aten.clone, aten.copy, aten.copy_, overload("_to_copy").overloadpacket),
    *(aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided),
}


class OpCall(NamedTuple):
    """`tensors` are the device's tensors among the arguments, in order."""

    op: Any
    rule: AtenRule
    # Whether the rule's result goes into the first argument.
    in_place: bool
    graph: LazyGraph
    args: Sequence[Any]
    kwargs: dict[str, Any]
    tensors: list[SecretTensor]


class Effects(NamedTuple):
    """What to do with an op's outputs. The first are new tensors, and the rest are written."""

    geometries: list[Geometry]
    # The places in `OpCall.tensors` of those whose storages get a new value.
    written: list[int]
    # The op's result, with True for each new tensor.
    structure: Any


def translate(
    call: OpCall, stored: Sequence[Secret], seed: Secret | None, movable: Sequence[bool]
) -> tuple[list[Secret], Effects]:
    """`stored` has the value of each tensor's storage. For `movable`, see `views.read`."""
    operands = [
        views.read(value, tensor.store.geometry, tensor.geometry, flag)
        for tensor, value, flag in zip(call.tensors, stored, movable, strict=True)
    ]
    if call.op.overloadpacket not in _COPIES:
        for tensor in call.tensors:
            enclave_dtype(tensor.dtype)
    arguments = _by_name(call)
    if call.rule.on_tensors:
        result, written = _apply_to_tensors(call, operands, seed)
    else:
        result, written = _apply_to_secrets(call, arguments, operands, seed)
    if call.in_place:
        written = {0: _fitted(result, call.tensors[0]), **written}
        result = None

    new = [leaf for leaf in tree.leaves(result) if leaf is not None]
    layouts = [_geometry(call, arguments, secret) for secret in new]
    outputs = [_wrapped(secret, layout.dtype) for secret, layout in zip(new, layouts, strict=True)]
    for place, secret in written.items():
        tensor = call.tensors[place]
        secret = _wrapped(secret.astype(stored[place].dtype), tensor.dtype)
        view, secret = _without_repeats(call.op, tensor.geometry, secret)
        base = tensor.store.geometry
        outputs.append(views.write(stored[place], base, view, secret, movable[place]))
    structure = tree.map_leaves(lambda leaf: None if leaf is None else True, result)
    return outputs, Effects(layouts, list(written), structure)


def plain_array(tensor: torch.Tensor) -> Array:
    """A CPU tensor's values in the enclave's dtype. It may share the tensor's memory."""
    wanted = TORCH_DTYPES[stored_dtype(tensor.dtype)]
    array: Array = tensor.detach().to("cpu", wanted).contiguous().numpy()
    return array


def _by_name(call: OpCall) -> dict[str, Any]:
    parameters = internals.parameters(call.op)
    given = dict(zip([parameter.name for parameter in parameters], call.args, strict=False))
    defaults = {parameter.name: parameter.default for parameter in parameters}
    return defaults | given | call.kwargs


def _apply_to_secrets(
    call: OpCall, arguments: dict[str, Any], operands: list[Secret], seed: Secret | None
) -> tuple[Any, dict[int, Secret]]:
    secrets = dict(zip(map(id, call.tensors), operands, strict=True))

    def convert(value: Any) -> Any:
        if isinstance(value, SecretTensor):
            return secrets[id(value)]
        if isinstance(value, torch.Tensor):
            return constant(plain_array(value))
        if isinstance(value, torch.dtype):
            return (stored_dtype if call.op.overloadpacket in _COPIES else enclave_dtype)(value)
        if isinstance(value, complex):
            enclave_dtype(torch.complex64)
        return value

    args, kwargs = [], {"seed": seed} if call.rule.random else {}
    for parameter in internals.parameters(call.op):
        if parameter.name not in _PLACEMENT:
            value = tree.map_leaves(convert, arguments[parameter.name])
            if parameter.keyword_only:
                kwargs[parameter.name] = value
            else:
                args.append(value)
    result = call.rule.function(*args, **kwargs)
    if not isinstance(result, Mutation):
        return result, {}
    places = {id(tensor): place for place, tensor in enumerate(call.tensors)}
    if any(id(arguments[name]) not in places for name in result.written):
        raise UnsupportedError("it writes to a tensor on the CPU. Move the model to the device")
    return result.result, {places[id(arguments[n])]: new for n, new in result.written.items()}


class _Decomposing(Rehearsal):
    def __init__(self, seed: Secret | None) -> None:
        super().__init__()
        self._seed, self._draws = seed, 0

    def seed(self, drawn: Array) -> Secret:
        assert self._seed is not None, "a random op in the decomposition of one that is not"
        self._draws += 1
        return self._seed + constant([0, self._draws], INT64)

    def reads_value(self) -> None:
        raise UnsupportedError("the enclave cannot run this op, as it would read a tensor's values")


def _apply_to_tensors(
    call: OpCall, operands: list[Secret], seed: Secret | None
) -> tuple[Any, dict[int, Secret]]:
    # The draws of the ops inside are not used, and must not count: they happen only once.
    with (
        recording(_Decomposing(seed)),
        torch.no_grad(),
        torch.random.fork_rng([], seed is not None),
    ):
        stand_ins = [tensor_of(call.graph, operand) for operand in operands]
        before = [tensor.store.value for tensor in stand_ins]
        found = dict(zip(map(id, call.tensors), stand_ins, strict=True))
        args, kwargs = tree.map_leaves(lambda x: found.get(id(x), x), (call.args, call.kwargs))
        result = call.rule.function(*args, **kwargs)
        written = {
            place: secret_of(tensor)
            for place, tensor in enumerate(stand_ins)
            if tensor.store.value is not before[place]
        }
        return tree.map_leaves(_as_secret, result), written


def _as_secret(tensor: torch.Tensor | None) -> Secret | None:
    if tensor is None or isinstance(tensor, SecretTensor):
        return None if tensor is None else secret_of(tensor)
    return constant(plain_array(tensor))


def _fitted(result: Secret, target: SecretTensor) -> Secret:
    """Check the result of an in-place op, as PyTorch does."""
    if result.shape != target.geometry.shape:
        raise RuntimeError(
            f"output with shape {list(target.shape)} doesn't match the broadcast shape "
            f"{list(result.shape)}"
        )
    if not torch.can_cast(TORCH_DTYPES[result.dtype], target.dtype):
        raise RuntimeError(
            f"result type {TORCH_DTYPES[result.dtype]} can't be cast to the desired output type "
            f"{target.dtype}"
        )
    return result


def _without_repeats(op: Any, view: Geometry, new: Secret) -> tuple[Geometry, Secret]:
    """Only a fill can write to an expanded tensor."""
    if not view.repeats_elements:
        return view, new
    if op.overloadpacket not in (aten.fill, aten.fill_, aten.zero, aten.zero_):
        raise RuntimeError(
            "unsupported operation: more than one element of the written-to tensor refers to a "
            "single memory location. Please clone() the tensor before writing to it"
        )
    first = new[tuple(slice(None if stride else 1) for stride in view.strides)]
    return view._replace(shape=first.shape), first


def _wrapped(secret: Secret, dtype: torch.dtype) -> Secret:
    """Integers wrap around into the range of a narrow dtype."""
    if (limits := NARROW.get(dtype)) is None:
        return secret
    wrapped: Secret = (secret - limits.min) % 2**limits.bits + limits.min
    return wrapped


def _geometry(call: OpCall, arguments: dict[str, Any], result: Secret) -> Geometry:
    """Copies and elementwise ops keep the order of their operands' axes in memory."""
    dtype, packet = TORCH_DTYPES[result.dtype], call.op.overloadpacket
    if packet in _COPIES:
        dtype = arguments.get("dtype") or (call.tensors[0].dtype if call.tensors else dtype)
    if packet in (aten.empty_strided, aten.new_empty_strided):
        asked = Geometry(result.shape, tuple(arguments["stride"]), 0, dtype)
        return dense(result.shape, dtype, asked.order)
    if "memory_format" in arguments:
        same = call.tensors and call.tensors[0].geometry.shape == result.shape
        source = call.tensors[0].geometry if same else dense(result.shape, dtype)
        return geometries.like(source, dtype, arguments["memory_format"])
    if torch.Tag.pointwise in call.op.tags:
        return geometries.elementwise(result.shape, dtype, [x.geometry for x in call.tensors])
    return dense(result.shape, dtype)
