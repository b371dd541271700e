"""Keras models on Secrets."""

import glovebox.tensorflow  # noqa: F401 - says what to install if TensorFlow is missing
from glovebox.keras.model import SecretModel

__all__ = ["SecretModel"]
