"""The private attributes of Keras's callbacks and optimizers that hidden choices rely on."""

from typing import Any

import keras


def maximizes(callback: Any) -> bool:
    """Whether a callback that has its model wants its monitor to rise.

    Raises Keras's ValueError if its mode is "auto" and the monitor's name does not tell.
    """
    if callback.monitor_op is None:
        callback._set_monitor_op()
    return bool(callback.monitor_op(1.0, 0.0))


def learning_rate_variable(optimizer: Any) -> Any:
    """None if the rate is a schedule or a function. Unlike `learning_rate`, this calls neither."""
    rate = getattr(optimizer, "inner_optimizer", optimizer)._learning_rate
    return rate if isinstance(rate, keras.Variable) else None
