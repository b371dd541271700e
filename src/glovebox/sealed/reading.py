"""How a table's cells were read. It follows the category names, so only the owner decodes it."""

from typing import Literal, NamedTuple

import msgpack

from glovebox.sealed.fields import malformed, record, typed, unpack


class Reading(NamedTuple):
    """The flags that gave cells their values. `schema` says that a schema did so too."""

    missing: tuple[str, ...] = ()
    decimal: Literal[".", ","] | None = None
    date_order: Literal["dmy", "mdy", "ymd"] | None = None
    schema: bool = False

    def encode(self) -> bytes:
        """Nothing for the defaults. The last value is a boolean, so the last byte is never zero."""
        return b"" if self == DEFAULT_READING else bytes(msgpack.packb(self._asdict()))

    @classmethod
    def decode(cls, padded: bytes) -> "Reading":
        if not (data := padded.rstrip(b"\0")):
            return DEFAULT_READING
        what = "category names"
        body = record(unpack(data, what), " ".join(cls._fields), what)
        missing = tuple(typed(text, str, what) for text in typed(body["missing"], list, what))
        decimal, order = body["decimal"], body["date_order"]
        if decimal not in (None, ".", ",") or order not in (None, "dmy", "mdy", "ymd"):
            raise malformed(what)
        return cls(missing, decimal, order, typed(body["schema"], bool, what))


DEFAULT_READING = Reading()
