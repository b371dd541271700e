"""The private attributes of Keras's lookup layers and FeatureSpace. Check them on each upgrade."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from glovebox.tensorflow.patching import patched


def has_fixed_vocabulary(layer: Any) -> bool:
    """Whether its constructor was given one."""
    return bool(layer._has_input_vocabulary)


def selecting_features(space: Any, select: Callable[[Any], Any]) -> AbstractContextManager[None]:
    """Within the block, a FeatureSpace preprocesses what `select` makes of its dict of inputs."""
    preprocess = space._preprocess_features
    return patched(space, "_preprocess_features", lambda inputs: preprocess(select(inputs)))


def adaptable_features(space: Any) -> list[str]:
    return list(space._list_adaptable_preprocessors())


def finish_adapting(space: Any) -> None:
    """Build a FeatureSpace whose preprocessors have been adapted one by one."""
    space._is_adapted = True
    space.get_inputs()
    space.built = True
