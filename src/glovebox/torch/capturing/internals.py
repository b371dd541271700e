"""What capturing needs of PyTorch's private API."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.utils import _pytree

flatten, unflatten = _pytree.tree_flatten, _pytree.tree_unflatten


def version_of(tensor: torch.Tensor) -> int:
    """Counts the writes to it."""
    return 0 if tensor.is_inference() else int(tensor._version)


def global_hooks() -> list[object]:
    """The dicts of the hooks that run for every module, or for every optimizer."""
    modules = sys.modules["torch.nn.modules.module"], sys.modules["torch.optim.optimizer"]
    found = [x for module in modules for name, x in vars(module).items() if "_global_" in name]
    return [hooks for hooks in found if isinstance(hooks, dict)]


def first_after_step(optimizer: Any, hook: Callable[..., None]) -> Any:
    """As `register_step_post_hook`, but the hook runs before the others."""
    handle = optimizer.register_step_post_hook(hook)
    optimizer._optimizer_step_post_hooks.move_to_end(handle.id, last=False)
    return handle


def gradient_hooks(leaf: torch.Tensor) -> list[object]:
    """The dicts of a leaf's hooks. PyTorch makes each when it is first used, and then keeps it."""
    leaf.register_hook(print).remove()
    leaf.register_post_accumulate_grad_hook(print).remove()
    return [leaf._backward_hooks, leaf._post_accumulate_grad_hooks]
