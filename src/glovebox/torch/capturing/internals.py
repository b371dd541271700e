"""What capturing needs of PyTorch's private API."""

import torch
from torch.utils import _pytree

flatten, unflatten = _pytree.tree_flatten, _pytree.tree_unflatten


def version_of(tensor: torch.Tensor) -> int:
    """Counts the writes to it."""
    return 0 if tensor.is_inference() else int(tensor._version)
