"""The public part of a scorer: a result whose arrays hold a program, its weights and a schema."""

from typing import Any, NamedTuple

import msgpack

from glovebox.errors import IntegrityError, UnsupportedError
from glovebox.sealed.description import SCORER, NameList, file_kind, parse_name_list
from glovebox.sealed.fields import integer, malformed, record, typed, unpack
from glovebox.sealed.header import Header, byte_size

SCORER_VERSION = 1
# The first arrays, each bytes that are padded to whole int64. The weights follow them.
PARTS = ("table", "program", "constants")

MAX_SCORER_BYTES = 1 << 31
MAX_PROGRAM_BYTES = 1 << 23
MAX_OUTPUTS = 1024
MAX_NAME_LENGTH = 200


class ScorerDescription(NamedTuple):
    """The names of the columns that a scorer reads and of those that it gives.

    In a joint scorer, `names` says where each column's category names are, if it has any.
    """

    columns: tuple[str, ...]
    outputs: tuple[str, ...]
    program_size: int
    names: tuple[NameList | None, ...] = ()

    def encode(self) -> bytes:
        fields = {key: value for key, value in self._asdict().items() if value}
        return bytes(msgpack.packb({SCORER: SCORER_VERSION, **fields}))

    def weights(self, header: Header) -> list[int]:
        """The indices of the weights. A joint scorer also has legends, and ends with a reading."""
        legends, end = {own.legend for own in self.names if own}, len(header.arrays)
        return [at for at in range(len(PARTS), end - bool(self.names)) if at not in legends]


def scorer_description(header: Header) -> ScorerDescription:
    """The host wrote this, so it is checked."""
    if (kind := file_kind(header)) != SCORER:
        raise IntegrityError(
            f"This file is a sealed {kind}, not a scorer. `glovebox open` decrypts it. For a "
            "scorer, ask the analyst to call export_scorer."
        )
    body = unpack(header.description, "description")
    if (version := typed(body[SCORER], int, "scorer version")) > SCORER_VERSION:
        raise UnsupportedError(
            f"This scorer has version {version}, and this Glovebox runs version "
            f"{SCORER_VERSION}. Upgrade glovebox-ml."
        )
    integer(version, 1, SCORER_VERSION, "scorer version")
    record(
        body, "scorer columns outputs program_size" + " names" * bool(header.tags), "description"
    )
    parts = [(a.name, a.dtype, len(a.shape)) for a in header.arrays[: len(PARTS)]]
    if parts != [(name, "int64", 1) for name in PARTS]:
        raise malformed("arrays")
    room = byte_size(header.arrays[PARTS.index("program")])
    size = integer(body["program_size"], max(1, room - 7), room, "program size")
    columns = _names(body["columns"])
    lists = _name_lists(body["names"], len(columns), header) if header.tags else ()
    return ScorerDescription(columns, _names(body["outputs"]), size, lists)


def require_small(description: ScorerDescription, size: int) -> None:
    """The limits that need no key. `size` is the bytes of all the arrays."""
    require_within(size, MAX_SCORER_BYTES, "bytes")
    require_within(description.program_size, MAX_PROGRAM_BYTES, "bytes in its program")
    require_within(len(description.outputs), MAX_OUTPUTS, "outputs")
    for name in description.outputs:
        if not (0 < len(name) <= MAX_NAME_LENGTH and name.isprintable()):
            raise UnsupportedError(
                f"The scorer has an output named {name!a:.60}. A name must be 1 to "
                f"{MAX_NAME_LENGTH} printable characters, so the model's output needs another."
            )


def require_within(found: int, limit: int, what: str) -> None:
    if found > limit:
        raise UnsupportedError(
            f"The scorer is too large: it has {found:,} {what}, and the limit is {limit:,}. "
            "It must be exported from a smaller model."
        )


def _name_lists(value: Any, count: int, header: Header) -> tuple[NameList | None, ...]:
    integer(len(typed(value, list, "names")), count, count, "names")
    lists = tuple(None if item is None else parse_name_list(item, header) for item in value)
    legends = (header.arrays[own.legend] for own in lists if own)
    if any(legend.dtype != "int32" or len(legend.shape) != 1 for legend in legends):
        raise malformed("names")
    return lists


def _names(value: Any) -> tuple[str, ...]:
    names = tuple(typed(name, str, "name") for name in typed(value, list, "names"))
    if not names or len(set(names)) < len(names):
        raise malformed("names")
    return names
