"""Labels and budgets: the one module that decides what may go back to the host."""

import math
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from fractions import Fraction
from typing import TypeAlias

from glovebox.core.program import Program
from glovebox.enclave.stopping import Stopped
from glovebox.errors import EnclaveError, IntegrityError, PolicyError
from glovebox.sealed.grant import Grant

INTERNAL_ERROR = "the enclave hit an internal error. Any grant that the request used is now void"
# The relative tolerance: a request that exceeds what is left by no more is trimmed to fit.
_ROUNDING = Fraction(1, 10**9)


def _decimal(number: float) -> Fraction:
    """A number as it was written, so that ten runs of 0.1 spend exactly 1."""
    return Fraction(repr(number))


class WorkerFault(IntegrityError):
    """A worker's wrong answer. No secret decides whether it is raised, so it voids no grant."""


class Account:
    """The state of one grant, shared by every connection that presents it."""

    def __init__(self, grant: Grant, serial: int) -> None:
        self.grant = grant
        # Orders the grants of a label. A set's order follows addresses, which tell of past work.
        self.serial = serial
        self.void = False
        self.bytes_left = grant.policy.reveal_bytes
        self.privacy_left = _decimal(grant.policy.epsilon), _decimal(grant.policy.delta)


# The grants of all the tables that a value depends on.
Label: TypeAlias = frozenset[Account]
PUBLIC: Label = frozenset()
# Connections run on threads of their own, and may share a grant.
_debit_lock = threading.Lock()


class Accounts:
    def __init__(self) -> None:
        # Keyed by the whole grant, key included: anyone can copy an id into a grant of their own.
        self._accounts: dict[Grant, Account] = {}
        self._lock = threading.Lock()

    def find(self, grant: Grant) -> Account:
        with self._lock:
            return self._accounts.setdefault(grant, Account(grant, len(self._accounts)))


def join(labels: Iterable[Label]) -> Label:
    result = PUBLIC
    for label in labels:
        if not label <= result:
            result = result | label if result else label
    return result


def propagate(program: Program, inputs: Sequence[Label], carried: int) -> list[Label]:
    """The label of each output, from the program as the host sent it.

    In a loop the first `carried` outputs feed the first inputs, so this iterates to a fixed point.
    """
    values = [*inputs, *[PUBLIC] * len(program.instructions)]
    users: list[list[int]] = [[] for _ in values]
    for value, (_, args) in enumerate(program.instructions, len(inputs)):
        for arg in args:
            users[arg].append(value)
    for state, output in enumerate(program.outputs[:carried]):
        users[output].append(state)
    changed = [value for value, label in enumerate(inputs) if label]
    while changed:
        value = changed.pop()
        for user in users[value]:
            if not values[value] <= values[user]:
                values[user] = join((values[user], values[value]))
                changed.append(user)
    return [values[output] for output in program.outputs]


def require_live(label: Label) -> None:
    if any(account.void for account in label):
        raise PolicyError(
            "a grant that this value needs became void after an internal error; "
            "ask the owner for a new one"
        )


def void(label: Label) -> None:
    for account in label:
        account.void = True


@contextmanager
def void_grants_on_error(label: Label) -> Iterator[None]:
    """Wraps all work on plaintext. A failure may leak a bit, so the host gets only one."""
    require_live(label)
    try:
        yield
    except (Stopped, WorkerFault):
        raise
    except Exception:
        void(label)
        raise EnclaveError(INTERNAL_ERROR) from None


def is_free(label: Label) -> bool:
    """Whether such a value can go to the host without limit."""
    return all(account.grant.policy.open and not account.void for account in label)


def is_guarded(label: Label) -> bool:
    """Whether work on such a value must take a time that depends only on shapes."""
    return not all(x.grant.policy.open or x.grant.policy.allow_timing for x in label)


def authorize(releases: Sequence[tuple[Label, int]]) -> None:
    """Allow one reply to hold plain values of these labels and sizes, or raise PolicyError.

    Every plain value that leaves the enclave passes here, before it is computed. Each budget is
    debited for good, or, if any grant refuses, none is.
    """
    debits: dict[Account, int] = {}
    for label, size in releases:
        require_live(label)
        for account in label:
            if not account.grant.policy.open:
                debits[account] = debits.get(account, 0) + size
    with _debit_lock:
        for account in sorted(debits, key=_tightest_first):
            if account.grant.policy.epsilon and not account.grant.policy.reveal_bytes:
                raise PolicyError(
                    "this value depends on a sealed table whose grant lets back only models and "
                    "statistics that were made with privacy=gb.Privacy(...). Train a fresh model "
                    "or ask the table that way, or seal this value for the owner with box.export"
                )
            if not account.grant.policy.reveal_bytes:
                raise PolicyError(
                    "this value depends on a sealed table whose grant lets nothing back to the "
                    "host. Seal it for the owner with box.export, or ask for a wider grant"
                )
            if debits[account] > account.bytes_left:
                raise PolicyError(
                    f"this would reveal {debits[account]:,} bytes of a sealed table whose grant "
                    f"has {account.bytes_left:,} left. Nothing was spent. Ask for less, or seal "
                    "it for the owner with box.export"
                )
        for account, size in debits.items():
            account.bytes_left -= size


def affordable(label: Label, epsilon: float, delta: float) -> tuple[float, float]:
    """What a run or a call that asks for these is to spend, or PolicyError. Nothing is debited.

    Equal parts of a budget, as floats, may add up to slightly more than it. The last part then gets
    what is left, and the noise that goes with that.
    """
    (account,) = label
    epsilon, delta = map(_trim_to_budget, (epsilon, delta), account.privacy_left)
    authorize_private(label, epsilon, delta, debit=False)
    return epsilon, delta


def _trim_to_budget(asked: float, left: Fraction) -> float:
    if not _decimal(asked) * (1 - _ROUNDING) <= left < _decimal(asked):
        return asked
    nearest = float(left)
    return nearest if _decimal(nearest) <= left else math.nextafter(nearest, 0)


def authorize_private(label: Label, epsilon: float, delta: float, debit: bool) -> None:
    """Allow the noisy sums of one private run or call to lose their label, or raise PolicyError.

    This and `authorize` are the only releases. They compose by addition, and nothing is refunded.
    """
    require_live(label)
    (account,) = label
    if account.grant.policy.open:
        return
    if not account.grant.policy.epsilon:
        raise PolicyError(
            "this table's grant has no privacy budget. Ask the owner for one, made with "
            "`glovebox grant --epsilon E --delta D`"
        )
    with _debit_lock:
        have = account.privacy_left
        left = have[0] - _decimal(epsilon), have[1] - _decimal(delta)
        if min(left) < 0:
            raise PolicyError(
                f"this asks for epsilon {epsilon} and delta {delta}, and the table's grant has "
                f"{float(have[0])} and {float(have[1])} left. Nothing was spent. Calls add up in "
                "both: ask for less, or ask the owner for a new grant"
            )
        if debit:
            account.privacy_left = _drop_residue(left[0], epsilon), _drop_residue(left[1], delta)


def _drop_residue(left: Fraction, spent: float) -> Fraction:
    """Equal parts may also add up to slightly less than the budget. That residue is spent too."""
    return left if left > _decimal(spent) * _ROUNDING else Fraction(0)


def privacy_left(label: Label) -> tuple[float, float]:
    """The epsilon and the delta that private runs on such values can still spend."""
    lefts = [(0, 0) if account.void else account.privacy_left for account in label] or [(0, 0)]
    return float(min(left[0] for left in lefts)), float(min(left[1] for left in lefts))


def bytes_left(label: Label) -> tuple[int | None, str]:
    """How many bytes of such values can still go to the host, and the kind of grant that says so.

    None means any number.
    """
    limited = [account for account in label if not is_free(frozenset([account]))]
    if not limited:
        return None, "open"
    if any(account.void for account in limited):
        return 0, "void"
    tightest = min(limited, key=_tightest_first)
    policy = tightest.grant.policy
    kind = "bytes" if policy.reveal_bytes else "private" if policy.epsilon else "default"
    return tightest.bytes_left, kind


def _tightest_first(account: Account) -> tuple[int, int]:
    return account.bytes_left, account.serial
