"""What a model must be like before its steps can be traced."""

from typing import Any

import keras

from glovebox.errors import UnsupportedError


def overrides(model: Any, method: str) -> bool:
    return getattr(getattr(model, method), "__func__", None) is not getattr(keras.Model, method)


def has_forward_pass(model: Any) -> bool:
    return overrides(model, "call") or overrides(model, "__call__")


def require_step(model: Any, kind: str) -> None:
    """Refuse a model that has no "train", "test" or "predict" step for the enclave to run."""
    name, has_call = type(model).__name__, has_forward_pass(model)
    if kind == "train" and overrides(model, "train_step"):
        forward = "" if has_call else "the forward pass in call and "
        raise UnsupportedError(
            f"{name} overrides train_step, which the enclave cannot run: Glovebox takes the "
            f"gradients and applies the optimizer itself. Put {forward}the loss in compute_loss, "
            "and remove train_step. Write a step with several optimizers, such as a GAN's, as a "
            "loop over Secrets with gb.grad"
        )
    if not has_call and not overrides(model, f"{kind}_step"):
        action = {"train": "fit", "test": "evaluate"}.get(kind, kind)
        remedy = (
            "or wrap one of its parts, as in SecretModel(model.encoder, box)"
            if kind == "predict"
            else "and the loss in compute_loss unless compile has it"
        )
        raise UnsupportedError(
            f"{name} has no call method, which {action} runs. "
            f"Put the forward pass in call, {remedy}"
        )


def require_unscaled_loss(model: Any) -> None:
    """For a private run."""
    optimizer = model.optimizer
    if isinstance(optimizer, keras.optimizers.LossScaleOptimizer) or optimizer.loss_scale_factor:
        raise UnsupportedError("a scaled loss changes what clip_norm means; do not scale it")
