"""An Enclave that has several members. `gb.ray.Pool` is this, with Ray to place them."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple, Protocol

from glovebox.client.seat import LostWithMemberError, MemberLostError, ReadSpans
from glovebox.client.team import Team, Transport
from glovebox.core.secret import Secret
from glovebox.errors import IntegrityError, PolicyError, TableError
from glovebox.frame.loading import load_granted, open_grants
from glovebox.frame.table import Table
from glovebox.host import Enclave, attach, runtime_of
from glovebox.owner.roster import RosterEntry, write_roster
from glovebox.pooling.lead import Contact, LeadConnection
from glovebox.pooling.tables import SealedFile, SharedTable, open_table
from glovebox.sealed.files import StrPath
from glovebox.sealed.header import Header
from glovebox.sealed.pool_grant import read_member_grants


class Member(NamedTuple):
    """`pid` is the enclave's process on the member's machine, or None if it was already served."""

    rank: int
    address: str
    fingerprint: str
    pid: int | None
    actor_pid: int
    alive: bool


class Placement(Transport, Protocol):
    """Members that have been started."""

    contacts: list[Contact]
    actor_pids: list[int]

    def file_reader(self, path: str, header: bytes, size: int) -> ReadSpans:
        """Lets members that do not see the driver's file read it."""

    def close(self) -> None: ...


class PooledEnclave(Enclave):
    def __init__(self, placement: Placement, timeout: float) -> None:
        self._placement, self._contacts = placement, placement.contacts
        self._team = Team(placement, len(self._contacts), timeout)
        self._lead = LeadConnection(self._team, self._contacts, timeout, placement.close)
        try:
            self._lead.connect_all()
            attach(self, self._lead)
        except BaseException:
            self._lead.close()
            raise
        runtime_of(self).team = self._team

    def __repr__(self) -> str:
        size, lost = self._team.size, len(self._team.lost)
        state = ", closed" if self._team.closed else f", {lost} lost" if lost else ""
        return f"Pool({size} member{'s' * (size > 1)}{state})"

    @property
    def members(self) -> list[Member]:
        """Every member, lost or not, by rank. The first that is alive is the lead."""
        self._lead.call_roll()
        pairs = enumerate(zip(self._contacts, self._placement.actor_pids, strict=True))
        return [
            Member(rank, own.address, own.fingerprint, own.pid, actor, self._is_alive(rank))
            for rank, (own, actor) in pairs
        ]

    def write_roster(self, path: StrPath) -> str:
        """List the living members, for `glovebox grant --roster`. Returns the pool's fingerprint.

        The file holds the access tokens of the enclaves that the pool started, and of no others.
        """
        self._lead.call_roll()
        contacts = [self._contacts[rank] for rank in self._team.alive()]
        entries = [
            RosterEntry(own.address, own.fingerprint, None if own.pid is None else own.token)
            for own in contacts
        ]
        return write_roster(path, entries)

    def load(
        self,
        path: StrPath,
        *,
        grant: StrPath | None = None,
        key: StrPath | None = None,
        shared: bool = True,
    ) -> Table:
        """As `Enclave.load`, under a grant for this pool's roster. Only the lead reads all rows.

        A member reads its blocks from `path` if it finds the same file there, and otherwise through
        the object store. With `shared=False` it does not look.
        """
        if (grant is None) == (key is None):
            raise PolicyError("load needs either grant= from the owner, or key= for development")
        if key is not None and any(contact.pid is None for contact in self._contacts):
            raise PolicyError(
                "key= is only for enclaves that the pool has started. For these the owner runs "
                "`glovebox grant --roster`, and you pass the file as grant="
            )
        if os.path.exists(path) and not (os.path.isfile(path) or os.path.isdir(path)):
            raise TableError(
                f"{os.fspath(path)} is not a regular file, and a pool's members read a table in "
                "any order. Copy it to a file, and load that"
            )
        found: list[SharedTable] = []

        def grant_for(header: Header) -> tuple[bytes, bytes]:
            ranks = self._team.alive()
            contacts = [self._contacts[rank] for rank in ranks]
            if key is not None:
                grants = open_grants(header, key, [own.grant_key for own in contacts])
                persons = b""
            else:
                assert grant is not None
                grants, persons = read_member_grants(grant, [own.fingerprint for own in contacts])
            by_rank = dict(zip(ranks, grants, strict=True))
            found.append(SharedTable(header, SealedFile(os.fspath(path)), by_rank))
            self._lead.journal.add_table(found[0])
            return grants[0], persons

        table, source = load_granted(runtime_of(self), path, grant_for)
        loaded = self._lead.journal.add_table(found[0])
        loaded.file = found[0].file  # This copy has just been checked.
        try:
            self._share(loaded, os.path.abspath(path), shared)
        except IntegrityError as error:
            raise IntegrityError(f"cannot load {os.fspath(path)}: {error}") from None
        assert source.names is not None
        self._team.anchor = source.names.label
        self._team.tables.add(loaded.header.digest)
        return table

    def export(self, values: Table | Mapping[str, Secret], path: StrPath) -> None:
        """As `Enclave.export`. A file has one writer, so it is begun again if the lead is lost."""
        while True:
            lost = len(self._team.lost)
            try:
                return super().export(values, path)
            except LostWithMemberError:
                if len(self._team.lost) == lost:
                    raise

    def _share(self, table: SharedTable, path: str, shared: bool) -> None:
        without: Sequence[int] = self._team.alive()
        if shared:
            without = self._open_on(without, table, path, None)
        if without:
            reader = self._placement.file_reader(path, table.header.raw, table.file.size)
            self._open_on(without, table, path, reader)

    def _open_on(
        self, ranks: Sequence[int], table: SharedTable, path: str, read: ReadSpans | None
    ) -> list[int]:
        """Returns the ranks of the members that did not find the file."""
        team, raw, size = self._team, table.header.raw, table.file.size
        tickets = [
            team.submit(r, open_table, raw, table.grants[r], path, size, read) for r in ranks
        ]
        without = []
        for rank, ticket in zip(ranks, tickets, strict=True):
            with suppress(MemberLostError):
                if not team.result(ticket):
                    without.append(rank)
        return without

    def _is_alive(self, rank: int) -> bool:
        return rank not in self._team.lost and not self._team.closed
