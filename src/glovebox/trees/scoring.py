"""A fitted model as a scorer for the owner."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from glovebox.client.session import Handle
from glovebox.core.secret import Secret
from glovebox.sealed.files import StrPath
from glovebox.training import scorer
from glovebox.training.batches import Dataset
from glovebox.training.variables import ArrayVariable, Variable, VariableTape
from glovebox.trees.model import FittedModel, probabilities


class _NoVariables:
    def handles(self, variables: Sequence[Variable]) -> list[Handle]:
        return []


def export_scorer(model: FittedModel, x: Any, path: StrPath) -> None:
    """The margins are the scorer's features, so the trees go in as values that all rows share."""

    def forward(batch: Sequence[Secret]) -> tuple[dict[str, Secret], VariableTape]:
        (margins,) = batch
        scores = margins[:, 0] if model.classes is None else probabilities(margins)
        tape = VariableTape.for_step(ArrayVariable("seed", np.zeros(2, np.int64)))
        return scorer.named_outputs(scores), tape

    data = Dataset(model.runtime, model.expression(model.read(x)))
    scorer.export_scorer(_NoVariables(), data, forward, path)
