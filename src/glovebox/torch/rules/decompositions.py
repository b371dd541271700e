"""The ops that are written in terms of others: most by PyTorch itself."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

from glovebox.core import tree
from glovebox.core.types import require
from glovebox.torch import internals
from glovebox.torch.rules.registry import aten, composite, decompose, decomposition, overload

_STOCK = {
    "elementwise": """
        deg2rad rad2deg frac heaviside isneginf isposinf logaddexp2 logit logit_backward mvlgamma
        sinc special_entr special_log_ndtr special_xlog1py special_xlog1py.other_scalar
        special_xlog1py.self_scalar xlogy.Tensor xlogy.Scalar_Other xlogy.Scalar_Self
    """,
    "activations": """
        _prelu_kernel _prelu_kernel_backward celu elu_backward glu glu_backward hardshrink
        hardsigmoid hardswish hardswish_backward mish softshrink
        threshold
    """,
    "reductions": """
        aminmax count_nonzero count_nonzero.dim_IntList nansum norm.ScalarOpt_dim renorm
    """,
    "matrices": """
        _euclidean_dist addr block_diag channel_shuffle diag_embed linalg_cross rot90
    """,
    "random": "cauchy",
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


def _copy_of_view(view: Any, *args: Any, **kwargs: Any) -> Any:
    return tree.map_leaves(torch.clone, view(*args, **kwargs))


for _name in (
    *("alias", "diagonal", "expand", "narrow", "permute", "split_with_sizes", "squeeze"),
    *("squeeze.dim", "t", "transpose.int", "unbind.int", "unfold", "unsqueeze", "view"),
):
    _packet, _, _variant = _name.partition(".")
    _copy = overload(f"{_packet}_copy.{_variant}")
    decomposition(_copy)(functools.partial(_copy_of_view, overload(_name)))


@decomposition(aten.trace.default)
def _trace(x: torch.Tensor) -> torch.Tensor:
    require(x.ndim == 2, f"it takes a matrix, not shape {tuple(x.shape)}")
    return x.diagonal().sum()


@decomposition(aten.diagonal_scatter.default)
def _diagonal_scatter(x: torch.Tensor, diagonal: torch.Tensor, *place: int) -> torch.Tensor:
    result = x.clone()
    result.diagonal(*place).copy_(diagonal)
    return result


@decomposition(aten.diagonal_backward.default)
def _diagonal_backward(g: torch.Tensor, shape: Sequence[int], *place: int) -> torch.Tensor:
    return _diagonal_scatter(g.new_zeros(shape), g, *place)


@decomposition(aten.ldexp.Tensor)
def _ldexp(x: torch.Tensor, exponent: torch.Tensor) -> torch.Tensor:
    dtype = torch.result_type(x, exponent)
    scaled = x.double() * exponent.double().exp2()
    return scaled.to(dtype if dtype.is_floating_point else torch.get_default_dtype())


@decomposition(aten.geometric.default)
def _geometric(x: torch.Tensor, p: float, generator: Any = None) -> torch.Tensor:
    require(0 < p < 1, f"p must be between 0 and 1, not {p}")
    waits = torch.empty_like(x, dtype=torch.float64).exponential_(-math.log1p(-p))
    return (waits.floor() + 1).to(x.dtype)


@composite(aten.one_hot.default)
def _one_hot(labels: torch.Tensor, num_classes: int = -1) -> torch.Tensor:
    """A label that is out of range gives a row of the smallest integer, as a lookup does."""
    require(labels.dtype == torch.int64, f"one_hot takes int64, not {labels.dtype}; use .long()")
    if num_classes == -1:
        num_classes = int(labels.max()) + 1
    labels = labels[..., None]
    hits = (labels == torch.arange(num_classes, device=labels.device)).long()
    return hits.where((labels >= 0) & (labels < num_classes), torch.iinfo(torch.int64).min)


# PyTorch has no decompositions of their gradients, so autograd differentiates their own.
for _name in ("multi_margin_loss", "multilabel_margin_loss_forward", "grid_sampler_2d"):
    composite(overload(_name))(internals.stock_decomposition(overload(_name)))
