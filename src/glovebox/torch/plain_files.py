"""A `torch.save` that is refused leaves its file alone, and spends no budget.

PyTorch empties the file before it pickles the state, which is when tensors are read.
"""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import torch

from glovebox.torch import internals
from glovebox.torch.reading import read_together
from glovebox.torch.tensors import SecretTensor


def guard_torch_save() -> None:
    internals.wrap_saving(_LateArchive, _save_together)


class _LateArchive(ExitStack):
    """Opens the archive when it is first used."""

    def __init__(self, opener: Callable[[Any], AbstractContextManager[Any]], file: Any) -> None:
        super().__init__()
        self._opener, self._file = opener, file

    @functools.cached_property
    def _archive(self) -> Any:
        return self.enter_context(self._opener(self._file))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._archive, name)


def _save_together(save: Callable[..., None], state: Any, *args: Any, **kwargs: Any) -> None:
    with read_together(_device_tensors(state)):
        save(state, *args, **kwargs)


def _device_tensors(state: Any) -> list[SecretTensor]:
    """Those in dicts, lists, tuples and models, which may refer to themselves."""
    seen: dict[int, Any] = {}
    waiting = [state]
    while waiting:
        if id(item := waiting.pop()) in seen:
            continue
        seen[id(item)] = item
        if isinstance(item, torch.nn.Module):
            waiting += [*item.parameters(), *item.buffers()]
        elif isinstance(item, dict | list | tuple):
            waiting += item.values() if isinstance(item, dict) else item
    return [item for item in seen.values() if isinstance(item, SecretTensor)]
