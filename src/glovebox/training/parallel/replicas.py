"""The driver's side of data-parallel steps: what members hold, and one round trip on them.

The driver's state stays on the lead, and moves on only when a whole round trip has ended.
"""

import secrets
import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from glovebox.client.messages import addressed, opened
from glovebox.client.runtime import Runtime
from glovebox.client.seat import MemberLostError
from glovebox.client.session import Handle
from glovebox.client.team import Team, Ticket
from glovebox.client.workspace import give_back_reserved
from glovebox.errors import EnclaveError
from glovebox.training.parallel import jobs
from glovebox.training.parallel.jobs import Supply, Trip, TripKeys
from glovebox.training.parallel.partition import BatchSplit


class TripWork(NamedTuple):
    """`steps` of a packed program, which is known by `number`. `supply` gives a shard's batches."""

    number: int
    program: bytes
    split: BatchSplit
    steps: int
    carried: Sequence[Handle]
    fixed: Sequence[Handle]
    shared: Sequence[Handle]
    supply: Callable[[Trip, int], Supply]


class Replicas:
    """The members' copies of the driver's values, which they drop when this object is dropped.

    The number of `shards` never changes, so a member's death changes no bit of the result.
    """

    def __init__(self, runtime: Runtime, team: Team) -> None:
        self.runtime, self.team, self.shards = runtime, team, len(team.alive())
        # For each program and shard: its stages' senders, and the members that have learnt it.
        self.senders: dict[tuple[int, int], list[list[int]]] = {}
        self.learnt: set[tuple[int, int, int]] = set()
        self._name = f"replica {secrets.token_hex(8)}"
        self._keys = weakref.WeakKeyDictionary[Handle, Hashable]()
        self._holders: list[int] = []
        self._finalizer: weakref.finalize[..., Replicas] | None = None

    def clear(self, wait: bool = False) -> None:
        """Let the members drop all that they hold."""
        if self._finalizer is not None:
            self._finalizer.detach()
            self._holders, self._finalizer = [], None
            self.learnt.clear()
            if wait:
                self.team.everywhere(jobs.forget_replica, self._name)
            else:
                _forget(self.team, self._name)

    def run(self, work: TripWork) -> list[Handle]:
        """The last state and then the collected outputs, on the lead."""
        if self._finalizer is None:
            self._finalizer = weakref.finalize(self, _forget_soon, self.team, self._name)
            self._finalizer.atexit = False
        while True:
            ranks = self.team.alive()[: work.split.shards]
            # Until the round trip ends, nobody is known to hold anything.
            known = self._keys if set(ranks) <= set(self._holders) else type(self._keys)()
            self._holders = []
            # Only if all who held the state are lost does it come from the driver again.
            with suppress(MemberLostError), self.team.scope() as scope:
                trip = Trip(self._name, scope, secrets.token_hex(16), work.number, work.steps)
                attempt = _Attempt(self, work, trip, ranks)
                attempt.begin(known)
                results = attempt.finish()
                for handle in work.carried:
                    known.pop(handle, None)
                known.update(
                    {x: (trip.run, at) for at, x in enumerate(results[: len(work.carried)])}
                )
                self._keys, self._holders = known, ranks
                return results


class _Attempt:
    """A round trip on the members with these ranks, for as long as one of them lives."""

    def __init__(self, replicas: Replicas, work: TripWork, trip: Trip, ranks: list[int]) -> None:
        self._replicas, self._work, self._trip, self._ranks = replicas, work, trip, ranks
        self._team, self._runtime = replicas.team, replicas.runtime
        # The member that has each shard's rows.
        self._homes: dict[int, int] = {}

    def begin(self, known: "weakref.WeakKeyDictionary[Handle, Hashable]") -> None:
        """Send the values that members lack, and add them to those `known`."""
        work, team = self._work, self._team
        groups = work.carried, work.fixed, work.shared
        new = {x: x.id for group in groups for x in group if x not in known}
        live = set(known.values())
        known.update(new)
        carried, fixed, shared = ([known[x] for x in group] for group in groups)
        keys, sent = TripKeys(carried, fixed, shared, list(new.values()), live), None
        if new:
            values = addressed(self._trip.purpose("state"), list(new))
            sent = team.put(team.seal(self._runtime, values))
        give_back_reserved(self._runtime.session)
        self._on_each(jobs.begin, keys, sent)

    def finish(self) -> list[Handle]:
        for step in range(self._work.steps):
            self._despite_losses(self._step, step)
        self._on_each(jobs.keep_state)
        parcel = self._despite_losses(self._hand_back)
        return opened(self._runtime.session, self._trip.purpose("result"), parcel)

    def _step(self, step: int) -> None:
        self._place_shards()
        team, senders = self._team, self._replicas.senders
        stages: list[dict[int, Ticket]] = []
        # Stage by stage, or a member with two shards would wait for its own next job.
        for number in range(len(senders[self._work.number, 0])):
            tickets = {}
            for shard, rank in self._homes.items():
                messages = [stages[-1][s] for s in senders[self._work.number, shard][number]]
                place = step, number, shard
                tickets[shard] = team.submit(rank, jobs.run_stage, self._trip, *place, messages)
            stages.append(tickets)
        while stages:
            team.wait(stages.pop(0).values())

    def _place_shards(self) -> None:
        """Give each shard that has no living member to the one with the fewest."""
        work, team, replicas, living = self._work, self._team, self._replicas, self._living()
        homes = {shard: rank for shard, rank in self._homes.items() if rank in living}
        lessons: dict[tuple[int, int], Ticket] = {}
        supplies = []
        for shard in range(work.split.shards):
            if shard in homes:
                continue
            rank = homes[shard] = min(living, key=list(homes.values()).count)
            if (work.number, shard, rank) not in replicas.learnt:
                lesson = self._trip, work.program, work.split, shard
                lessons[shard, rank] = team.submit(rank, jobs.learn, *lesson)
            supply = work.supply(self._trip, shard)
            supplies.append(team.submit(rank, jobs.take_shard, self._trip, shard, supply))
        give_back_reserved(self._runtime.session)
        for (shard, rank), ticket in lessons.items():
            replicas.senders[work.number, shard] = team.result(ticket)
            replicas.learnt.add((work.number, shard, rank))
        team.wait(supplies)
        self._homes = homes

    def _hand_back(self) -> Any:
        return self._team.result(self._team.submit(self._living()[-1], jobs.hand_back, self._trip))

    def _on_each(self, job: Callable[..., None], *args: Any) -> None:
        for ticket in [self._team.submit(rank, job, self._trip, *args) for rank in self._living()]:
            with suppress(MemberLostError):
                self._team.wait([ticket])

    def _despite_losses(self, action: Callable[..., Any], *args: Any) -> Any:
        while self._living():
            with suppress(MemberLostError):
                return action(*args)

    def _living(self) -> list[int]:
        alive = self._team.alive()
        if living := [rank for rank in self._ranks if rank in alive]:
            return living
        raise MemberLostError("every member that held the state is lost")


def _forget(team: Team, name: str) -> None:
    with suppress(EnclaveError):
        for rank in team.alive():
            team.submit(rank, jobs.forget_replica, name)


def _forget_soon(team: Team, name: str) -> None:
    """A finalizer may run in the middle of another call to the transport."""
    if not team.closed:
        threading.Thread(target=_forget, args=(team, name), daemon=True).start()
