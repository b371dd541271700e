"""Lets Hugging Face's models run as they are. Nothing changes for a model that is on the CPU.

This never imports their libraries, which is slow. It adapts those that the user has imported.
"""

import copy
import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.modules.module import register_module_parameter_registration_hook

from glovebox.errors import PolicyError, UnsupportedError
from glovebox.torch.internals import DEVICE_TYPE
from glovebox.torch.tensors import SecretTensor

_GENERATE = (
    "generate looks at its prompt's padding, and after each token at whether to stop, and the "
    "grant does not allow that. Make a fixed number of tokens in a loop, and export them for the "
    "owner: docs/pytorch-text.md shows how"
)
# The modules that move the model that they are given to a device of their own choice.
_MOVERS = {
    "transformers.trainer": (
        "transformers' Trainer would move this model out of the enclave. Write the loop yourself: "
        "for each batch of a gb.torch.DataLoader, call model(**batch).loss.backward(), "
        "optimizer.step() and optimizer.zero_grad()"
    ),
    "transformers.pipelines.base": (
        "this pipeline would move the model out of the enclave. For text of your own, pass "
        "device=model.device. For sealed text, call the model on batches of table.tokens(column)"
    ),
}


def _also_for_secrets(is_fake_tensor: Callable[[Any], bool]) -> Callable[[Any], bool]:
    """transformers branches on the values of masks and ids, unless it finds that they have none."""
    return lambda x: isinstance(x, SecretTensor) or is_fake_tensor(x)


def _saving_a_copy(save: Callable[..., Any]) -> Callable[..., Any]:
    """safetensors reads a tensor's memory by its address."""

    def save_pretrained(model: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        if any(isinstance(weight, SecretTensor) for weight in model.parameters()):
            model = copy.deepcopy(model).cpu()
        return save(model, *args, **kwargs)

    return save_pretrained


def _refusing_device_map(warm_up: Callable[..., Any]) -> Callable[..., Any]:
    """This is the first step of `from_pretrained` that touches the device."""

    def checked(model: Any, devices: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        if any(str(device).startswith(DEVICE_TYPE) for device in devices.values()):
            raise UnsupportedError(
                "from_pretrained cannot load straight into an enclave. Leave out device_map, and "
                "then call model.to(device)"
            )
        return warm_up(model, devices, *args, **kwargs)

    return checked


def _explaining_refusals(generate: Callable[..., Any]) -> Callable[..., Any]:
    def explained(*args: Any, **kwargs: Any) -> Any:
        try:
            return generate(*args, **kwargs)
        except PolicyError as error:
            raise PolicyError(_GENERATE) from error

    return explained


# What has yet to be wrapped: a module, a class in it or None, a function of that, and the wrapper.
_waiting: list[tuple[str, str | None, str, Callable[[Any], Any]]] = [
    ("transformers.utils.import_utils", None, "is_fake_tensor", _also_for_secrets),
    ("transformers.modeling_utils", "PreTrainedModel", "save_pretrained", _saving_a_copy),
    ("transformers.modeling_utils", None, "caching_allocator_warmup", _refusing_device_map),
    ("transformers.generation.utils", "GenerationMixin", "generate", _explaining_refusals),
    ("peft.peft_model", "PeftModel", "save_pretrained", _saving_a_copy),
]


def adapt_libraries() -> None:
    """Now, and again whenever a model is built: a library may be imported after the device."""
    _wrap_imported()
    register_module_parameter_registration_hook(lambda *_: _wrap_imported())


def _wrap_imported() -> None:
    for entry in list(_waiting):
        module, cls, name, wrapper = entry
        owner = getattr(sys.modules.get(module), cls, None) if cls else sys.modules.get(module)
        if (original := getattr(owner, name, None)) is not None:
            setattr(owner, name, functools.wraps(original)(wrapper(original)))
            _waiting.remove(entry)


def drop_hub_kernels(model: torch.nn.Module) -> None:
    """`from_pretrained` may put in compiled kernels, which cannot reach the enclave's memory.

    Call this before the first weight moves: transformers can then no longer take them out.
    """
    for part in model.modules():
        if hasattr(part, "reset_kernels") and part.use_kernels:
            part.reset_kernels()


def refuse_implicit_move() -> None:
    """Raise if it is a Trainer or a pipeline that converts a model. Only the stack can tell."""
    frame = inspect.currentframe()
    while frame:
        if frame.f_code.co_name == "__init__" and frame.f_globals.get("__name__") in _MOVERS:
            raise UnsupportedError(_MOVERS[frame.f_globals["__name__"]])
        frame = frame.f_back
