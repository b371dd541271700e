"""The fit: rounds of trees on the gradients of a loss."""

from collections.abc import Callable

from glovebox.core.secret import Secret
from glovebox.trees.bins import Bins
from glovebox.trees.forest import Forest
from glovebox.trees.inputs import Examples
from glovebox.trees.settings import Settings


def boost(
    settings: Settings,
    bins: Bins,
    train: Examples,
    evaluation: Examples | None,
    progress: Callable[[int], None],
) -> tuple[Forest, Secret | None]:
    """The forest, and with an `evaluation` set its loss after each round, as float32 [rounds].

    The trees after the round with the least loss then have zeros for sets, leaves and gains.
    `progress` is told how many rounds are done.
    """
    raise NotImplementedError
