"""The common losses, and their gradients. PyTorch composes cross-entropy of `nll_loss`."""

from glovebox.core.secret import Secret
from glovebox.core.types import require
from glovebox.ops.codes import check_lookup
from glovebox.primitives import elementwise as primitives
from glovebox.primitives.select import mask
from glovebox.torch.rules.activations import softplus
from glovebox.torch.rules.elementwise import clamp
from glovebox.torch.rules.indexing import marked
from glovebox.torch.rules.operands import cast, floating, full, positions, resized
from glovebox.torch.rules.reductions import mean, total
from glovebox.torch.rules.registry import aten, rule

_NONE, _MEAN = 0, 1  # Values of the ops' `reduction`. The third is the sum.


def _reduced(losses: Secret, reduction: int) -> Secret:
    if reduction == _NONE:
        return losses
    return mean(losses) if reduction == _MEAN else total(losses)


def _for_each(g: Secret, count: int, reduction: int) -> Secret:
    """The gradient of each element's loss, from that of the reduced loss."""
    return g / count if reduction == _MEAN else g


def _labelled(
    x: Secret, target: Secret, weight: Secret | None, ignore_index: int
) -> tuple[Secret, Secret, int]:
    """Where the labels are in `x`, each label's weight, and the axis of the classes, which is kept.

    An ignored label is nowhere and weighs 0. One that is out of range weighs NaN.
    """
    require(x.ndim, "the scores need an axis for the classes")
    axis = min(1, x.ndim - 1)
    classes, expected = x.shape[axis], resized(x.shape, axis)
    require(target.dtype.kind == "i", f"labels must be integers, not {target.dtype}; use .long()")
    require(
        target.shape == expected or (x.ndim == 1 and target.shape == (1,)),
        f"the labels' shape must be {expected}, not {target.shape}",
    )
    if ignore_index < 0:
        check_lookup(target, classes, "classes")
    labels = target.reshape(resized(x.shape, axis, 1))
    counts = labels != ignore_index
    hits = (labels == positions(x.shape, axis)) & counts
    weights = cast(1, x.dtype)
    if weight is not None:
        require(weight.shape == (classes,), f"it needs one weight for each of {classes} classes")
        require(weight.dtype == x.dtype, f"the weights must be {x.dtype}, not {weight.dtype}")
        by_class = weight.reshape(resized((1,) * x.ndim, axis, classes))
        weights = total(mask(by_class, hits), axis, True)
    return hits, mask(marked(weights, (labels >= 0) & (labels < classes)), counts), axis


@rule(aten.nll_loss_forward.default, aten.nll_loss2d_forward.default)
def _nll_loss(
    x: Secret, target: Secret, weight: Secret | None, reduction: int, ignore_index: int
) -> tuple[Secret, Secret]:
    hits, weights, axis = _labelled(x, target, weight, ignore_index)
    losses = -(total(mask(x, hits), axis, True) * weights)
    if reduction == _NONE and x.ndim > 1:
        return losses.reshape(target.shape), full((), 0, x.dtype)
    loss, total_weight = total(losses), total(weights)
    return loss / total_weight if reduction == _MEAN else loss, total_weight


@rule(aten.nll_loss_backward.default, aten.nll_loss2d_backward.default)
def _nll_loss_backward(
    g: Secret,
    x: Secret,
    target: Secret,
    weight: Secret | None,
    reduction: int,
    ignore_index: int,
    total_weight: Secret,
) -> Secret:
    hits, weights, _ = _labelled(x, target, weight, ignore_index)
    if reduction == _MEAN:
        g = g / total_weight
    elif reduction == _NONE:
        g = g.reshape(weights.shape)
    return mask(-(g * weights), hits | primitives.isnan(weights))


@rule(aten.mse_loss.default)
def _mse_loss(x: Secret, target: Secret, reduction: int = _MEAN) -> Secret:
    return _reduced(primitives.square(primitives.subtract(*floating(x, target))), reduction)


@rule(aten.mse_loss_backward.default)
def _mse_loss_backward(g: Secret, x: Secret, target: Secret, reduction: int) -> Secret:
    error = primitives.subtract(*floating(x, target))
    return error * _for_each(g * 2, error.size, reduction)


def _is_probability(x: Secret) -> Secret:
    return (x >= 0) & (x <= 1)


@rule(aten.binary_cross_entropy.default)
def _binary_cross_entropy(
    p: Secret, target: Secret, weight: Secret | None = None, reduction: int = _MEAN
) -> Secret:
    """Where PyTorch raises for a value outside [0, 1], this gives NaN."""
    require(target.dtype == p.dtype, f"the target must be {p.dtype}, not {target.dtype}")
    log_yes, log_no = clamp(primitives.log(p), -100), clamp(primitives.log1p(-p), -100)
    losses = marked((target - 1) * log_no - target * log_yes, _is_probability(target))
    return _reduced(losses if weight is None else losses * cast(weight, p.dtype), reduction)


@rule(aten.binary_cross_entropy_backward.default)
def _binary_cross_entropy_backward(
    g: Secret, p: Secret, target: Secret, weight: Secret | None = None, reduction: int = _MEAN
) -> Secret:
    found = _for_each(g, p.size, reduction) * (p - target) / clamp((1 - p) * p, 1e-12)
    found = marked(found, _is_probability(p) & _is_probability(target))
    return found if weight is None else found * cast(weight, p.dtype)


@rule(aten.binary_cross_entropy_with_logits.default)
def _binary_cross_entropy_with_logits(
    x: Secret,
    target: Secret,
    weight: Secret | None = None,
    pos_weight: Secret | None = None,
    reduction: int = _MEAN,
) -> Secret:
    require(target.dtype.kind == "f", f"the target must hold floats, not {target.dtype}")
    x, target = floating(x, target)
    positive = target if pos_weight is None else target * cast(pos_weight, x.dtype)
    losses = positive * softplus(-x) + (1 - target) * softplus(x)
    return _reduced(losses if weight is None else losses * cast(weight, x.dtype), reduction)
