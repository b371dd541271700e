"""The driver's connection to one member, which makes the driver's values there when it must."""

import itertools
from collections.abc import Iterable
from typing import Any, TypeVar

from glovebox.client.connection import Connection
from glovebox.client.seat import LostWithMemberError
from glovebox.client.session import Sizes
from glovebox.pooling.journal import UPLOAD, Journal, ValueLineage, ids_read
from glovebox.pooling.tables import SharedTable
from glovebox.wire import requests as wire
from glovebox.wire.codec import Message
from glovebox.wire.records import Record
from glovebox.wire.replies import parse_reply

R = TypeVar("R", bound=Record)
# For what the pool keeps itself, apart from the session's values.
own_ids = itertools.count(UPLOAD - 1, -1)


class Mirror:
    def __init__(self, rank: int, connection: Connection, journal: Journal) -> None:
        self.rank, self.connection, self._journal = rank, connection, journal
        self.piece = Sizes.within(connection.call(wire.MemoryRequest()).limit).piece
        # The ids of the values, streams and programs that are there.
        self.present: set[int] = set()
        # The grant that a checkpoint would be restored under, by the table's id.
        self._current: dict[bytes, SharedTable] = {}
        self._streams: dict[SharedTable, int] = {}

    def call(self, request: wire.Request[R]) -> R:
        """As `request`. What it makes is the caller's to free."""
        return parse_reply(request, self.request(request.to_message()))

    def request(self, message: Message) -> Message:
        """Send a request of the driver's, after making here whatever it reads."""
        self._ensure(ids_read(message))
        if message["type"] == "restore":
            self._use_grants(self._journal.restored_under(message))
        if (program := message.get("program")) is None:
            return self._send(message)
        if program not in self.present and "define" not in message:
            message = {**message, "define": self._journal.programs[program]}
        reply = self._send(message)
        if program in self._journal.programs:
            self.present.add(program)
        return reply

    def free(self, ids: Iterable[int], at_once: bool = True) -> bool:
        ids = list(ids)
        if ids and not self.connection.notify(wire.FreeRequest(ids).to_message(), at_once):
            return False
        self.present.difference_update(ids)
        return True

    def budget(self, tables: Iterable[SharedTable]) -> wire.BudgetReply:
        """What this member's grants for these tables still allow."""
        streams = [self._streams.get(table) or self._open(table) for table in tables]
        return self.connection.call(wire.BudgetRequest(streams))

    def _send(self, message: Message) -> Message:
        kind = message["type"]
        if kind in ("load", "restore"):  # These end any upload that is under way.
            self.present.discard(UPLOAD)
        if "grant" not in message:
            return self.connection.request(message)
        table = self._journal.table_in(message)
        if kind == "load":
            self._current.pop(table.header.tables[0], None)
        reply = self.connection.request({**message, "grant": table.grants[self.rank]})
        if kind == "load":
            self._current[table.header.tables[0]] = table
        return reply

    def _open(self, table: SharedTable) -> int:
        """Present the table's grant, without its rows. Returns the id of its stream."""
        ids = [self._streams.get(table) or next(own_ids), next(own_ids)]
        grant = table.grants[self.rank]
        self._send(wire.LoadRequest(table.header.raw, grant, ids, streamed=True).to_message())
        self._streams[table] = ids[0]
        return ids[0]

    def _use_grants(self, tables: Iterable[SharedTable]) -> None:
        for table in tables:
            if self._current.get(table.header.tables[0]) is not table:
                self._open(table)

    def _ensure(self, ids: Iterable[int]) -> None:
        live = self._journal.lineages
        wanted = {id: live[id] for id in ids if id not in self.present and id in live}
        if not wanted:
            return
        order = self._in_order(wanted)
        last_use = {id: lineage for lineage in order for id in lineage.inputs}
        made: set[int] = set()
        try:
            for lineage in order:
                made.update(lineage.makes)
                self._replay(lineage)
                self.present.update(id for id in lineage.makes if id in live)
                touched = [*lineage.inputs, *lineage.makes]
                done = [id for id in touched if last_use.get(id, lineage) is lineage]
                self.free(id for id in done if id not in live)
        finally:
            self.free(made - self.present)

    def _in_order(self, wanted: dict[int, ValueLineage]) -> list[ValueLineage]:
        """The lineages to replay for these values, oldest first."""
        found, waiting = set[ValueLineage](), list(wanted.values())
        live = self._journal.lineages  # A live input may have been saved since it was read.
        while waiting:
            if (lineage := waiting.pop()) in found:
                continue
            if lineage.unrepeatable:
                raise LostWithMemberError(
                    "this needs something that was lost with a member of the pool: "
                    f"{lineage.unrepeatable}. Do that work again; the other members will take it"
                )
            found.add(lineage)
            inputs = lineage.inputs.items()
            waiting += [live.get(id, own) for id, own in inputs if id not in self.present]
        return sorted(found, key=lambda lineage: lineage.serial)

    def _replay(self, lineage: ValueLineage) -> None:
        if lineage.kind == "restore":
            self._use_grants(lineage.tables)
        for message in lineage.replayed(self.piece):
            if message["type"] == "run":
                self._run_again(message)
            else:
                self._send(message)

    def _run_again(self, message: Message) -> None:
        """Outputs that went back to the host are kept and dropped instead, which spends nothing."""
        program = next(own_ids)
        keep: list[Any] = [next(own_ids) if id is None else id for id in message["keep"]]
        try:
            self._send({**message, "program": program, "keep": keep})
        finally:
            self.free([program, *(id for id in keep if id not in message["keep"])])
