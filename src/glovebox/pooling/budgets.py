"""Each member keeps its own part of a budget. This adds the parts up, and spends from any."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from glovebox.core.lower import encode, lower
from glovebox.core.secret import placeholder
from glovebox.core.types import Array, TensorType
from glovebox.errors import PolicyError
from glovebox.pooling.journal import Journal
from glovebox.pooling.mirror import Mirror, own_ids
from glovebox.pooling.saving import save, types_of
from glovebox.pooling.tables import SharedTable
from glovebox.sealed.header import parse_header
from glovebox.wire import requests as wire
from glovebox.wire.codec import Message

# A member refuses a private run unless it has this much of what is asked. The rest is rounding.
_NEARLY = 1 - 1e-9


class _Portion(NamedTuple):
    """The elements of one value that one member releases."""

    mirror: Mirror
    id: int
    start: int
    stop: int


class Budgets:
    """`mirrors` are those of the living members, with the lead's first."""

    def __init__(self, journal: Journal, mirrors: Sequence[Mirror]) -> None:
        self._journal, self._mirrors, self._lead = journal, mirrors, mirrors[0]

    def total(self, ids: Sequence[int]) -> wire.BudgetReply:
        own = self._lead.call(wire.BudgetRequest(ids))
        if own.kind in ("open", "void"):
            return own
        parts = self._parts(ids)
        epsilon, delta = map(math.fsum, zip(*(part.privacy for part in parts), strict=True))
        size = sum(part.bytes or 0 for part in parts)
        return wire.BudgetReply(size, own.kind, (epsilon, delta), own.unit)

    def counts_bytes(self, ids: Sequence[int]) -> bool:
        """Whether a refusal about these values may be for want of bytes that others have."""
        tables = self._journal.tables_of(ids)
        return any(self._lead.budget([table]).kind == "bytes" for table in tables)

    def run(self, message: Message) -> Message:
        """A run whose outputs the lead cannot pay for alone. It keeps them, and all release."""
        keep = [next(own_ids) if id is None else id for id in message["keep"]]
        returned = [id for id in keep if id not in message["keep"]]
        kept = {**message, "keep": keep}
        try:
            reply = self._lead.request(kept)
            self._lead.present.update(self._journal.record(kept))
            return {**reply, "values": tuple(self.read(returned))}
        finally:
            self._journal.forget(returned)
            for mirror in self._mirrors:
                mirror.free(returned)

    def read(self, ids: Sequence[int]) -> list[Array]:
        """The plain values. Nothing is spent unless the members can pay for all of them."""
        left = {id: self._lead.call(wire.BudgetRequest([id])) for id in ids}
        limited = [id for id in left if left[id].kind != "open"]
        if any(left[id].kind != "bytes" for id in limited):
            return list(self._lead.call(wire.ReadRequest(ids)).values)  # For the enclave's refusal.
        types = dict(zip(limited, types_of(self._lead, limited), strict=True))
        parts = self._divide(types)
        save(self._journal, self._lead, limited)
        found = {id: np.empty(*type) for id, type in types.items()}
        for part in parts:
            found[part.id].reshape(-1)[part.start : part.stop] = _release(part, types[part.id])
        free = [id for id in left if id not in types]
        found.update(zip(free, self._lead.call(wire.ReadRequest(free)).values, strict=True))
        return [found[id] for id in ids]

    def payer_of_private(self, ids: Sequence[int], asked: Sequence[float]) -> Mirror:
        """The first member that has this epsilon and delta. Parts cannot be put together."""
        own = self._lead.call(wire.BudgetRequest(ids))
        if own.kind in ("open", "void"):
            return self._lead
        parts = self._parts(ids)
        for mirror, part in zip(self._mirrors, parts, strict=True):
            if all(have >= need * _NEARLY for have, need in zip(part.privacy, asked, strict=True)):
                return mirror
        if not any(part.privacy[0] for part in parts):
            return self._lead  # For the enclave's refusal.
        each = ", ".join(f"({part.privacy[0]:g}, {part.privacy[1]:g})" for part in parts)
        raise PolicyError(
            f"this asks for epsilon {asked[0]} and delta {asked[1]}. A pool's budget is split "
            f"among its members, one of which must pay for a whole private run or statistic, and "
            f"they have {each} left. Nothing was spent. Ask for less, or use one Enclave with a "
            "grant of its own"
        )

    def _parts(self, ids: Sequence[int]) -> list[wire.BudgetReply]:
        """What each member has left for a value that depends on all of these."""
        tables = self._tables(ids)
        return [mirror.budget(tables) for mirror in self._mirrors]

    def _tables(self, ids: Sequence[int]) -> list[SharedTable]:
        """The tables in these values' labels, which the enclave names only in a file's header."""
        stream = next(own_ids)
        try:
            start = wire.ExportStartRequest(stream, ["label"], [("bool", ())], ids)
            named = parse_header(self._lead.call(start).header).tables
        finally:
            self._lead.free([stream])
        return [table for table in self._journal.tables_of(ids) if table.header.tables[0] in named]

    def _divide(self, types: dict[int, TensorType]) -> list[_Portion]:
        """Which member releases which elements. The widest go first, so that less is wasted."""
        labels = {id: set(self._tables([id])) for id in types}
        had = {
            table: [mirror.budget([table]).bytes or 0 for mirror in self._mirrors]
            for table in set().union(*labels.values())
            if self._lead.budget([table]).kind != "open"
        }
        left = {table: own.copy() for table, own in had.items()}
        parts = []
        for id, type in sorted(types.items(), key=lambda item: -item[1].dtype.itemsize):
            done, size = 0, type.dtype.itemsize
            rooms = [left[table] for table in labels[id] if table in left]
            for place, mirror in enumerate(self._mirrors):
                if count := min(type.size - done, *(room[place] // size for room in rooms)):
                    parts.append(_Portion(mirror, id, done, done + count))
                    done += count
                for room in rooms:
                    room[place] -= count * size
            if done < type.size:
                short = min(labels[id] & left.keys(), key=lambda table: sum(left[table]))
                asked = sum(own.nbytes for id, own in types.items() if short in labels[id])
                raise _too_much(asked, had[short])
        return parts


def _too_much(asked: int, left: Sequence[int]) -> PolicyError:
    return PolicyError(
        f"this would reveal {asked:,} bytes of a sealed table whose grant has {sum(left):,} left, "
        f"split among the pool's members as {' + '.join(f'{own:,}' for own in left)}. A member "
        "cannot release part of a number. Nothing was spent. Ask for less, or seal it for the "
        "owner with box.export"
    )


def _release(part: _Portion, type: TensorType) -> Array:
    value, id = placeholder(type), next(own_ids)
    program, _ = lower([value.reshape(-1)[part.start : part.stop]], [value])
    try:
        return part.mirror.call(
            wire.RunRequest(id, [part.id], [None], None, encode(program))
        ).values[0]
    finally:
        part.mirror.free([id])
