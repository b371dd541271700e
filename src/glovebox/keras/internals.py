"""Every private attribute of Keras that this package relies on. Check them on each upgrade."""

from typing import Any

# Callbacks read it from their model, and it tells nothing of the weights.
INITIAL_EPOCH = "_initial_epoch"


def resumed_epoch(model: Any) -> int | None:
    """The epoch at which BackupAndRestore has told the model to start."""
    epoch: int | None = getattr(model, INITIAL_EPOCH)
    return epoch


def should_validate(model: Any, epoch: int, frequency: int | list[int]) -> bool:
    return bool(model._should_eval(epoch, frequency))


def metrics_in_order(model: Any, logs: dict[str, Any]) -> Any:
    """What `evaluate` returns without `return_dict`."""
    return model._flatten_metrics_in_order(logs)


def all_layers(model: Any) -> list[Any]:
    """The model itself, and its layers at every depth."""
    return list(model._flatten_layers())


def own_attributes(layer: Any) -> dict[str, Any]:
    """Without those in which Keras and TensorFlow track the others."""
    return {k: v for k, v in vars(layer).items() if not k.startswith(("_self_", "_tracke"))}


def optimized_variables(optimizer: Any) -> list[Any]:
    """Those that the optimizer was built for."""
    return list(optimizer._trainable_variables)


def build_symbolically(model: Any, batch: Any) -> None:
    """Build the model, its loss, its metrics and its optimizer, from KerasTensors."""
    model._symbolic_build(data_batch=batch)


def takes_training(model: Any) -> bool:
    return bool(model._call_has_training_arg)


def training_loss(model: Any, x: Any, y: Any, predicted: Any, weights: Any) -> Any:
    """`compute_loss`, whether or not the model's own version takes `training`."""
    return model._compute_loss(x, y, predicted, weights, training=True)


def loss_tracker(model: Any) -> Any:
    """The metric that averages the loss. Each `compile` makes a new one; before that it is None."""
    return getattr(model, "_loss_tracker", None)


def adagrad_accumulator(optimizer: Any, variable: Any) -> Any:
    return optimizer._accumulators[optimizer._get_variable_index(variable)]
