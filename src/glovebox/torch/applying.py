"""Records an op that has a rule. This is the hot path: a repeated op costs one lookup."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from glovebox.core import tree
from glovebox.core.secret import constant, placeholder
from glovebox.core.types import INT64, TensorType
from glovebox.errors import EnclaveError, UnsupportedError
from glovebox.torch.graph import SecretStorage, graph_of
from glovebox.torch.recording import current, draw
from glovebox.torch.rules.registry import AtenRule
from glovebox.torch.tensors import SecretTensor, tensor_of, view_of
from glovebox.torch.translation import Effects, OpCall, plain_array, translate
from glovebox.torch.values import LazyCall, LazyValue, PlainInput, Traced, trace

Handler = Callable[[Sequence[Any], dict[str, Any]], Any]

_CACHED_TRANSLATIONS = 16384
# An op with a larger CPU tensor among its arguments is translated anew each time.
_CACHED_BYTES = 4096
_SEED = TensorType((2,), INT64)
_translations: dict[tuple[Any, ...], tuple[Traced, Effects]] = {}


def rule_handler(op: Any, rule: AtenRule, in_place: bool) -> Handler:
    """The function that records `op`. With `in_place`, it writes into its first argument."""
    random = rule.random or (rule.on_tensors and torch.Tag.nondeterministic_seeded in op.tags)

    def apply(args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        key: list[Any] = [apply, torch.get_default_dtype()]
        tensors: list[SecretTensor] = []
        cacheable = _describe(args, key, tensors)
        if kwargs:
            key += kwargs
            cacheable &= _describe(kwargs.values(), key, tensors)
        graph = tensors[0].store.graph if tensors else graph_of(kwargs["device"])
        if in_place and type(args[0]) is not SecretTensor:
            raise UnsupportedError(
                "a tensor on the CPU cannot take in one on the enclave, as in `total += loss`. "
                "Write `total = total + loss`, or make it with device=device"
            )
        direct, inputs = current.recorder is not None, []
        for tensor in tensors:
            store = tensor.store
            if store.graph is not graph:
                raise EnclaveError(
                    f"its tensors are on different enclaves, {graph.device} and {tensor.device}. "
                    "Keep a model and its data on one"
                )
            direct |= store.streamed
            inputs.append(store.value)
        drawn = draw(_generator(args, kwargs)) if random else None
        if direct:
            graph.before_op(op, inputs)
            return _apply_now(OpCall(op, rule, in_place, graph, args, kwargs, tensors), drawn)

        if (found := _translations.get(name := tuple(key))) is None:
            found = _trace(OpCall(op, rule, in_place, graph, args, kwargs, tensors), random)
            if len(_translations) >= _CACHED_TRANSLATIONS:
                _translations.clear()
            if cacheable:
                _translations[name] = found
            else:
                graph.before_input(sum(plain.source.nbytes for plain in found[0].constants))
        (fragment, constants, outputs), (geometries, written, structure) = found
        graph.before_op(fragment, inputs)
        if drawn is not None:
            constants = [PlainInput(object(), drawn), *constants]
        call = LazyCall(fragment, inputs, constants)
        if structure is True and not written:
            store = SecretStorage(graph, geometries[0], LazyValue(call, 0, *outputs[0]))
            return view_of(store, geometries[0])
        for index, place in enumerate(written, len(geometries)):
            tensors[place].store.replace(LazyValue(call, index, *outputs[index]))
        if in_place:
            return args[0]
        new = [
            view_of(SecretStorage(graph, geometry, LazyValue(call, i, *outputs[i])), geometry)
            for i, geometry in enumerate(geometries)
        ]
        return _structured(structure, new)

    return apply


def _describe(values: Iterable[Any], key: list[Any], tensors: list[SecretTensor]) -> bool:
    """Add to `key` all that a translation depends on. False if it is not worth keeping."""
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
            key.append(value.hex())
        elif kind is list or kind is tuple:
            key += list, len(value)
            cacheable &= _describe(value, key, tensors)
        elif isinstance(value, torch.Tensor):
            array = plain_array(_checked(value))
            small = array.nbytes <= _CACHED_BYTES
            key += value.dtype, array.shape, array.tobytes() if small else object()
            cacheable &= small
        elif kind is not torch.Generator:
            key += kind, value
    return cacheable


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


def _trace(call: OpCall, random: bool) -> tuple[Traced, Effects]:
    movable = list(map(_is_movable, call.tensors))
    # The translation of x * x serves x * y too, so each operand gets an object of its own.
    separate = [view_of(tensor.store, tensor.geometry) for tensor in call.tensors]
    remaining = iter(separate)
    args, kwargs = tree.map_leaves(
        lambda x: next(remaining) if isinstance(x, SecretTensor) else x, (call.args, call.kwargs)
    )
    call = call._replace(args=args, kwargs=kwargs, tensors=separate)
    stores = [tensor.store for tensor in call.tensors]
    inputs = [store.value.form.placeholder(store.type) for store in stores]
    stored = [store.value.form.applied(x) for store, x in zip(stores, inputs, strict=True)]
    seed = placeholder(_SEED) if random else None
    outputs, effects = translate(call, stored, seed, movable)
    return trace(outputs, inputs if seed is None else [*inputs, seed]), effects


def _apply_now(call: OpCall, drawn: Any) -> Any:
    """Apply the rule to the tensors' own Secrets, which a recorder or a pass over rows needs."""
    seed = None
    if drawn is not None:
        seed = constant(drawn) if current.recorder is None else current.recorder.seed(drawn)
    stored = [tensor.store.secret for tensor in call.tensors]
    outputs, (geometries, written, structure) = translate(call, stored, seed, [False] * len(stored))
    for place, secret in zip(written, outputs[len(geometries) :], strict=True):
        call.tensors[place].store.secret = secret
    new = [tensor_of(call.graph, *pair) for pair in zip(outputs, geometries, strict=False)]
    return call.args[0] if call.in_place else _structured(structure, new)


def _structured(structure: Any, tensors: list[SecretTensor]) -> Any:
    remaining = iter(tensors)
    return tree.map_leaves(lambda leaf: leaf and next(remaining), structure)
