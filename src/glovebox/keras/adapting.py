"""A preprocessing layer's `adapt`, in the enclave."""

from typing import Any

from glovebox.client.runtime import Runtime
from glovebox.training.state import State


def adapt(runtime: Runtime, state: State, layer: Any, x: Any) -> None:
    raise NotImplementedError
