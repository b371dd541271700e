"""How each of the driver's values was made, so that another member can make it again.

Values are immutable and the host picks their ids. So a request gives the same value under the same
id on any member that has its inputs.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from glovebox.pooling.tables import SharedTable
from glovebox.sealed.header import parse_header
from glovebox.sealed.offsets import block_span
from glovebox.wire.codec import Message
from glovebox.wire.requests import LoadDataRequest

# The id that stands for the table or checkpoint which is on its way in. A session's are from 0 up.
UPLOAD = -1
# The fields of each request that hold the ids of what it reads.
_READS = {
    "run": ["inputs"],
    "routes": ["inputs"],
    "read": ["ids"],
    "budget": ["ids"],
    "fetch": ["source"],
    "fetch_data": ["id"],
    "spool_data": ["id", "ids"],
    "export": ["ids"],
    "export_start": ["under"],
    "export_data": ["id", "value"],
    "private": ["columns", "state", "constants"],
    "private_steps": ["id", "state"],
    "measure": ["id", "table", "constants"],
    "measure_rows": ["id", "columns"],
}
# What cannot be made again, since it has a key or noise of its own. By the request that makes it.
_UNREPEATABLE = {
    "spool": "rows in a temporary file that only it could open, as after a large sort or join",
    "export": "a file that it was writing",
    "export_start": "a file that it was writing",
    "private": "a private run, whose budget is spent",
    "private_steps": "a private run, whose budget is spent",
    "measure": "a call with privacy=, whose budget is spent",
}
_serials = itertools.count()


@dataclass(eq=False)
class ValueLineage:
    """The requests that made some values, and the lineages of their inputs."""

    kind: str
    messages: list[Message]
    makes: list[int]
    inputs: dict[int, "ValueLineage"] = field(default_factory=dict)
    # At least the tables that these values depend on.
    tables: frozenset[SharedTable] = frozenset()
    # For a load: the bytes after the names that have been sent.
    sent: int = 0
    # If they cannot be made again: what they are.
    unrepeatable: str | None = None
    # The order to replay in.
    serial: int = field(default_factory=lambda: next(_serials))

    def replayed(self, piece: int) -> Iterator[Message]:
        """The messages to send again. A table's bytes are not kept, but read once more."""
        if self.kind not in ("load", "fetch"):
            yield from self.messages
            return
        (table,) = self.tables
        yield self.messages[0]
        start = block_span(table.header, 0)[0]
        for done in range(0, self.sent, piece):
            data = table.file.read([(start + done, min(piece, self.sent - done))])
            yield LoadDataRequest(data).to_message()
        for message in self.messages[1:]:
            spans = [block_span(table.header, block) for block in message.get("blocks", ())]
            yield {**message, "data": table.file.read(spans)}


class Journal:
    """A lineage lives for as long as one of its values does, or a value that was made from one."""

    def __init__(self) -> None:
        self.lineages: dict[int, ValueLineage] = {}
        # The encoded programs that the session has cached, by id.
        self.programs: dict[int, Any] = {}
        # By their headers and any of their grants, which are what a request names them by.
        self.tables: dict[tuple[bytes, bytes], SharedTable] = {}
        # The last to be loaded, by the table's id. A checkpoint is restored under that grant.
        self.latest: dict[bytes, SharedTable] = {}
        # The bytes of the arrays that have been kept, in all.
        self.kept = 0

    def record(self, message: Message) -> list[int]:
        """Note a request that has succeeded. Returns the ids that it made."""
        kind = message["type"]
        if kind == "load_data":
            return self._record_upload(message)
        if kind == "fetch_data":
            lineage = self.lineages[message["id"]]
            lineage.messages.append(self._copied({**message, "data": b""}))
            lineage.makes = [message["id"], *message["ids"]]
        elif kind == "spool_data":
            self.lineages[message["id"]].tables |= self.tables_of(message["ids"])
            return []
        elif makes := _ids_made(message):
            lineage = self._begin(message, makes)
        else:
            return []
        self.adopt(lineage, lineage.makes)
        return lineage.makes

    def adopt(self, lineage: ValueLineage, ids: Iterable[int]) -> None:
        self.lineages.update(dict.fromkeys(ids, lineage))

    def forget(self, ids: Iterable[int]) -> None:
        for id in ids:
            self.lineages.pop(id, None)
            self.programs.pop(id, None)

    def tables_of(self, ids: Iterable[int]) -> frozenset[SharedTable]:
        found = (self.lineages[id].tables for id in ids if id in self.lineages)
        return frozenset().union(*found)

    def add_table(self, table: SharedTable) -> SharedTable:
        """Gives the earlier one if it was loaded under that grant before: they have one budget."""
        names = [(table.header.raw, grant) for grant in table.grants.values()]
        table = self.tables.get(names[0], table)
        self.tables.update(dict.fromkeys(names, table))
        return table

    def table_in(self, message: Message) -> SharedTable:
        return self.tables[message["header"], message["grant"]]

    def restored_under(self, message: Message) -> frozenset[SharedTable]:
        ids = parse_header(message["header"]).tables
        return frozenset(self.latest[id] for id in ids if id in self.latest)

    def computed(self, ids: Iterable[int]) -> list[int]:
        """Those that a program made from other values, so that saving shortens their lineage."""
        found = ((id, self.lineages.get(id)) for id in ids)
        return [id for id, own in found if own and own.kind == "run" and own.inputs]

    def _begin(self, message: Message, makes: list[int]) -> ValueLineage:
        kind, read = message["type"], ids_read(message)
        tables = self.tables_of(read)
        if kind in _UNREPEATABLE:
            return ValueLineage(kind, [], makes, tables=tables, unrepeatable=_UNREPEATABLE[kind])
        inputs = {id: self.lineages[id] for id in read if id in self.lineages}
        if kind == "run":
            message = {**message, "define": self.programs[message["program"]]}
        elif kind in ("load", "names"):
            table = self.table_in(message)
            tables = frozenset([table])
            if kind == "load":
                self.latest[table.header.tables[0]] = table
        elif kind == "restore":
            tables = self.restored_under(message)
        return ValueLineage(kind, [self._copied(message)], makes, inputs, tables)

    def _record_upload(self, message: Message) -> list[int]:
        lineage = self.lineages[UPLOAD]
        if (size := len(message["data"])) and lineage.kind == "load":
            lineage.sent += size
            return []
        lineage.messages.append(self._copied(message))
        if size:
            return []
        del self.lineages[UPLOAD]
        lineage.makes = list(lineage.messages[0]["ids"])
        self.adopt(lineage, lineage.makes)
        return lineage.makes

    def _copied(self, message: Message) -> Message:
        """The caller may use its arrays and lists again."""

        def copy(item: Any) -> Any:
            if isinstance(item, np.ndarray):
                self.kept += item.nbytes
                return item.copy()
            return item

        return {
            name: list(map(copy, item)) if name in ("inputs", "picks") else copy(item)
            for name, item in message.items()
        }


def ids_read(message: Message) -> list[int]:
    if message["type"] == "load_data":
        return [UPLOAD]
    found: list[Any] = []
    for name in _READS.get(message["type"], ()):
        found += message[name] if isinstance(message[name], Sequence) else [message[name]]
    return [item for item in found if isinstance(item, int)]


def _ids_made(message: Message) -> list[int]:
    match message["type"]:
        case "run" | "private_steps":
            return [id for id in message["keep"] if id is not None]
        case "load" | "restore":
            return [UPLOAD]
        case "names" | "fetch" | "spool" | "export" | "export_start" | "private":
            return [message["id"]]
        case "measure" if message["privacy"]:
            return [message["id"]]
    return []
