"""A pool's members, as `rows/` and `training/` see them: places to run jobs.

A job is a function at the top of a module. It is called with the member's `Seat` and then its
arguments. Those and its result are plain data and parcels: never Secrets, Handles or cells.
"""

import itertools
import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from glovebox.client import parcels
from glovebox.client.parcels import Parcel
from glovebox.client.runtime import Runtime
from glovebox.client.seat import LostWithMemberError, MemberLostError, Seat
from glovebox.client.session import Handle
from glovebox.errors import EnclaveError
from glovebox.sealed.header import Header

_log = logging.getLogger("glovebox")
# Seconds between two looks at the members' health, while the driver waits for a job.
_BEAT = 0.25
# For each member: the shards that it is given at once, and those whose results may wait in line.
_QUEUED, _AHEAD = 2, 4
# How many cancellations members are reminded of, and a serial number that none of them covers.
_REMEMBERED, _NEVER_CANCELLED = 16, -1


@dataclass(eq=False)
class Ticket:
    """A job's result, which stays in the object store.

    Among another job's arguments, or in a list there, it becomes that result.
    """

    rank: int | None  # None for what the driver has put.
    status: "Future[Exception | None]"
    value: Any  # The transport's reference to it.


class Orders(NamedTuple):
    """What every ping tells a member, so that it waits for nothing that will never come."""

    lost: frozenset[int] = frozenset()
    cancelled: tuple[range, ...] = ()  # The serial numbers of jobs that are not to be started.

    def cancels(self, serial: int) -> bool:
        return any(serial in serials for serials in self.cancelled)


class Transport(Protocol):
    """Carries jobs. A future's result is the error, or None. A future itself never raises."""

    def submit(self, rank: int, serial: int, job: Any, args: Sequence[Any]) -> Ticket: ...
    def ping(self, rank: int, orders: Orders) -> "Future[Exception | None]": ...
    def put(self, value: Any) -> Any: ...
    def get(self, ticket: Ticket) -> Any: ...
    def end(self, rank: int) -> None: ...


class Team:
    """Members are known by their ranks. One that is lost is ended, and never comes back."""

    def __init__(self, transport: Transport, size: int, timeout: float) -> None:
        self.size = size
        # Those of each member's enclave. For enclaves that were already served, it is a guess.
        self.threads = 1
        # Why each lost member was given up.
        self.lost: dict[int, str] = {}
        # The digests of the tables that every member can fetch blocks of.
        self.tables: set[bytes] = set()
        # A small value of the driver's, with the label of one of those tables.
        self.anchor: Handle | None = None
        self.closed: str | None = None
        self._transport, self._timeout = transport, timeout
        self._serials, self._cancelled = itertools.count(), deque[range](maxlen=_REMEMBERED)
        self._pings: dict[int, tuple[float, Future[Exception | None]]] = {}
        self._noted: set[str] = set()
        self._lock = threading.RLock()

    def alive(self) -> list[int]:
        """The ranks that are not known to be lost. The first is the lead's. Raises if none is."""
        if self.closed:
            raise EnclaveError(self.closed)
        if ranks := [rank for rank in range(self.size) if rank not in self.lost]:
            return ranks
        causes = "; ".join(f"member {rank}: {self.lost[rank]}" for rank in range(self.size))
        raise EnclaveError(
            f"every member of this pool is lost ({causes}). Start a new Pool, and ask the owner "
            "for a grant for its roster"
        )

    def has_table(self, header: Header) -> bool:
        """Whether members can fetch this table's blocks. They cannot fetch a spool's."""
        return header.digest in self.tables

    def seal(self, runtime: Runtime, values: Mapping[str, Handle]) -> Parcel:
        """Values of the driver's, for members. `parcels.unseal` brings a member's to the driver."""
        assert self.anchor is not None
        while True:
            lost = len(self.lost)
            try:
                return parcels.seal(runtime.session, values, self.anchor)
            except LostWithMemberError:  # A parcel has one writer, so the next lead begins again.
                if len(self.lost) == lost:
                    raise

    def submit(self, rank: int, job: Callable[..., Any], *args: Any) -> Ticket:
        """Queue a job, and return at once. Even a lost member gives a ticket, which then fails."""
        if rank not in self.alive():
            return Ticket(rank, settled(self._loss(rank)), None)
        return self._transport.submit(rank, next(self._serials), job, args)

    def put(self, value: Any) -> Ticket:
        """Store a large argument once, for several jobs."""
        self.alive()
        return Ticket(None, settled(None), self._transport.put(value))

    def wait(self, tickets: Iterable[Ticket]) -> None:
        """Wait for jobs, without fetching their results. Raises the first error of any.

        That is MemberLostError if its member is lost, or that of a ticket that it was given.
        """
        waiting = list(tickets)
        while waiting:
            for ticket in self._some_ended(waiting):
                self._check(ticket)
                waiting.remove(ticket)

    def result(self, ticket: Ticket) -> Any:
        """Wait for a job, and fetch its result to the driver."""
        self.wait([ticket])
        try:
            return self._transport.get(ticket)
        except MemberLostError as error:
            self.lose(error.rank, str(error))
            raise

    def everywhere(self, job: Callable[..., Any], *args: Any) -> dict[int, Any]:
        """The job's result on each member, by rank. Those that are lost meanwhile are left out."""
        tickets = {rank: self.submit(rank, job, *args) for rank in self.alive()}
        results = {}
        for rank, ticket in tickets.items():
            with suppress(MemberLostError):
                results[rank] = self.result(ticket)
        self.alive()
        return results

    def map(self, job: Callable[..., Any], shards: Iterable[Any], *args: Any) -> Iterator[Any]:
        """`job(seat, shard, *args)` for each shard, in order. A lost member's go to the others."""
        remaining = iter(shards)
        line: deque[_Shard] = deque()
        while True:
            room = _AHEAD * len(self.alive()) - len(line)
            line.extend(_Shard(own) for own in itertools.islice(remaining, max(room, 0)))
            if not line:
                return
            running, first = self._hand_out(line, job, args), line[0].ticket
            if first is None or not self._has_ended(first):
                self._some_ended(running)
                continue
            try:
                result = self.result(first)
            except MemberLostError:
                line[0].ticket = None
                continue
            line.popleft()
            yield result

    @contextmanager
    def scope(self) -> Iterator[str]:
        """A new name for `seat.state`. What members keep under it is dropped when the block ends.

        After an error or Ctrl-C, the block's jobs that have not started are cancelled first.
        """
        name = f"scope {(first := next(self._serials))}"
        try:
            yield name
        except BaseException:
            self._cancelled.append(range(first, next(self._serials)))
            self._tell_orders()
            raise
        finally:
            with suppress(EnclaveError):
                for rank in self.alive():
                    self._transport.submit(rank, _NEVER_CANCELLED, _forget, [name])

    def note_unsharded(self, what: str) -> None:
        """Log, once, that something large, such as "a sort", has only one member to run on."""
        if what not in self._noted and len(self.alive()) > 1:
            self._noted.add(what)
            _log.warning("Glovebox: %s is not sharded, so it runs on one member of the pool.", what)

    def lose(self, rank: int, cause: str) -> None:
        with self._lock:
            if rank in self.lost or self.closed:
                return
            self.lost[rank] = cause
        _log.warning(
            "Glovebox: member %d of the pool is lost, and its part of each budget with it: %s. "
            "%d of %d are left.",
            *(rank, cause, self.size - len(self.lost), self.size),
        )
        self._transport.end(rank)
        self._tell_orders()

    def call_roll(self) -> None:
        """Wait until every member has answered, or is lost."""
        with self._lock:
            self._pings = {rank: own for rank, own in self._pings.items() if not own[1].done()}
            self._look_at_health()
            asked = {rank: answer for rank, (_, answer) in self._pings.items()}
        while late := [a for rank, a in asked.items() if not a.done() and rank not in self.lost]:
            wait(late, _BEAT)
            self._look_at_health()
        self._look_at_health()

    def _hand_out(self, line: "deque[_Shard]", job: Any, args: Sequence[Any]) -> list[Ticket]:
        """Give waiting shards to the members with the least to do. Returns the running ones."""
        running = []
        for shard in line:
            if shard.ticket is None:
                continue
            if not self._has_ended(shard.ticket):
                running.append(shard.ticket)
                continue
            try:
                self._check(shard.ticket)
            except MemberLostError as error:
                if error.rank != shard.ticket.rank:  # An argument is lost, for every member.
                    raise
                shard.ticket = None
        for shard in (shard for shard in line if shard.ticket is None):
            queued = {rank: sum(t.rank == rank for t in running) for rank in self.alive()}
            rank = min(queued, key=queued.__getitem__)
            if queued[rank] >= _QUEUED:
                break
            shard.ticket = self.submit(rank, job, shard.argument, *args)
            running.append(shard.ticket)
        return running

    def _has_ended(self, ticket: Ticket) -> bool:
        return ticket.status.done() or ticket.rank in self.lost

    def _some_ended(self, tickets: Sequence[Ticket]) -> list[Ticket]:
        while not (ended := list(filter(self._has_ended, tickets))):
            if not wait([ticket.status for ticket in tickets], _BEAT, FIRST_COMPLETED).done:
                self._look_at_health()
                self.alive()
        return ended

    def _check(self, ticket: Ticket) -> None:
        if not ticket.status.done():
            assert ticket.rank is not None
            raise self._loss(ticket.rank)
        if isinstance(error := ticket.status.result(), MemberLostError):
            self.lose(error.rank, str(error))
            raise self._loss(error.rank)
        if error is not None:
            raise error

    def _loss(self, rank: int) -> MemberLostError:
        return MemberLostError(f"member {rank} of the pool is lost: {self.lost.get(rank)}", rank)

    def _look_at_health(self) -> None:
        """Keep one ping on its way to each member. A busy member answers it, and a stalled not."""
        with self._lock:
            for rank in self._reachable():
                if rank in self._pings:
                    sent, answer = self._pings[rank]
                    if not answer.done():
                        if time.monotonic() - sent > self._timeout:
                            self.lose(rank, f"its actor has been silent for {self._timeout:g} s")
                        continue
                    if (error := answer.result()) is not None:
                        self.lose(rank, str(error))
                        continue
                self._pings[rank] = time.monotonic(), self._ping(rank)

    def _tell_orders(self) -> None:
        for rank in self._reachable():
            self._ping(rank)

    def _ping(self, rank: int) -> "Future[Exception | None]":
        return self._transport.ping(rank, Orders(frozenset(self.lost), tuple(self._cancelled)))

    def _reachable(self) -> list[int]:
        return [] if self.closed else [rank for rank in range(self.size) if rank not in self.lost]


@dataclass
class _Shard:
    argument: Any
    ticket: Ticket | None = None


def team_of(runtime: Runtime) -> Team | None:
    """The members to share work among. None for an Enclave, and for a pool that has no table."""
    team: Team | None = runtime.team
    return team if team is not None and team.tables else None


def note_unsharded(runtime: Runtime, what: str) -> None:
    """As `Team.note_unsharded`, if this is a pool."""
    if runtime.team is not None:
        runtime.team.note_unsharded(what)


def settled(error: Exception | None) -> "Future[Exception | None]":
    future: Future[Exception | None] = Future()
    future.set_result(error)
    return future


def replace_in(args: Sequence[Any], kind: type, new: Callable[[Any], Any]) -> list[Any]:
    """A job's arguments, with `new(x)` for each `x` of that kind among them or in a list there."""

    def replaced(item: Any) -> Any:
        return new(item) if isinstance(item, kind) else item

    return [list(map(replaced, arg)) if type(arg) is list else replaced(arg) for arg in args]


def _forget(seat: Seat, name: str) -> None:
    seat.state.pop(name, None)
