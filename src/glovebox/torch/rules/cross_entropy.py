"""Cross-entropy, which PyTorch composes of other ops."""

from typing import Any

import torch

from glovebox.torch.rules.registry import aten, composite


@composite(aten.cross_entropy_loss.default)
def _cross_entropy(
    x: torch.Tensor, target: torch.Tensor, weight: torch.Tensor | None = None, *options: Any
) -> Any:
    """With class weights on the CPU, PyTorch's label smoothing would call `masked_select`."""
    if weight is not None and weight.is_cpu and not weight.requires_grad:
        weight = weight.to(target.device if x.is_cpu else x.device)
    return aten.cross_entropy_loss.default.decompose(x, target, weight, *options)
