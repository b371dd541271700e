"""The enclave's copies of a model's variables, and how they are kept in step with the host's."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from glovebox.client.session import Handle, Session
from glovebox.core.secret import snapshot
from glovebox.core.types import Array
from glovebox.primitives.select import bits
from glovebox.training.encodings import TrainedOn
from glovebox.training.variables import Variable


@dataclass
class _Replica:
    handle: Handle
    # The host's value when it was last looked at, and whether the enclave has moved on since.
    seen: Array
    ahead: bool = False


class State:
    """A variable goes to the enclave when a step first uses it, and stays there."""

    def __init__(self, session: Session) -> None:
        self.session = session
        self._replicas: dict[Variable, _Replica] = {}
        # Weights that were trained privately have no label, and so no key to be sealed under.
        # This zero has the label of their table, and goes into their checkpoints.
        self.private_label: Handle | None = None
        self.trained_on = TrainedOn()

    def handles(self, variables: Sequence[Variable]) -> list[Handle]:
        """The variables' values in the enclave. Those that are not there yet are sent."""
        if missing := [variable for variable in variables if variable not in self._replicas]:
            values = [snapshot(variable.read()) for variable in missing]
            replicas = map(_Replica, self.session.upload(values), values)
            self._replicas.update(zip(missing, replicas, strict=True))
        return [self._replicas[variable].handle for variable in variables]

    def advance(self, variables: Sequence[Variable], handles: Sequence[Handle]) -> None:
        """Give new values to variables that are in the enclave."""
        # One update of the dict, so that Ctrl-C cannot leave half of a step applied.
        self._replicas.update(
            {
                variable: _Replica(handle, self._replicas[variable].seen, ahead=True)
                for variable, handle in zip(variables, handles, strict=True)
            }
        )

    def push(self) -> set[Variable]:
        """Take over what was assigned on the host, unless that would discard training.

        Returns the variables whose assignments were ignored for that reason.
        """
        ignored = set()
        for variable, replica in list(self._replicas.items()):
            if np.array_equal(bits(variable.read()), bits(replica.seen)):
                continue
            if replica.ahead:
                replica.seen = snapshot(variable.read())
                ignored.add(variable)
            else:
                del self._replicas[variable]
        return ignored

    def pull(self, needed: Iterable[Variable] = ()) -> None:
        """Update the host's variables: those that the grants release freely, and those `needed`.

        Raises PolicyError, and assigns nothing, if a grant refuses one of them.
        """
        replicas = self._replicas
        wanted = dict.fromkeys([*needed, *(v for v, r in replicas.items() if r.handle.free)])
        if behind := [v for v in wanted if v in replicas and replicas[v].ahead]:
            values = self.session.download(self.handles(behind))
            for variable, value in zip(behind, values, strict=True):
                variable.assign(value)
                # A copy: the variable may adopt the array's memory, and later write to it.
                replicas[variable] = _Replica(replicas[variable].handle, value.copy())
