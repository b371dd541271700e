"""Records an op that has a rule. This is the hot path: a repeated op costs one lookup."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from glovebox.core import tree
from glovebox.core.secret import constant, placeholder
from glovebox.core.types import TensorType
from glovebox.errors import EnclaveError, UnsupportedError
from glovebox.torch.graph import SecretStorage, graph_of
from glovebox.torch.provenance import DataOrigin
from glovebox.torch.recording import current, draw
from glovebox.torch.rules.registry import AtenRule, aten
from glovebox.torch.tensors import SecretTensor, tensor_of, view_of
from glovebox.torch.translation import Effects, OpCall, plain_array, translate
from glovebox.torch.values import LazyCall, LazyValue, PlainInput, TracedOp, plain_input, trace

Handler = Callable[[Sequence[Any], dict[str, Any]], Any]

# The bytes that cached translations may take, and roughly what one takes beside its constants.
_CACHE_BYTES, _ENTRY_BYTES = 64 << 20, 4096
# An op with a larger CPU tensor among its arguments is translated anew each time.
_KEYED_BYTES = 4096
_FLOATS = {torch.float32, torch.float64}
# An optimizer gives these new floats in every step. So one translation takes them as inputs.
_ARITHMETIC = {aten.add, aten.sub, aten.mul, aten.div, aten.addcmul, aten.addcdiv}


class _Translations(dict[tuple[Any, ...], tuple[TracedOp, Effects]]):
    """Starts afresh when it is full, which keeps a hit as cheap as a dict's."""

    size = 0

    def add(self, key: tuple[Any, ...], translation: tuple[TracedOp, Effects], size: int) -> None:
        if self.size > _CACHE_BYTES:
            self.clear()
            self.size = 0
        self[key] = translation
        self.size += size + _ENTRY_BYTES


_translations = _Translations()


def rule_handler(op: Any, rule: AtenRule, in_place: bool) -> Handler:
    """The function that records `op`. With `in_place`, it writes into its first argument."""
    random = rule.random or (rule.on_tensors and torch.Tag.nondeterministic_seeded in op.tags)
    is_arithmetic = op.overloadpacket in _ARITHMETIC and not rule.on_tensors

    def apply(args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        key: list[Any] = [apply, torch.get_default_dtype()]
        tensors: list[SecretTensor] = []
        floats: list[float] = []
        cacheable = _describe(args, key, tensors, floats)
        if kwargs:
            key += kwargs
            cacheable &= _describe(kwargs.values(), key, tensors, floats)
        graph = tensors[0].store.graph if tensors else graph_of(kwargs["device"])
        if in_place and type(args[0]) is not SecretTensor:
            raise UnsupportedError(
                "a tensor on the CPU cannot take in one on the enclave, as in `total += loss`. "
                "Write `total = total + loss`, or make it with device=device"
            )
        direct, inputs, source = current.recorder is not None, [], None
        for tensor in tensors:
            store = tensor.store
            if store.graph is not graph:
                raise EnclaveError(
                    f"its tensors are on different enclaves, {graph.device} and {tensor.device}. "
                    "Keep a model and its data on one"
                )
            direct |= store.streamed
            inputs.append(store.value)
            source = source or store.source
        if source is not None:
            source.meet(tensors)
        drawn = draw(_generator(args, kwargs)) if random else None
        if direct:
            if current.recorder is None:
                graph.before_op(op, inputs)
            op_call = OpCall(op, rule, in_place, graph, args, kwargs, tensors)
            return _apply_now(op_call, drawn, source)

        given = [] if drawn is None else [PlainInput(object(), drawn)]
        if floats and is_arithmetic and (dtype := _common_float(args)) is not None:
            given += [_float_input(number.hex(), dtype) for number in floats]
        elif floats:
            key += map(float.hex, floats)
        if (found := _translations.get(name := tuple(key))) is None:
            found = _trace(OpCall(op, rule, in_place, graph, args, kwargs, tensors), random, given)
            size = sum(plain.source.nbytes for plain in found[0].constants)
            graph.before_input(size)
            if cacheable:
                _translations.add(name, found, size)
        (fragment, constants, outputs), (geometries, written, structure) = found
        graph.before_op(fragment, inputs)
        call = LazyCall(fragment, inputs, given + constants if given else constants)
        if structure is True and not written:
            value = LazyValue(call, 0, *outputs[0])
            return view_of(SecretStorage(graph, geometries[0], value, None, source), geometries[0])
        _require_apart(tensors, written)
        for index, place in enumerate(written, len(geometries)):
            tensors[place].store.replace(LazyValue(call, index, *outputs[index]))
        if in_place:
            return args[0]
        new = [
            SecretStorage(graph, geometry, LazyValue(call, i, *outputs[i]), None, source)
            for i, geometry in enumerate(geometries)
        ]
        return _structured(structure, [view_of(store, store.geometry) for store in new])

    return apply


def _describe(
    values: Iterable[Any], key: list[Any], tensors: list[SecretTensor], floats: list[float]
) -> bool:
    """Add to `key` all that a translation depends on but `floats`. False if it is too large."""
    cacheable = True
    for value in values:
        kind = type(value)
        if kind is SecretTensor:
            store = value.store
            if store.pending is not None:
                store.pending(store)
            tensors.append(value)
            if value.geometry is store.geometry:
                key += value.geometry, store.value.form
            else:
                key += value.geometry, store.value.form, store.geometry, _is_movable(value)
        elif kind is int or value is None:
            key.append(value)
        elif kind is float:
            key.append(float)
            floats.append(value)
        elif kind is list or kind is tuple:
            key += list, len(value)
            cacheable &= _describe(value, key, tensors, floats)
        elif isinstance(value, torch.Tensor):
            array = plain_array(_checked(value))
            small = array.nbytes <= _KEYED_BYTES
            key += value.dtype, array.shape, array.tobytes() if small else object()
            cacheable &= small
        elif kind is not torch.Generator:
            key += kind, value
    return cacheable


def _common_float(args: Sequence[Any]) -> torch.dtype | None:
    """The dtype that Python's floats take in this op, if all of its tensors have that one."""
    dtypes = {arg.dtype for arg in args if isinstance(arg, torch.Tensor)}
    return dtypes.pop() if len(dtypes) == 1 and dtypes <= _FLOATS else None


@functools.lru_cache(256)
def _float_input(number: str, dtype: torch.dtype) -> PlainInput:
    return plain_input(torch.tensor(float.fromhex(number), dtype=dtype, device="cpu").numpy())


def _is_movable(tensor: SecretTensor) -> bool:
    """Whether this may be one batch of many, cut from stored rows or written among others."""
    store = tensor.store
    return not tensor.requires_grad and (store.value.handle is not None or store.overwritten)


def _checked(plain: torch.Tensor) -> torch.Tensor:
    if plain.requires_grad and plain.ndim and torch.is_grad_enabled():
        raise UnsupportedError(
            "it got one tensor on the enclave, and one on the CPU that needs a gradient. Call "
            "model.to(device) first"
        )
    return plain


def _generator(args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    return next((x for x in (*args, *kwargs.values()) if isinstance(x, torch.Generator)), None)


def _trace(call: OpCall, random: bool, given: list[PlainInput]) -> tuple[TracedOp, Effects]:
    """`given` is the seed of a `random` op, or else the op's floats if those are to be inputs."""
    stores = [tensor.store for tensor in call.tensors]
    inputs = [store.value.form.placeholder(store.type) for store in stores]
    stored = [store.value.form.applied(x) for store, x in zip(stores, inputs, strict=True)]
    extra = [placeholder(TensorType(array.shape, array.dtype)) for _, array in given]
    # The translation of x * x serves x * y too, so each operand gets an object of its own.
    separate = [view_of(tensor.store, tensor.geometry) for tensor in call.tensors]
    tensors, floats = iter(separate), iter([] if random else extra)

    def stand_in(value: Any) -> Any:
        if isinstance(value, SecretTensor):
            return next(tensors)
        return next(floats, value) if type(value) is float else value

    args, kwargs = tree.map_leaves(stand_in, (call.args, call.kwargs))
    outputs, effects = translate(
        call._replace(args=args, kwargs=kwargs, tensors=separate),
        stored,
        seed=extra[0] if random else None,
        movable=list(map(_is_movable, call.tensors)),
    )
    return trace(outputs, inputs + extra), effects


def _apply_now(call: OpCall, drawn: Any, source: DataOrigin | None) -> Any:
    """Apply the rule to the tensors' own Secrets, which a recorder or a pass over rows needs."""
    seed = None
    if drawn is not None:
        seed = constant(drawn) if current.recorder is None else current.recorder.seed(drawn)
    stored = [tensor.store.secret for tensor in call.tensors]
    outputs, (geometries, written, structure) = translate(call, stored, seed, [False] * len(stored))
    _require_apart(call.tensors, written)
    for place, secret in zip(written, outputs[len(geometries) :], strict=True):
        call.tensors[place].store.secret = secret
    new = [tensor_of(call.graph, *pair, source) for pair in zip(outputs, geometries, strict=False)]
    return call.args[0] if call.in_place else _structured(structure, new)


def _require_apart(tensors: list[SecretTensor], written: list[int]) -> None:
    """Each write replaces a whole storage, so a second would undo the first."""
    if len(written) > 1 and len({tensors[place].store for place in written}) < len(written):
        raise UnsupportedError("it writes to two views of one tensor. Clone one of them")


def _structured(structure: Any, tensors: list[SecretTensor]) -> Any:
    remaining = iter(tensors)
    return tree.map_leaves(lambda leaf: leaf and next(remaining), structure)
