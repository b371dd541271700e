"""How each TensorFlow op is written with Secrets. Importing a module here registers its rules."""

from glovebox.tensorflow.rules import (
    arithmetic,
    arrays,
    images,
    matrices,
    neural,
    state,
    tensor_lists,
)
from glovebox.tensorflow.rules.registry import RULES

__all__ = ["RULES", "arithmetic", "arrays", "images", "matrices", "neural", "state", "tensor_lists"]
