"""The public header of a sealed file. It fixes the size and offset of everything after it."""

import math
import struct
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, Literal

import msgpack
import numpy as np
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.hmac import HMAC

from glovebox.errors import IntegrityError, UnsupportedError
from glovebox.sealed.fields import binary, integer, malformed, record, typed, unpack
from glovebox.sealed.keys import KEY_SIZE, SALT_SIZE, derive

MAGIC = b"GLOVEBOX\0\n"
VERSION = 4
DTYPES = ("bool", "int32", "int64", "float32", "float64")
COLUMN_KEYS = "name kind dtype shape categories category_names"

_PREAMBLE = struct.Struct("<10sHI")
PREAMBLE_SIZE = _PREAMBLE.size
MAC_SIZE = 32

MAX_BODY_SIZE = 1 << 22
MAX_BLOCK_SIZE = 1 << 28
MAX_NAMES_SIZE = 1 << 32
MAX_ELEMENTS = 1 << 48
MAX_RANK = 32
# Bytes that the names record reserves for each category, however short its name.
BYTES_PER_NAME = 32


@dataclass(frozen=True)
class Column:
    """What everyone may know of one column.

    `shape` is that of one row's value: `()` for a scalar. A category column holds int32 codes;
    `categories` counts them, and `category_names` is there only if the owner published them.
    Ids, text and the last three fields come from the description, which the enclave does not read.
    """

    name: str
    kind: Literal["number", "category", "id", "text"]
    dtype: str
    shape: tuple[int, ...] = ()
    categories: int | None = None
    category_names: tuple[str, ...] | None = None
    temporal: Literal["date", "datetime", "time", "duration"] | None = None
    range: tuple[float, float] | None = None
    declared: bool = False


@dataclass(frozen=True)
class ArraySpec:
    """The public name, dtype and shape of one array in a result or a checkpoint."""

    name: str
    dtype: str
    shape: tuple[int, ...]


def byte_size(item: Column | ArraySpec) -> int:
    """The bytes of a whole array, or of one row of a column."""
    return math.prod(item.shape) * np.dtype(item.dtype).itemsize


@dataclass(frozen=True)
class Header:
    """A well-formed header. Anyone can write one: only a reader, given the key, authenticates it.

    Tables fill in `rows` to `names_size`; results and checkpoints fill in `salt` and `arrays`. A
    checkpoint's `labels` give, for each array, the indices in `tables` of its source tables. A
    joint file, of format 3, has `tags`: one for each of its tables, joined.
    """

    raw: bytes = field(repr=False)
    kind: Literal["table", "result", "checkpoint"]
    tables: tuple[bytes, ...]
    rows: int = 0
    columns: tuple[Column, ...] = ()
    block_rows: int = 1
    names_size: int = 0
    salt: bytes = b""
    arrays: tuple[ArraySpec, ...] = ()
    labels: tuple[tuple[int, ...], ...] = ()
    version: int = 1
    description: bytes = field(default=b"", repr=False)
    tags: bytes = field(default=b"", repr=False)

    @cached_property
    def digest(self) -> bytes:
        """Of all that the header says: its bytes before the tags and the MAC."""
        return derive(self.raw[: -len(self.tags) - MAC_SIZE], b"", "digest")

    @cached_property
    def column_offsets(self) -> tuple[int, ...]:
        """Each column's byte offset within one row, followed by the size of a row."""
        return tuple(accumulate(map(byte_size, self.columns), initial=0))

    @property
    def row_size(self) -> int:
        return self.column_offsets[-1]

    @property
    def blocks(self) -> int:
        return -(-self.rows // self.block_rows)

    @property
    def records(self) -> int:
        """How many records follow: one per array, or a table's names, blocks and statistics."""
        if self.kind != "table":
            return len(self.arrays)
        return 1 + self.blocks + 1

    def record_size(self, index: int) -> int:
        """The plaintext bytes of one record."""
        if self.kind != "table":
            return byte_size(self.arrays[index])
        if index == 0:
            return self.names_size
        if index == self.records - 1:
            return 16 * len(self.columns)
        return self.row_size * min(self.block_rows, self.rows - (index - 1) * self.block_rows)


def header_size(preamble: bytes) -> int:
    """The size of the whole header, from the file's first `PREAMBLE_SIZE` bytes."""
    if len(preamble) < PREAMBLE_SIZE or preamble[: len(MAGIC)] != MAGIC:
        raise IntegrityError(
            "This is not a sealed file, or its start is damaged. `glovebox seal` makes one."
        )
    _, version, body_size = _PREAMBLE.unpack_from(preamble)
    if version > VERSION:
        raise UnsupportedError(
            f"This file has format {version}, and this Glovebox reads format {VERSION}. "
            "Upgrade glovebox-ml."
        )
    integer(version, 1, VERSION, "version")
    return PREAMBLE_SIZE + integer(body_size, 1, MAX_BODY_SIZE, "header size") + MAC_SIZE


def parse_header(raw: bytes) -> Header:
    """Check the form of a whole header, but not its HMAC."""
    raw = bytes(raw)
    if len(raw) != header_size(raw):
        raise IntegrityError("The file is cut short within its header. Copy it again.")
    body = unpack(raw[PREAMBLE_SIZE:-MAC_SIZE], "header")
    kind = typed(body.get("kind"), str, "kind")
    # With no table, the file's key would be derived from nothing, and anyone could forge it.
    tables = tuple(
        binary(id, SALT_SIZE, "table id") for id in _nonempty_list(body.get("tables"), "tables")
    )
    version = _PREAMBLE.unpack_from(raw)[1]
    text = typed(body.pop("description", None), bytes, "description") if version > 1 else b""
    tags = binary(body.pop("tags", None), KEY_SIZE * len(tables), "tags") if version == 3 else b""
    if tags and (len(tables) == 1 or not raw.endswith(tags, 0, -MAC_SIZE)):
        raise malformed("tags")
    start = Header(raw, "table", tables, version=version, description=text, tags=tags)
    if kind == "table":
        return _table_header(start, body)
    if kind == "result" and version <= 3:
        return _result_header(start, body)
    if kind == "checkpoint" and version in (1, 3) and not text:
        labels = body.pop("labels", None)
        header = _result_header(start, body)
        return replace(header, kind="checkpoint", labels=_labels(labels, header))
    raise IntegrityError(
        "This kind of sealed file is unknown: it is damaged, or needs a later glovebox-ml."
    )


def _result_header(start: Header, body: dict[str, Any]) -> Header:
    listed = _nonempty_list(record(body, "kind tables salt arrays", "header")["arrays"], "arrays")
    items = (record(item, "name dtype shape", "array") for item in listed)
    arrays = tuple(ArraySpec(*_name_dtype_shape(item, smallest=0)) for item in items)
    _require_unique_names(arrays)
    salt = binary(body["salt"], SALT_SIZE, "salt")
    return replace(start, kind="result", salt=salt, arrays=arrays)


def _labels(value: Any, header: Header) -> tuple[tuple[int, ...], ...]:
    last = len(header.tables) - 1
    labels = tuple(
        tuple(integer(position, 0, last, "labels") for position in typed(label, list, "labels"))
        for label in typed(value, list, "labels")
    )
    if (
        len(labels) != len(header.arrays)
        or any(first >= second for label in labels for first, second in pairwise(label))
        or len({position for label in labels for position in label}) != len(header.tables)
    ):
        raise malformed("labels")
    return labels


def _table_header(start: Header, body: dict[str, Any]) -> Header:
    record(body, "kind tables rows columns block_rows names_size", "header")
    integer(len(start.tables), 1, 1, "tables")
    columns = tuple(_column(item) for item in _nonempty_list(body["columns"], "columns"))
    _require_unique_names(columns)
    row_size = sum(byte_size(column) for column in columns)
    min_names_size = BYTES_PER_NAME * sum(column.categories or 0 for column in columns)
    return replace(
        start,
        rows=integer(body["rows"], 1, MAX_ELEMENTS, "row count"),
        columns=columns,
        block_rows=integer(body["block_rows"], 1, MAX_BLOCK_SIZE // row_size, "block size"),
        names_size=integer(body["names_size"], min_names_size, MAX_NAMES_SIZE, "names size"),
    )


def _column(value: Any) -> Column:
    item = record(value, COLUMN_KEYS, "column")
    name, dtype, shape = _name_dtype_shape(item, smallest=1)
    count, names = item["categories"], item["category_names"]
    if item["kind"] == "number" and count is None and names is None:
        return Column(name, "number", dtype, shape)
    if item["kind"] != "category" or dtype != "int32" or shape:
        raise malformed("column")
    count = integer(count, 1, 2**31 - 1, "category count")
    if names is not None:
        names = tuple(typed(text, str, "category") for text in _nonempty_list(names, "categories"))
        integer(len(names), count, count, "category count")
    return Column(name, "category", dtype, shape, count, names)


def _name_dtype_shape(item: dict[str, Any], smallest: int) -> tuple[str, str, tuple[int, ...]]:
    if item["dtype"] not in DTYPES:
        raise malformed("dtype")
    sizes = typed(item["shape"], list, "shape")
    integer(len(sizes), 0, MAX_RANK, "shape")
    shape = tuple(integer(size, smallest, MAX_ELEMENTS, "shape") for size in sizes)
    integer(math.prod(max(size, 1) for size in shape), 1, MAX_ELEMENTS, "shape")
    return typed(item["name"], str, "name"), item["dtype"], shape


def _nonempty_list(value: Any, what: str) -> list[Any]:
    if not typed(value, list, what):
        raise malformed(what)
    return list(value)


def _require_unique_names(items: tuple[Column, ...] | tuple[ArraySpec, ...]) -> None:
    if len({item.name for item in items}) != len(items):
        raise malformed("name")


def make_header(body: dict[str, Any], file_key: bytes, min_version: int = 1) -> Header:
    """Encode and authenticate a header. Parsing it back ensures that readers will accept it."""
    packed = msgpack.packb(body)
    if len(packed) > MAX_BODY_SIZE:
        raise UnsupportedError(
            f"The public names take more than the {MAX_BODY_SIZE >> 20} MiB that a header holds. "
            "Use fewer columns, or do not publish the categories."
        )
    version = max(min_version, 3 if "tags" in body else 2 if "description" in body else 1)
    signed = _PREAMBLE.pack(MAGIC, version, len(packed)) + packed
    return parse_header(signed + _mac(signed, file_key).finalize())


def authenticate(header: Header, file_key: bytes) -> None:
    """Raise IntegrityError unless a holder of `file_key` wrote this header."""
    try:
        _mac(header.raw[:-MAC_SIZE], file_key).verify(header.raw[-MAC_SIZE:])
    except InvalidSignature:
        raise IntegrityError(
            f"The key does not open this {header.kind}: it was sealed under another key, or its "
            "header was altered. Check that the key or grant belongs to this file."
        ) from None


def _mac(signed: bytes, file_key: bytes) -> HMAC:
    mac = HMAC(derive(file_key, b"", "header"), SHA256())
    mac.update(signed)
    return mac
