"""Refuses two random image layers before they are traced, which for AugMix is very slow."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from glovebox.tensorflow.internals import all_layers
from glovebox.tensorflow.patching import patched
from glovebox.tensorflow.refusals import Finding, part_of, refusal

# A reason and a remedy, by the layer's class.
_REFUSED = {
    "AugMix": (
        "it picks among its augmentations with a switch",
        "Use RandAugment, or a few of the Random layers in turn.",
    ),
    "RandomElasticTransform": (
        "the size of its blur is random, and sizes must be fixed",
        "Use RandomPerspective or RandomShear.",
    ),
}


@contextlib.contextmanager
def refusing_augmentation(model: Any) -> Iterator[None]:
    """Outside training these layers do nothing, so a model that has them can still predict."""
    with contextlib.ExitStack() as stack:
        for layer in all_layers(model):
            if type(layer).__name__ in _REFUSED and hasattr(layer, "get_random_transformation"):
                draw = functools.partial(_draw, layer)
                stack.enter_context(patched(layer, "get_random_transformation", draw))
        yield


def _draw(layer: Any, data: Any, training: bool = True, seed: Any = None) -> None:
    if training:
        finding = Finding(part_of("layer", layer), *_REFUSED[type(layer).__name__])
        raise refusal("the model", [finding])
