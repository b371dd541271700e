"""What is known of a variable's value on the host, whichever enclaves have copies of it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary, WeakSet

from glovebox.client.session import Session
from glovebox.training.encodings import TrainedOn
from glovebox.training.variables import Variable


@dataclass
class HostValue:
    """A front end that sees its variables being used reports it by `on_read` and `on_assign`.

    Without those reports an assignment is noticed only if it changes the value.
    """

    # Whether it is one of a model's weights. Only those are worth a warning.
    is_weight: bool = False
    # Whether an enclave has a newer value.
    outdated: bool = False
    # Whether the outdated value has been read, and whether an assignment has followed that.
    read: bool = False
    rewritten: bool = False
    # The number of the other assignments: those that cannot come from an outdated value.
    assignments: int = 0
    trained_on: TrainedOn = field(default_factory=TrainedOn)
    sessions: WeakSet[Session] = field(default_factory=WeakSet)
    # Renews what the front end derives from the value, once that has come from an enclave.
    on_fetch: Callable[[], None] | None = None

    def on_read(self) -> None:
        self.read = self.outdated

    def on_assign(self) -> None:
        if self.read:
            self.rewritten = True
        else:
            self.assignments += 1
            self.outdated = False

    def settle(self, outdated: bool) -> None:
        """An enclave has taken account of the reads and assignments so far."""
        self.outdated, self.read, self.rewritten = outdated, False, False


_HOST_VALUES = WeakKeyDictionary[Variable, HostValue]()


def host_value(variable: Variable) -> HostValue:
    return _HOST_VALUES.get(variable) or _HOST_VALUES.setdefault(variable, HostValue())
