"""How each TensorFlow op is written with Secrets. Importing a module here registers its rules."""

from glovebox.tensorflow.rules import (  # noqa: F401
    arithmetic,
    arrays,
    colours,
    images,
    integers,
    lookups,
    matrices,
    neural,
    random,
    resampling,
    slices,
    state,
    strings,
    tensor_lists,
)
from glovebox.tensorflow.rules.registry import RULES

__all__ = ["RULES"]
