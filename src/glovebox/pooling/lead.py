"""The pool's one connection: it goes to the lead, and to the next member if the lead is lost."""

import os
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

from glovebox.client.connection import Connection
from glovebox.client.seat import enclave_loss
from glovebox.client.team import Team
from glovebox.errors import EnclaveError, Error, PolicyError
from glovebox.pooling.budgets import Budgets
from glovebox.pooling.journal import Journal, ids_read
from glovebox.pooling.mirror import Mirror
from glovebox.pooling.saving import save
from glovebox.wire.codec import Message
from glovebox.wire.requests import MemoryRequest, ReadReply

# Computed values are saved once the journal has kept so many more bytes, or so many more requests,
# or the lead has worked for so many more seconds. That bounds the driver's memory, and a replay.
_SAVE_BYTES, _SAVE_REQUESTS, _SAVE_SECONDS = 256 << 20, 10_000, 30.0


class Contact(NamedTuple):
    """How to reach a member's enclave. `pid` is None for one that the pool did not start."""

    address: str
    fingerprint: str
    token: str | None
    grant_key: bytes
    pid: int | None


class LeadConnection(Connection):
    """It has no socket of its own. `on_close` ends the members."""

    def __init__(
        self, team: Team, contacts: Sequence[Contact], timeout: float, on_close: Callable[[], None]
    ) -> None:
        self.journal = Journal()
        self._team, self._contacts, self._timeout = team, contacts, timeout
        self._on_close, self._process = on_close, os.getpid()
        self._lock = threading.Lock()
        self._mirrors: dict[int, Mirror] = {}
        # How near the next save is. It is due at 1.
        self._wear = 0.0
        self.address, self.grant_key = contacts[0].address, contacts[0].grant_key
        self.fingerprint = contacts[0].fingerprint

    @property
    def failure(self) -> str | None:
        return self._team.closed

    def request(self, message: Message) -> Message:
        if os.getpid() != self._process:
            raise EnclaveError("a Pool cannot be used after a fork; open one in this process")
        with self._lock:
            if "define" in message and "program" in message:
                self.journal.programs[message["program"]] = message["define"]
            while True:
                ranks = self._team.alive()
                try:
                    return self._attempt(message, ranks)
                except EnclaveError:
                    if not self._lose_failed(ranks):
                        raise

    def connect_all(self) -> None:
        """Now, so that a member which the driver cannot reach is an error and not a loss."""
        for rank in range(len(self._contacts)):
            self._connect(rank)

    def call_roll(self) -> None:
        """Give up the members whose actors or enclaves do not answer."""
        self._team.call_roll()
        # A thread that holds the lock is watching the lead already.
        if not self._team.closed and self._lock.acquire(blocking=False):
            try:
                self._close_lost()
                for rank in list(self._mirrors):
                    with suppress(EnclaveError):
                        self._mirror(rank).call(MemoryRequest())
                self._lose_failed([])
            finally:
                self._lock.release()

    def post(self, message: Message) -> list[Message]:
        """Nothing is sent ahead. Without a reply, the caller makes an ordinary request."""
        return []

    def settle(self) -> None:
        pass

    def notify(self, message: Message, at_once: bool = False) -> bool:
        """Only `free` has no reply."""
        if os.getpid() != self._process or not self._lock.acquire(blocking=False):
            return False
        try:
            self.journal.forget(message["ids"])
            self._close_lost()
            usable = [m for m in self._mirrors.values() if m.connection.failure is None]
            # An abandoned request may have left a value on the lead that was never noted.
            lead = min(usable, key=lambda mirror: mirror.rank, default=None)
            sent = [
                m.free(message["ids"] if m is lead else m.present & set(message["ids"]), at_once)
                for m in usable
            ]
            return all(sent)
        finally:
            self._lock.release()

    def close(self, reason: str = "this Pool is closed, and its Secrets with it") -> None:
        if os.getpid() == self._process and not self._team.closed:
            self._team.closed = reason
            for mirror in list(self._mirrors.values()):
                mirror.connection.close(reason)
            self.journal.lineages.clear()
            self.journal.tables.clear()
            self.journal.latest.clear()
            self._on_close()

    def _attempt(self, message: Message, ranks: list[int]) -> Message:
        kind, lead = message["type"], self._mirror(ranks[0])
        if kind == "budget" and len(ranks) > 1:
            return self._budgets(ranks).total(message["ids"]).to_message()
        target = self._target(message, ranks, lead)
        if target is not lead and kind in ("private", "measure"):
            save(self.journal, lead, self.journal.computed(ids_read(message)))
        started, kept = time.monotonic(), self.journal.kept
        try:
            reply = target.request(message)
        except PolicyError:
            if (shared := self._release_together(message, ranks)) is None:
                raise
            return shared
        target.present.update(made := self.journal.record(message))
        if kind == "private_steps":
            save(self.journal, target, made)
        self._wear += (time.monotonic() - started) / _SAVE_SECONDS + 1 / _SAVE_REQUESTS
        self._wear += (self.journal.kept - kept) / _SAVE_BYTES
        if self._wear >= 1 and kind == "run":
            self._save_computed(lead)
        return reply

    def _target(self, message: Message, ranks: list[int], lead: Mirror) -> Mirror:
        """Private work starts on a member that can pay for it, and stays there."""
        match message["type"]:
            case "private" if len(ranks) > 1:
                self._team.note_unsharded("a private run")
                asked = message["epsilon"], message["delta"]
                return self._budgets(ranks).payer_of_private(message["columns"], asked)
            case "measure" if message["privacy"] and len(ranks) > 1:
                self._team.note_unsharded("a private statistic")
                return self._budgets(ranks).payer_of_private([message["table"]], message["privacy"])
            case "private_steps" | "measure" | "measure_rows":
                homes = (self._mirrors.get(rank) for rank in ranks)
                return next((m for m in homes if m and message["id"] in m.present), lead)
        return lead

    def _release_together(self, message: Message, ranks: list[int]) -> Message | None:
        """The reply to a request that the lead has refused, if more members could pay for it."""
        is_release = message["type"] == "read" or None in message.get("keep", ())
        if not is_release or len(ranks) == 1:
            return None
        budgets = self._budgets(ranks)
        if not budgets.counts_bytes(ids_read(message)):
            return None
        if message["type"] == "run":
            return budgets.run(message)
        return ReadReply(tuple(budgets.read(message["ids"]))).to_message()

    def _save_computed(self, lead: Mirror) -> None:
        """The request has succeeded, so a failure here must not be its failure."""
        self._wear = 0.0
        with suppress(Error):
            save(self.journal, lead, self.journal.computed(sorted(lead.present)))

    def _budgets(self, ranks: list[int]) -> Budgets:
        return Budgets(self.journal, [self._mirror(rank) for rank in ranks])

    def _mirror(self, rank: int) -> Mirror:
        """A connection that Ctrl-C broke is made again. The enclave still has its budget."""
        if self._mirrors[rank].connection.failure:
            try:
                self._connect(rank)
            except Error as error:
                self._team.lose(rank, enclave_loss(str(error)))
                raise EnclaveError(str(error)) from None
        return self._mirrors[rank]

    def _connect(self, rank: int) -> None:
        address, fingerprint, token, _, _ = self._contacts[rank]
        connection = Connection(address, fingerprint, token, self._timeout)
        self._mirrors[rank] = Mirror(rank, connection, self.journal)

    def _lose_failed(self, ranks: list[int]) -> bool:
        """Give up the members whose connections have failed. Says whether any of these is lost."""
        for rank, mirror in list(self._mirrors.items()):
            if mirror.connection.failure:
                self._team.lose(rank, enclave_loss(mirror.connection.failure))
        self._close_lost()
        return any(rank in self._team.lost for rank in ranks)

    def _close_lost(self) -> None:
        for rank in self._mirrors.keys() & self._team.lost.keys():
            self._mirrors.pop(rank).connection.close()
