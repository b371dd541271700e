"""A private fit: bins from the declared schema, and leaves from noisy sums."""

from collections.abc import Callable, Mapping
from typing import Any

from glovebox.training.private import Privacy
from glovebox.trees.bins import Bins
from glovebox.trees.forest import Forest
from glovebox.trees.inputs import Classes


def fit_private(
    given: Mapping[str, Any],
    x: Any,
    y: Any,
    classes: Classes | None,
    privacy: Privacy,
    progress: Callable[[int, int], None],
) -> tuple[Bins, Forest]:
    """`given` has the fields of `Settings` that the user set, so the rest can suit a private fit.

    `x` and `y` are as the user passed them. `progress` is told the rounds done, and their total.
    """
    raise NotImplementedError
