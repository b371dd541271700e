"""Every use of PyTorch's private API, so that an upgrade has one file to check."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch._decomp import decomposition_table
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

DEVICE_TYPE = "glovebox"
# Dispatch keys: the device's kernels, and what runs before autograd sees an op.
KERNELS, BEFORE_AUTOGRAD = "PrivateUse1", "AutogradPrivateUse1"

make_wrapper = torch.Tensor._make_wrapper_subclass
no_torch_function = torch._C._disabled_torch_function_impl
# The setter of `Tensor.data`. It copies the metadata, and keeps the version and the autograd state.
set_metadata = torch._C.TensorBase.data.__set__


class SchemaArgument(NamedTuple):
    """One argument in an op's schema."""

    name: str
    type: str
    default: Any
    keyword_only: bool
    written: bool


@functools.cache
def parameters(op: Any) -> tuple[SchemaArgument, ...]:
    return tuple(
        SchemaArgument(arg.name, str(arg.real_type), _default(arg), arg.kwarg_only, arg.is_write)
        for arg in op._schema.arguments
    )


def _default(argument: Any) -> Any:
    """A schema gives a dtype as a number. The only one that is a default is int64."""
    is_dtype = argument.name == "dtype" and argument.default_value is not None
    return torch.int64 if is_dtype else argument.default_value


def is_overload(op: Any) -> bool:
    return isinstance(op, torch._ops.OpOverload)


def stock_decomposition(op: Any) -> Callable[..., Any]:
    """PyTorch's own definition of an op in terms of others."""
    found: Callable[..., Any] = decomposition_table[op]
    return found


def is_composite(op: Any) -> bool:
    """Whether PyTorch splits the op into others before autograd sees it."""
    return bool(op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd))


def generic_kernel(op: Any) -> Callable[..., Any]:
    """PyTorch's kernel for devices that have none of their own."""
    return functools.partial(op._op_dk, torch._C.DispatchKey.CompositeExplicitAutograd)


def backward_node() -> str | None:
    """The name of the node that autograd is running, if any."""
    node = torch._C._current_autograd_node()
    return None if node is None else str(node.name())


def register_backend(module: object, guard: object) -> None:
    _setup_privateuseone_for_python_backend(DEVICE_TYPE, module, device_guard=guard)


def backend_is_taken() -> bool:
    return torch._C._get_privateuse1_backend_name() not in ("privateuseone", DEVICE_TYPE)


def become(parameter: Any, other: Any, own: tuple[str, ...]) -> None:
    """Give a parameter the class, data and `own` attributes of `other`, which is used up.

    `torch.utils.swap_tensors` refuses a parameter that an old graph or a weak reference holds.
    """
    for hook in (parameter._backward_hooks or {}).values():
        other.register_hook(hook)
    for hook in (parameter._post_accumulate_grad_hooks or {}).values():
        other.register_post_accumulate_grad_hook(hook)
    ours, theirs = vars(parameter), vars(other)
    for name in (*own, "_is_param"):
        old, new = ours.pop(name, None), theirs.pop(name, None)
        ours.update({} if new is None else {name: new})
        theirs.update({} if old is None else {name: old})
    parameter.__class__, other.__class__ = other.__class__, parameter.__class__
    torch._C._swap_tensor_impl(parameter, other)


def wrap_module_conversion(wrapper: Callable[..., Any]) -> None:
    """Route `Module.to`, `cpu`, `double` and so on through `wrapper(original, module, convert)`."""
    original = torch.nn.Module._apply

    @functools.wraps(original)
    def convert_module(module: Any, fn: Any, recurse: bool = True) -> Any:
        return wrapper(functools.partial(original, recurse=recurse), module, fn)

    torch.nn.Module._apply = convert_module


def wrap_saving(opener: Callable[..., Any], saver: Callable[..., None]) -> None:
    """Route `torch.save` through `opener(original, file)` and `saver(original, state, ...)`."""
    module = torch.serialization
    module._open_zipfile_writer = functools.partial(opener, module._open_zipfile_writer)
    module._save = functools.partial(saver, module._save)


class BackendModule:
    """What PyTorch expects of `torch.glovebox`. Seeds come from the CPU's generator."""

    def __init__(self, count: Callable[[], int]) -> None:
        self.device_count = count

    def is_initialized(self) -> bool:
        return True

    def is_available(self) -> bool:
        """Libraries that look for an accelerator must not pick this one, nor pin memory for it."""
        return False

    def current_device(self) -> int:
        return 0

    def _is_in_bad_fork(self) -> bool:
        return False

    def manual_seed_all(self, seed: int) -> None:
        """The device has no generator of its own."""

    def get_rng_state(self, device: object = None) -> Any:
        return torch.get_rng_state()

    def set_rng_state(self, state: Any, device: object = None) -> None:
        torch.set_rng_state(state)

    def get_amp_supported_dtype(self) -> list[Any]:
        """With none, `autocast` warns and leaves the dtypes alone."""
        return []


def mark_stepped(optimizer: Any) -> None:
    """Or a scheduler would warn that it is ahead of the optimizer."""
    optimizer._opt_called = True


def has_step_hooks(optimizer: Any) -> bool:
    return bool(optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)
