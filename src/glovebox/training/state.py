"""An enclave's copies of variables, and how they are kept in step with the host's."""

import itertools
import weakref
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from glovebox.client.session import Handle, Session
from glovebox.core.secret import snapshot
from glovebox.core.types import Array
from glovebox.ops.encodings import warn
from glovebox.primitives.numpy_kernels.bits import bits
from glovebox.training.encodings import TrainedOn
from glovebox.training.host_values import HostValue, host_value
from glovebox.training.variables import Variable

_clock = itertools.count()


@dataclass
class _Provenance:
    """What stays with a variable's copy from step to step."""

    host: HostValue
    # The host's value when it was last looked at, and its count of assignments then.
    seen: Array
    assignments: int
    trained_on: TrainedOn
    # Weights that were trained privately have no label, and so no key to be sealed under.
    # This zero has the label of their table, and goes into their checkpoints.
    private_label: Handle | None = None
    # The layer whose statistic it is, if those were computed from a sealed table.
    statistic_of: str | None = None


@dataclass
class _Released:
    """A value that was handed to the host. States made since then use a copy without a label."""

    time: int
    plain: Handle | None = None


class _Replica(NamedTuple):
    handle: Handle
    provenance: _Provenance
    # Whether the enclave has moved on since the host's value was last looked at.
    ahead: bool = False
    released: _Released | None = None


class State:
    """One model's view of the variables in an enclave.

    A variable goes to the enclave when a step first uses it, and stays there until the variable
    itself is dropped. It has one value there, which all the States of a session share.
    """

    def __init__(self, session: Session) -> None:
        self.session = session
        # For a front end: whether it has yet to `push` its model's variables.
        self.new = True
        self._made = next(_clock)
        self._replicas: dict[weakref.ref[Variable], _Replica] = session.variables
        self._used = weakref.WeakKeyDictionary[Variable, None]()

    def handles(self, variables: Sequence[Variable]) -> list[Handle]:
        """The variables' values in the enclave. Those that are not there yet are sent."""
        if missing := [v for v in dict.fromkeys(variables) if not self.holds(v)]:
            provenances = list(map(_provenance, missing))
            handles = self.session.upload([provenance.seen for provenance in provenances])
            self._store(missing, map(_Replica, handles, provenances))
        self.use(variables)
        return [self._handle(self._replicas[weakref.ref(variable)]) for variable in variables]

    def use(self, variables: Iterable[Variable]) -> None:
        """Count these among the model's variables, without sending them."""
        self._used.update((variable, None) for variable in variables if variable not in self._used)

    def holds(self, variable: Variable) -> bool:
        return weakref.ref(variable) in self._replicas

    def is_ahead(self, variable: Variable) -> bool:
        """Whether the enclave has a newer value than the host."""
        return self.holds(variable) and self._replicas[weakref.ref(variable)].ahead

    def advance(self, variables: Sequence[Variable], handles: Sequence[Handle]) -> None:
        """Give variables the values that a step has computed."""
        known = (self._replicas.get(weakref.ref(variable)) for variable in variables)
        pairs = zip(variables, known, strict=True)
        self._move(variables, handles, [r.provenance if r else _provenance(v) for v, r in pairs])

    def replace(
        self,
        variables: Sequence[Variable],
        handles: Sequence[Handle],
        trained_on: TrainedOn,
        private_label: Handle | None = None,
        statistic_of: str | None = None,
    ) -> None:
        """Give variables values that owe nothing to their earlier ones, here or on the host."""
        provenances = list(map(_provenance, variables))
        for provenance in provenances:
            provenance.trained_on, provenance.private_label = trained_on, private_label
            provenance.statistic_of = statistic_of
            provenance.host.settle(outdated=True)
        self._move(variables, handles, provenances)

    def forget(self, variables: Iterable[Variable]) -> None:
        """Go back to the host's values."""
        for variable in variables:
            if (replica := self._replicas.pop(weakref.ref(variable), None)) and replica.ahead:
                replica.provenance.host.settle(outdated=False)

    def push(self, overwrite: bool = False) -> set[Variable]:
        """Take over what was assigned on the host.

        A change that may have been computed from an outdated value would undo training by
        accident, so it is ignored unless `overwrite`. Returns the variables with such a change.
        """
        conflicts = set()
        for variable, replica in self._held():
            provenance, host = replica.provenance, replica.provenance.host
            assigned, provenance.assignments = (
                host.assignments != provenance.assignments,
                host.assignments,
            )
            changed = not np.array_equal(bits(variable.read()), bits(provenance.seen))
            if replica.ahead and not assigned and (changed or host.rewritten):
                conflicts.add(variable)
                if not overwrite:
                    provenance.seen = snapshot(variable.read())
                    host.settle(outdated=True)
                    continue
            if changed or (replica.ahead and (assigned or host.rewritten)):
                self.forget([variable])
        warn_if_trained_elsewhere(v for v in self._used if not self.is_ahead(v))
        return conflicts

    def pull(self, needed: Iterable[Variable] = (), leave: Collection[Variable] = ()) -> None:
        """Update the host's variables: those that the grants release freely, and those `needed`.

        Raises PolicyError, and assigns nothing, if a grant refuses one of them.
        """
        self.use(needed := dict.fromkeys(needed))
        behind = {
            variable: replica
            for variable, replica in self._held()
            if replica.ahead and (replica.handle.free or variable in needed)
            if variable not in leave and _is_unassigned(replica.provenance)
        }
        values = self.session.download([r.handle for r in behind.values()]) if behind else []
        for (variable, replica), value in zip(behind.items(), values, strict=True):
            provenance = replica.provenance
            # A copy: the variable may adopt the array's memory, and later write to it.
            provenance.seen = value.copy()
            variable.assign(value)
            provenance.host.settle(outdated=False)
            provenance.host.trained_on = provenance.trained_on
            self._store([variable], [_Replica(replica.handle, provenance)])
        for replica in behind.values():
            if on_fetch := replica.provenance.host.on_fetch:
                on_fetch()
        for variable, replica in self._held() if needed else ():
            if not replica.ahead and not replica.released:
                self._store([variable], [replica._replace(released=_Released(next(_clock)))])

    @property
    def trained_on(self) -> TrainedOn:
        """What any of the model's weights have learnt from."""
        found = [replica.provenance.trained_on for _, replica in self._held()]
        found += [host_value(v).trained_on for v in self._used if not self.holds(v)]
        return TrainedOn.union(found)

    @trained_on.setter
    def trained_on(self, trained_on: TrainedOn) -> None:
        for _, replica in self._held():
            if replica.provenance.host.is_weight:
                replica.provenance.trained_on = trained_on

    def private_label(self, variables: Iterable[Variable]) -> Handle | None:
        """A zero with the label of the table that these were last trained on privately."""
        labels = [r.provenance.private_label for _, r in self._held(variables)]
        return max(filter(None, labels), key=lambda handle: handle.id, default=None)

    def set_private_label(self, variables: Iterable[Variable], label: Handle) -> None:
        for _, replica in self._held(variables):
            replica.provenance.private_label = label

    def secret_statistics(self, variables: Iterable[Variable]) -> list[str]:
        """The layers that have statistics of a sealed table among these variables."""
        names = [
            r.provenance.statistic_of for _, r in self._held(variables) if not self._is_plain(r)
        ]
        return list(dict.fromkeys(filter(None, names)))

    def _held(self, variables: Iterable[Variable] | None = None) -> list[tuple[Variable, _Replica]]:
        chosen = list(self._used if variables is None else variables)
        return [(v, replica) for v in chosen if (replica := self._replicas.get(weakref.ref(v)))]

    def _is_plain(self, replica: _Replica) -> bool:
        return replica.released is not None and replica.released.time < self._made

    def _handle(self, replica: _Replica) -> Handle:
        if replica.released is None or not self._is_plain(replica):
            return replica.handle
        if replica.released.plain is None:
            (replica.released.plain,) = self.session.upload([replica.provenance.seen])
        return replica.released.plain

    def _move(
        self,
        variables: Sequence[Variable],
        handles: Sequence[Handle],
        provenances: list[_Provenance],
    ) -> None:
        pairs = zip(handles, provenances, strict=True)
        self._store(variables, [_Replica(handle, provenance, True) for handle, provenance in pairs])
        self.use(variables)
        for provenance in provenances:
            provenance.host.outdated = True

    def _store(self, variables: Sequence[Variable], replicas: Iterable[_Replica]) -> None:
        table, new = self._replicas, {}
        for variable, replica in zip(variables, replicas, strict=True):
            if (key := weakref.ref(variable)) not in table:
                key = weakref.ref(variable, _remover(self.session))
                replica.provenance.host.sessions.add(self.session)
            new[key] = replica
        # One update of the dict, so that Ctrl-C cannot leave half of a step applied.
        table.update(new)


def warn_if_trained_elsewhere(variables: Iterable[Variable]) -> None:
    """For variables whose values in an enclave are the host's."""
    if any(host.is_weight and host.outdated for host in map(host_value, variables)):
        warn(
            "These weights were trained in another enclave, or over another connection. This one "
            "gets the host's, which are from before that training. Bring the trained ones over "
            "with save and restore, or with to_keras."
        )


def _provenance(variable: Variable) -> _Provenance:
    host = host_value(variable)
    return _Provenance(host, snapshot(variable.read()), host.assignments, host.trained_on)


def _is_unassigned(provenance: _Provenance) -> bool:
    return provenance.assignments == provenance.host.assignments


def _remover(session: Session) -> Callable[[weakref.ref[Variable]], object]:
    """Frees a dropped variable's copy."""
    return lambda key: session.variables.pop(key, None)
