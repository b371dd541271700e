"""`model.to(device)` and `model.cpu()`.

For a tensor subclass, PyTorch would make new parameters. That unties shared weights, and leaves an
earlier optimizer with the old ones. So a parameter that crosses keeps its identity here.
"""

from collections.abc import Callable
from typing import Any

import torch

from glovebox.torch import internals
from glovebox.torch.huggingface import drop_hub_kernels, refuse_implicit_move
from glovebox.torch.reading import read_together
from glovebox.torch.tensors import OWN_ATTRIBUTES, SecretTensor


class _Conversion:
    def __init__(
        self, convert: Callable[[torch.Tensor], torch.Tensor], model: torch.nn.Module
    ) -> None:
        self._convert, self._model, self._entered = convert, model, False

    def __call__(self, tensor: torch.Tensor) -> torch.Tensor:
        result = self._convert(tensor)
        crosses = isinstance(result, SecretTensor) != isinstance(tensor, SecretTensor)
        if not (crosses and isinstance(tensor, torch.nn.Parameter)):
            return result
        if isinstance(result, SecretTensor) and not self._entered:
            self._entered = True
            drop_hub_kernels(self._model)
        moved = torch.nn.Parameter(result, tensor.requires_grad)
        if tensor.grad is not None:
            moved.grad = self._convert(tensor.grad)
        internals.become(tensor, moved, OWN_ATTRIBUTES)
        return tensor


def convert_module(original: Callable[..., Any], module: torch.nn.Module, convert: Any) -> Any:
    """A model leaves the enclave whole or not at all."""
    if isinstance(convert, _Conversion):
        return original(module, convert)
    weights = list(module.parameters())
    tensors = [*weights, *module.buffers(), *(weight.grad for weight in weights)]
    if secret := [tensor for tensor in tensors if isinstance(tensor, SecretTensor)]:
        refuse_implicit_move()
    with read_together(secret):
        return original(module, _Conversion(convert, module))
