"""Finds the handler of each ATen op: its rule, a view, or a variant of an op that has a rule."""

import functools
import threading
from collections.abc import Sequence
from typing import Any

import torch

from glovebox.core import tree
from glovebox.errors import Error, UnsupportedError
from glovebox.torch import internals
from glovebox.torch.aliasing import ALIASING, resize, view_handler
from glovebox.torch.applying import Handler, rule_handler
from glovebox.torch.internals import DEVICE_TYPE, parameters
from glovebox.torch.refusals import located
from glovebox.torch.rules.registry import COMPOSITES, RULES, aten, overload
from glovebox.torch.tensors import SecretTensor
from glovebox.torch.transfers import TRANSFERS

_handlers: dict[Any, Handler] = {
    **ALIASING,
    **TRANSFERS,
    overload("_unsafe_view"): view_handler(aten.view.default),
    aten.unsafe_split.Tensor: view_handler(aten.split.Tensor),
    aten.unsafe_split_with_sizes.default: view_handler(aten.split_with_sizes.default),
}
_SIZED_BY_VALUES = (
    "the size of its result would depend on secret values. Keep the shape: use torch.where, or "
    "multiply by a mask. To drop rows, filter the table"
)
_NO_RULE = (
    "the enclave has no translation for this op. Write it with other ops: docs/pytorch-ops.md "
    "lists those that run"
)

# By how an op's name starts.
_REMEDIES = {
    "_amp_": "loss scaling branches on secret values, and float32 needs none. Pass enabled=False "
    "to GradScaler",
    "_fused_ada": "the enclave fuses an optimizer's update by itself. Leave out fused=True",
    "_fused_sgd": "the enclave fuses an optimizer's update by itself. Leave out fused=True",
    "linalg_qr": f"{_NO_RULE}. For nn.init.orthogonal_, call it before model.to(device)",
    "_sparse_": "the enclave has no sparse tensors. Use dense ones",
}


class _ThreadState(threading.local):
    # How many ops are inside each other. An error names the outermost.
    depth = 0


_thread = _ThreadState()


def dispatch(op: Any, types: Any, args: Sequence[Any], kwargs: dict[str, Any] | None = None) -> Any:
    """The tensors' `__torch_dispatch__`."""
    _thread.depth += 1
    try:
        handler = _handlers.get(op) or _handlers.setdefault(op, _find(op))
        return handler(args, kwargs or {})
    except Error as error:
        raise (located(error, op) if _thread.depth == 1 else error) from None
    finally:
        _thread.depth -= 1


def _find(op: Any) -> Handler:
    name, own = op.overloadpacket.__name__, parameters(op)
    in_place = bool(own) and own[0].written and name.endswith("_") and not name.endswith("__")
    if op in RULES:
        return _placed(op, rule_handler(op, RULES[op], in_place))
    if op in COMPOSITES:  # Only in inference mode do these come this far.
        return lambda args, kwargs: COMPOSITES[op](*args, **kwargs)
    if internals.is_composite(op):
        return lambda args, kwargs: op.decompose(*args, **kwargs)
    if op.is_view or torch.Tag.inplace_view in op.tags:
        return view_handler(op, in_place)
    if name.startswith("_foreach_"):
        return lambda args, kwargs: internals.generic_kernel(op)(*args, **kwargs)
    if in_place and (functional := _functional(op, name[:-1])):
        return rule_handler(functional, RULES[functional], in_place=True)
    outs = [parameter.name for parameter in own if parameter.keyword_only and parameter.written]
    if outs and (functional := _functional(op, name)):
        return _out_handler(functional, outs)
    reason = _SIZED_BY_VALUES if torch.Tag.dynamic_output_shape in op.tags else _NO_RULE
    reason = next((text for start, text in _REMEDIES.items() if name.startswith(start)), reason)
    raise UnsupportedError(reason if _thread.depth == 1 else f"it needs {op}, and {reason}")


def _functional(op: Any, name: str) -> Any:
    """The overload of `name` with a rule that takes the same arguments as `op`, if there is one."""

    def signature(op: Any) -> list[str]:
        return [p.type for p in parameters(op) if not (p.keyword_only and p.written)]

    packet, wanted = getattr(aten, name, None), signature(op)
    known = [getattr(packet, variant) for variant in packet.overloads()] if packet else []
    for candidate in filter(RULES.__contains__, known):
        extra = parameters(candidate)[len(wanted) :]
        if signature(candidate)[: len(wanted)] == wanted and all(p.keyword_only for p in extra):
            return candidate
    return None


def _out_handler(functional: Any, outs: list[str]) -> Handler:
    takes = {parameter.name for parameter in parameters(functional)}

    def apply(args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        kwargs = dict(kwargs)
        targets = [kwargs.pop(name) for name in outs]
        if not all(isinstance(target, SecretTensor) for target in tree.leaves(targets)):
            raise UnsupportedError("out= must be on the device too. Or use the op's result")
        first = tree.leaves(targets)[0]
        if "device" in takes:
            kwargs["device"] = first.device
        if "dtype" in takes and kwargs.get("dtype") is None:
            kwargs["dtype"] = first.dtype
        results = tree.leaves(functional(*args, **kwargs))
        for target, result in zip(tree.leaves(targets), results, strict=True):
            if not torch.can_cast(result.dtype, target.dtype):
                raise RuntimeError(
                    f"result type {result.dtype} can't be cast to the desired output type "
                    f"{target.dtype}"
                )
            resize(target, result.shape).copy_(result)
        return targets[0] if len(targets) == 1 else tuple(targets)

    return apply


def _placed(op: Any, handler: Handler) -> Handler:
    """Honours a `device` argument that is not the enclave, as in zeros_like(x, device="cpu")."""
    if not any(parameter.name == "device" for parameter in parameters(op)):
        return handler

    def apply(args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        device = kwargs.get("device")
        if device is None or not args or not isinstance(args[0], SecretTensor):
            return handler(args, kwargs)
        if device.type == DEVICE_TYPE and device.index in (None, args[0].device.index):
            return handler(args, kwargs)
        return op(torch.empty_like(args[0].to("meta"), device=device), *args[1:], **kwargs)

    return apply


def register_kernels() -> list[Any]:
    """Ops that take no tensor on the device, such as `zeros`, reach it by PyTorch's dispatcher.

    The kernels last as long as the libraries that this returns.
    """
    library, fallback = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")

    def kernel(op: Any, *args: Any, **kwargs: Any) -> Any:
        return dispatch(op, (), args, kwargs)

    for op in RULES:
        if not any("Tensor" in parameter.type for parameter in parameters(op)):
            library.impl(op, functools.partial(kernel, op), internals.KERNELS)
    for op in overload("_copy_from"), overload("_local_scalar_dense"):  # For `torch.tensor`.
        library.impl(op, functools.partial(kernel, op), internals.KERNELS)
    for op, function in COMPOSITES.items():
        library.impl(op, function, internals.BEFORE_AUTOGRAD)
    fallback.fallback(kernel, internals.KERNELS)
    return [library, fallback]
