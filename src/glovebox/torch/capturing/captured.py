"""`capture`: a function that replays one of its recordings if it can, and else really runs."""

import functools
from collections.abc import Callable
from types import MethodType
from typing import Any, ParamSpec, TypeVar, cast

import torch

from glovebox.core.types import require
from glovebox.ops.encodings import warn
from glovebox.torch.capturing import internals
from glovebox.torch.capturing.arguments import Arguments
from glovebox.torch.capturing.replay import STALE, RecordedCall
from glovebox.torch.capturing.trial import Trial
from glovebox.torch.recording import current
from glovebox.torch.tensors import SecretTensor

P = ParamSpec("P")
R = TypeVar("R")

_KEPT_RECORDINGS = 16
# After so many calls in a row without a replay there is a warning, and few calls are recorded.
_PATIENCE, _RETRY_EVERY = 8, 64


def capture(step: Callable[P, R]) -> Callable[P, R]:
    """`step`, made fast for small models. It gives the same results.

    The first calls really run, and are recorded. Later ones are queued, and run many at a time
    when a value is needed. Whatever the recording cannot repeat makes the call really run again,
    with a warning if that goes on. Returned tensors are detached.
    """
    require(callable(step), f"capture takes a function, not {type(step).__name__}")
    return cast(Callable[P, R], CapturedStep(step))


class CapturedStep:
    def __init__(self, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function = function
        # Each with the key of its arguments. The one that was used last is first.
        self.recordings: list[tuple[list[object], RecordedCall]] = []
        self._misses = 0
        # Whether it has been seen to leave arguments alone that share their memory.
        self._spares_shared = False

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if current.recorder is not None:
            return self._function(*args, **kwargs)
        arguments = Arguments(args, kwargs)
        for place, (key, replay) in enumerate(self.recordings):
            if key == arguments.key and (result := replay.call(arguments)) is not STALE:
                if place:
                    self.recordings.insert(0, self.recordings.pop(place))
                self._misses = 0
                return result
        self._misses += 1
        if self._misses > _PATIENCE and self._misses % _RETRY_EVERY:
            return self._function(*args, **kwargs)
        return self._record(arguments)

    def _record(self, arguments: Arguments) -> Any:
        if not self._spares_shared and (shared := arguments.shared()):
            return self._call_on_shared(arguments, shared)
        reason = self._why_stale(arguments) if self._misses == _PATIENCE else None
        trial = Trial(self._function, arguments)
        result = trial.run()
        if trial.replay is not None:
            self.recordings.insert(0, (arguments.key, trial.replay))
            del self.recordings[_KEPT_RECORDINGS:]
        if reason:
            name = getattr(self._function, "__name__", "function")
            warn(
                f"The captured {name} is not being replayed, because {trial.obstacle or reason}. "
                "Its results are right, but it is no faster. See docs/pytorch-loops.md."
            )
        return result

    def _call_on_shared(self, arguments: Arguments, shared: list[torch.Tensor]) -> Any:
        """A recording has a copy of each argument, so a write to one would not show in another."""
        before = list(map(_contents, shared))
        result = self._function(*arguments.args, **arguments.kwargs)
        self._spares_shared = before == list(map(_contents, shared))
        return result

    def _why_stale(self, arguments: Arguments) -> str:
        replay = next((replay for key, replay in self.recordings if key == arguments.key), None)
        if replay is None:
            return "its shapes or its Python arguments keep changing. Pass a number as a tensor"
        changed = replay.watch.changed()
        return f"`{changed or 'a gradient or a hyperparameter'}` keeps changing between calls"


def _contents(tensor: torch.Tensor) -> object:
    """Something that any write to the tensor changes."""
    if not isinstance(tensor, SecretTensor):
        return internals.version_of(tensor)
    tensor.store.fill()
    return tensor.store.value
