"""The ops that are written in terms of others: most by PyTorch itself."""

import torch

from glovebox.torch.rules.registry import aten, composite, decompose, decomposition, overload

_STOCK = {
    "elementwise": """
        deg2rad rad2deg frac heaviside isneginf isposinf logaddexp2 logit logit_backward mvlgamma
        sinc special_entr special_log_ndtr special_xlog1py xlogy.Tensor
    """,
    "activations": """
        _prelu_kernel _prelu_kernel_backward celu elu_backward glu glu_backward hardshrink
        hardsigmoid hardsigmoid_backward hardswish hardswish_backward mish mish_backward softshrink
        threshold
    """,
    "reductions": """
        aminmax count_nonzero count_nonzero.dim_IntList nansum norm.ScalarOpt_dim renorm trace
    """,
    "matrices": """
        addr block_diag diag_embed diagonal_backward diagonal_scatter linalg_cross rot90
    """,
    "losses": """
        huber_loss huber_loss_backward smooth_l1_loss smooth_l1_loss_backward soft_margin_loss
        soft_margin_loss_backward
    """,
}
decompose(*map(overload, " ".join(_STOCK.values()).split()))


@decomposition(aten.isin.Tensor_Tensor)
def _isin(
    elements: torch.Tensor, allowed: torch.Tensor, assume_unique: bool = False, invert: bool = False
) -> torch.Tensor:
    found = (elements[..., None] == allowed.flatten()).any(-1)
    return ~found if invert else found


@composite(aten.allclose.default)
def _allclose(a: torch.Tensor, b: torch.Tensor, *tolerances: float) -> bool:
    return bool(torch.isclose(a, b, *tolerances).all())


@composite(overload("_weight_norm"))
def _weight_norm(direction: torch.Tensor, length: torch.Tensor, dim: int = 0) -> torch.Tensor:
    return direction * (length / torch.norm_except_dim(direction, 2, dim))
