"""Places a pool's actors on a cluster, carries its jobs, and ends them."""

import logging
import os
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from glovebox.client.interrupts import deferred
from glovebox.client.seat import ReadSpans
from glovebox.client.team import Orders, Ticket, replace_in, settled
from glovebox.errors import EnclaveError, ShapeError, TableError
from glovebox.pooling.lead import Contact
from glovebox.ray.actors import (
    Awaited,
    EnclaveOptions,
    MemberActor,
    ReaderActor,
    StoreReader,
    ray_failure,
)
from glovebox.ray.cluster import Cluster

# Seconds that an actor is given to end its enclave, and then to end, when the pool closes.
_GRACE, _LAST_WAIT = 1.0, 10.0
_DISCONNECTED = "Ray was shut down while this Pool was open. Close pools first, and start a new one"


class RayPlacement:
    """It ends only its own actors, and the cluster only if a pool started it."""

    def __init__(self, timeout: float, start_timeout: float) -> None:
        self.contacts: list[Contact] = []
        self.actor_pids: list[int] = []
        self._timeout, self._start_timeout = timeout, start_timeout
        self._actors: list[Any] = []
        self._readers: list[Any] = []
        self._closed = False
        self.cluster = Cluster.join()

    def start(
        self, enclaves: Sequence[EnclaveOptions | Contact], options: Mapping[str, Any]
    ) -> None:
        """`options` are Ray's, for each actor. None is restarted: its grants died with it."""
        try:
            actor = ray.remote(concurrency_groups={"control": 1}, max_restarts=0, **options)
            member = actor(MemberActor)
        except (TypeError, ValueError) as error:
            raise ShapeError(f"Ray refuses the pool's options: {error}") from None
        if shortage := _shortage(len(enclaves), options):
            if self.cluster.is_local:
                raise _unplaced(f"the local Ray cluster cannot place the pool: {shortage}")
            logging.getLogger("glovebox").warning(
                "Glovebox: %s. Waiting up to %g s for it to grow.", shortage, self._start_timeout
            )
        for rank in range(len(enclaves)):
            self._actors.append(member.remote(rank, self._timeout))
        pairs = zip(self._actors, enclaves, strict=True)
        answers = [actor.start.remote(enclave).future() for actor, enclave in pairs]
        if late := wait(answers, self._start_timeout).not_done:
            raise _unplaced(
                f"Ray has not placed {len(late)} of the pool's {len(answers)} members within "
                f"{self._start_timeout:g} s: {shortage or 'what they need may be in use'}"
            )
        for rank, answer in enumerate(answers):
            if failure := answer.exception():
                raise EnclaveError(
                    f"Ray could not start member {rank} of the pool. Every machine needs this "
                    f"version of Glovebox. Ray says: {failure}"
                )
            if isinstance(started := answer.result(), Exception):
                raise started
            self.contacts.append(started[0])
            self.actor_pids.append(started[1])

    def submit(self, rank: int, serial: int, job: Any, args: Sequence[Any]) -> Ticket:
        self._require_connected()
        args = replace_in(args, Ticket, lambda ticket: Awaited(ticket.rank, ticket.value))
        status, value = self._actors[rank].run.options(num_returns=2).remote(serial, job, args)
        return Ticket(rank, _outcome(status, rank), value)

    def ping(self, rank: int, orders: Orders) -> "Future[Exception | None]":
        if not self.cluster.is_connected:
            return settled(EnclaveError(_DISCONNECTED))
        return _outcome(self._actors[rank].ping.remote(orders), rank)

    def put(self, value: Any) -> Any:
        self._require_connected()
        return ray.put(value)

    def get(self, ticket: Ticket) -> Any:
        self._require_connected()
        try:
            return ray.get(ticket.value)
        except RayError as error:
            raise ray_failure(error, ticket.rank) from None

    def end(self, rank: int) -> None:
        if self.cluster.is_connected:
            ray.kill(self._actors[rank])

    def file_reader(self, path: str, header: bytes, size: int) -> ReadSpans:
        """One actor reads all the files, and another is started only if it has died."""
        self._require_connected()
        name, found = os.urandom(16), None
        if self._readers:
            with suppress(RayError):
                found = self._open(path, header, size, name)
        if found is None:
            here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), False)
            reader = ray.remote(num_cpus=0, scheduling_strategy=here, max_concurrency=4)
            self._readers.append(reader(ReaderActor).remote())
            with suppress(RayError):
                found = self._open(path, header, size, name)
        if not found:
            raise TableError(
                f"some members do not see {path}, and Ray cannot read it for them on this machine. "
                "Put it at the same path on every machine, or run this program on one of them"
            )
        return StoreReader(self._readers[-1], name, self._timeout)

    def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        with deferred():
            try:
                if self.cluster.is_connected:
                    self._end_actors()
            finally:
                self.cluster.leave()

    def _open(self, path: str, header: bytes, size: int, name: bytes) -> bool:
        answer = self._readers[-1].open.remote(path, header, size, name)
        return bool(ray.get(answer, timeout=self._start_timeout))

    def _end_actors(self) -> None:
        """An enclave would die with its actor, but nobody would then wait for it."""
        started = self._actors[: len(self.contacts)]
        wait([actor.stop.remote().future() for actor in started], _GRACE)
        actors = [*self._actors, *self._readers]
        for actor in actors:
            ray.kill(actor)
        deadline = time.monotonic() + _LAST_WAIT
        for actor in actors:
            with suppress(RayError):
                while time.monotonic() < deadline:
                    ray.get(actor.__ray_ready__.remote(), timeout=deadline - time.monotonic())

    def _require_connected(self) -> None:
        if not self.cluster.is_connected:
            raise EnclaveError(_DISCONNECTED)


def _outcome(reference: Any, rank: int) -> "Future[Exception | None]":
    outcome: Future[Exception | None] = Future()

    def settle(answer: "Future[Exception | None]") -> None:
        error = answer.exception()
        outcome.set_result(ray_failure(error, rank) if error else answer.result())

    reference.future().add_done_callback(settle)
    return outcome


def _shortage(size: int, options: Mapping[str, Any]) -> str | None:
    """What the whole cluster lacks for so many actors, even when it is idle."""
    named = {"CPU": "num_cpus", "GPU": "num_gpus", "memory": "memory"}
    each = {name: options.get(option) or 0 for name, option in named.items()}
    have = ray.cluster_resources()
    for name, amount in {**each, **(options.get("resources") or {})}.items():
        if size * amount > have.get(name, 0):
            return f"its members need {size * amount:g} {name}, and Ray has {have.get(name, 0):g}"
    return None


def _unplaced(cause: str) -> EnclaveError:
    return EnclaveError(
        f"{cause}. Ask for fewer members or for less for each, or add machines to the cluster"
    )
