"""A Keras model's forward pass, as a scorer for the owner."""

from typing import Any

from glovebox.client.runtime import Runtime
from glovebox.keras.steps import Steps
from glovebox.sealed.files import StrPath
from glovebox.training.batches import Dataset
from glovebox.training.state import State


def export_scorer(
    runtime: Runtime, model: Any, state: State, steps: Steps, data: Dataset, path: StrPath
) -> None:
    raise NotImplementedError
