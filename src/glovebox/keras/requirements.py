"""What a model must be like before its steps can be traced."""

from typing import Any

import keras

from glovebox.core.types import require
from glovebox.errors import UnsupportedError
from glovebox.keras.optimizers import in_effect


def overrides(model: Any, method: str) -> bool:
    return getattr(getattr(model, method), "__func__", None) is not getattr(keras.Model, method)


def has_forward_pass(model: Any) -> bool:
    return overrides(model, "call") or overrides(model, "__call__")


def is_built(model: Any) -> bool:
    """Whether its variables exist. A model that only its own step uses is never marked as built."""
    if model.built or not isinstance(model, keras.Model) or not overrides(model, "train_step"):
        return bool(model.built)
    return bool(model.weights) and all(map(is_built, model.layers))


def require_compiled(model: Any, action: str, y: Any, private: bool = False) -> None:
    """For "fit" or "evaluate". A model's own step decides what it needs."""
    require(model.compiled, f"call model.compile(...) before {action}")
    if private:
        require_standard_step(model)
    if overrides(model, "train_step" if action == "fit" else "test_step"):
        return
    needs_y = model.loss is not None and not overrides(model, "compute_loss")
    require(y is not None or not needs_y, "y is missing, and the model's loss needs targets")
    if action == "fit":
        require(model.optimizer is not None, "fit needs a model compiled with an optimizer")


def require_step(model: Any, kind: str) -> None:
    """Refuse a model that has no "train", "test" or "predict" step for the enclave to run."""
    name, has_call = type(model).__name__, has_forward_pass(model)
    if not has_call and not overrides(model, f"{kind}_step"):
        action = {"train": "fit", "test": "evaluate"}.get(kind, kind)
        remedy = (
            "or wrap one of its parts, as in SecretModel(model.encoder, box)"
            if kind == "predict"
            else f"and the loss in compute_loss unless compile has it. Or write a {kind}_step"
        )
        raise UnsupportedError(
            f"{name} has no call method, which {action} runs. "
            f"Put the forward pass in call, {remedy}"
        )


def require_standard_step(model: Any) -> None:
    """For a private run."""
    if overrides(model, "train_step"):
        forward = "" if has_forward_pass(model) else "the forward pass in call and "
        raise UnsupportedError(
            f"{type(model).__name__} overrides train_step, which cannot run with privacy=: the "
            f"enclave must take and clip each row's gradient itself. Put {forward}the loss in "
            "compute_loss, and remove train_step. A step with several optimizers, such as a "
            "GAN's, can only train without privacy="
        )


def require_unscaled_loss(model: Any) -> None:
    """For a private run."""
    optimizer = in_effect(model, model.optimizer)
    if isinstance(optimizer, keras.optimizers.LossScaleOptimizer) or optimizer.loss_scale_factor:
        raise UnsupportedError("a scaled loss changes what clip_norm means; do not scale it")
