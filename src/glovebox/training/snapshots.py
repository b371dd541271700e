"""Keeps variables as they were at a moment that only the enclave knows."""

from collections.abc import Iterable, Sequence

import numpy as np

from glovebox.client.runtime import Runtime
from glovebox.client.session import Handle
from glovebox.core.secret import Secret, constant
from glovebox.ops.select import where
from glovebox.training.state import State
from glovebox.training.variables import Variable


class Snapshot:
    """A second copy of some variables. One that never changes is neither copied nor made secret."""

    def __init__(self, runtime: Runtime, state: State, variables: Iterable[Variable]) -> None:
        self._runtime, self._state = runtime, state
        self._variables = list(dict.fromkeys(variables))
        self._kept: list[Handle] | None = None

    def take(self, condition: Secret | None = None) -> None:
        """Keep the current values if the condition holds. The first call keeps them regardless."""
        current = self._state.handles(self._variables)
        if self._kept is None or condition is None:
            self._kept = current
        else:
            self._kept = self._select(condition, current, self._kept)

    def put_back(self, condition: Secret) -> None:
        """Give the variables the kept values if the condition holds, and let go of the copy."""
        if self._kept is None:
            return
        current = self._state.handles(self._variables)
        chosen = self._select(condition, self._kept, current)
        changed = [i for i, handle in enumerate(chosen) if handle is not current[i]]
        self._state.advance([self._variables[i] for i in changed], [chosen[i] for i in changed])
        self._kept = None

    def _select(self, condition: Secret, a: Sequence[Handle], b: Sequence[Handle]) -> list[Handle]:
        stored = self._runtime.stored
        pairs = list(zip(a, b, strict=True))
        selects = [where(condition, stored(x), stored(y)) for x, y in pairs if x is not y]
        chosen = iter(self._runtime.handles(selects))
        return [x if x is y else next(chosen) for x, y in pairs]


class HiddenStop:
    """A stop that the host cannot see. Every round runs, and `rewind` undoes those after the stop.

    `stopped` says whether a round that has ended was the last, and `last_round` which, if so.
    """

    def __init__(self, runtime: Runtime, state: State, variables: Iterable[Variable]) -> None:
        self._runtime, self._snapshot = runtime, Snapshot(runtime, state, variables)
        self._requests: list[Secret] = []
        self.stopped, self.last_round = constant(False), constant(np.int64(0))

    def request(self, condition: Secret) -> None:
        """Make the current round the last if the condition holds."""
        self._requests.append(condition)

    def end_round(self, round: int) -> None:
        """Call once nothing more of this round will change the variables."""
        if not self._requests:
            return
        self._snapshot.take(~self.stopped)
        stopped = self.stopped
        for condition in self._requests:
            stopped = stopped | condition
        last = where(self.stopped, self.last_round, np.int64(round))
        self.stopped, self.last_round = self._runtime.materialize([stopped, last])
        self._requests = []

    def rewind(self) -> None:
        self._snapshot.put_back(self.stopped)
