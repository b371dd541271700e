"""Keeps PyTorch's attention layers off their fast path for inference, which reads the mask."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from glovebox.torch.tensors import SecretTensor


def avoid_fast_paths() -> None:
    """Only for inputs on the enclave. The CPU keeps its fast path."""
    for layer in nn.TransformerEncoder, nn.TransformerEncoderLayer, nn.MultiheadAttention:
        layer.forward = _on_the_plain_path(layer.forward)


def _on_the_plain_path(forward: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(forward)
    def plain_forward(*args: Any, **kwargs: Any) -> Any:
        secret = any(isinstance(x, SecretTensor) for x in (*args, *kwargs.values()))
        if not (secret and torch.backends.mha.get_fastpath_enabled()):
            return forward(*args, **kwargs)
        torch.backends.mha.set_fastpath_enabled(False)
        try:
            return forward(*args, **kwargs)
        finally:
            torch.backends.mha.set_fastpath_enabled(True)

    return plain_forward
