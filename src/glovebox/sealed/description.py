"""The `description` in a header: what its numbers mean. The enclave never reads it."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from hashlib import blake2b
from typing import Any, NamedTuple

import msgpack

from glovebox.errors import IntegrityError, UnsupportedError
from glovebox.sealed.fields import binary, integer, malformed, record, typed, unpack
from glovebox.sealed.header import Column, Header
from glovebox.sealed.lineage import ORIGIN_SIZE, recorded_origin
from glovebox.sealed.owner_key import OwnerKey
from glovebox.sealed.text import (
    MAX_TOKENS,
    TEXT_VERSION,
    TextColumn,
    TokenizerInfo,
    fewest_tokens,
    text_column,
)

TEMPORAL = ("date", "datetime", "time", "duration")
# An id starts with this many int64 words of hash. Its text follows.
HASH_WORDS = 2
# In a result, what marks an array that holds category names.
LEGEND = "legend"
# In a result, what marks an array that says which rows are kept of all arrays of its length.
MASK = "mask"
# In a result, what marks a join's count of duplicate keys. Its name ends in ": " and its subject.
DUPLICATES = "duplicates"
# In a result, the code of a row that a lookup did not find. It opens as a missing name.
NO_CODE = -2
# The key in a result's description that makes the file a scorer.
SCORER = "scorer"


class NameList(NamedTuple):
    """So many names, whose starts and stops are in the array `legend` from the word `start` on."""

    legend: int
    start: int
    size: int


class Codes(tuple[NameList, ...]):
    """An array of a result holds codes of the names in these lists, taken end to end."""


# What an array of a result holds: plain numbers, "id", one of TEMPORAL, codes, or a mark above.
Content = str | Codes | None


def hash_id(text: bytes) -> bytes:
    """The hash that an id starts with. That of a missing id is zeros."""
    return blake2b(text, digest_size=8 * HASH_WORDS).digest() if text else bytes(8 * HASH_WORDS)


def file_kind(header: Header) -> str:
    """The header's kind, or SCORER. The enclave seals a scorer as it does any result."""
    with suppress(IntegrityError):
        if header.kind == "result" and SCORER in unpack(header.description, "description"):
            return SCORER
    return header.kind


def describe_result(contents: Sequence[Content]) -> bytes:
    """Empty if all arrays are plain numbers. Such a result of one table has format 1."""
    return bytes(msgpack.packb({"arrays": list(contents)})) if any(contents) else b""


def result_contents(header: Header) -> list[Content]:
    """What each array of a result or checkpoint holds. The host wrote this, so it is checked."""
    if header.version != 2 and not header.description:
        return [None] * len(header.arrays)
    if file_kind(header) == SCORER:
        raise UnsupportedError(
            "This is a scorer: it holds a model, and no rows to open. Run it on a table with "
            "`glovebox score`, or see which columns it reads with `glovebox inspect`."
        )
    body = record(unpack(header.description, "description"), "arrays", "description")
    entries = typed(body["arrays"], list, "description")
    integer(len(entries), len(header.arrays), len(header.arrays), "description")
    contents: list[Content] = []
    masked: set[tuple[int, ...]] = set()
    for entry, spec in zip(entries, header.arrays, strict=True):
        if type(entry) is list:
            entry = Codes(parse_name_list(item, header) for item in entry)
            valid = spec.dtype == "int32" and {entries[x.legend] == LEGEND for x in entry} == {True}
        elif entry == LEGEND:
            valid = spec.dtype == "int32" and len(spec.shape) == 1
        elif entry == DUPLICATES:
            valid = spec.dtype == "int64" and not spec.shape
        elif entry == MASK:
            valid = spec.dtype == "bool" and len(spec.shape) == 1 and spec.shape not in masked
            masked.add(spec.shape)
        else:
            valid = entry is None or can_hold(entry, spec.dtype, spec.shape)
        if not valid:
            raise malformed("description")
        contents.append(entry)
    if all(content in (LEGEND, MASK, DUPLICATES) for content in contents):
        raise malformed("description")
    return contents


def parse_name_list(item: Any, header: Header) -> NameList:
    integer(len(typed(item, list, "description")), 3, 3, "description")
    legend = integer(item[0], 0, len(header.arrays) - 1, "description")
    words = math.prod(header.arrays[legend].shape)
    start = integer(item[1], 0, words, "description")
    return NameList(legend, start, integer(item[2], 1, (words - start) // 2, "description"))


def describe_table(columns: Sequence[Column], like: Sequence[bytes]) -> bytes:
    """`like` is the `inherited_ids` of the table given to `--like`, or empty."""
    entries = [
        [c.kind if c.kind in ("id", "text") else c.temporal, c.range, c.declared] for c in columns
    ]
    body: dict[str, Any] = {"columns": entries, "like": list(like)}
    if tokenizers := {c.tokenizer for c in columns if isinstance(c, TextColumn)}:
        (tokenizer,) = tokenizers
        body["tokenizer"] = tokenizer.to_map()
    return bytes(msgpack.packb(body))


def with_description(header: Header) -> Header:
    """`header`, with all that a table's description says of its columns."""
    if header.kind != "table" or header.version == 1:
        return header
    body = _table_description(header)
    entries = typed(body["columns"], list, "description")
    integer(len(entries), len(header.columns), len(header.columns), "description")
    tokenizer = TokenizerInfo.parse(body["tokenizer"]) if "tokenizer" in body else None
    columns = tuple(
        _described(*pair, tokenizer) for pair in zip(header.columns, entries, strict=True)
    )
    if tokenizer and not any(column.kind == "text" for column in columns):
        raise malformed("description")
    return replace(header, columns=columns)


def sealed_like(header: Header) -> tuple[bytes, ...]:
    """The starts of the ids of the tables whose categories and statistics this one says it has."""
    return () if header.version == 1 else tuple(_table_description(header)["like"])


def encoding_ids(header: Header) -> tuple[bytes, ...]:
    """Two tables that share one of these have the same categories and statistics."""
    return sealed_like(header) or (header.tables[0][:ORIGIN_SIZE],)


def inherited_ids(header: Header, owner: OwnerKey) -> tuple[bytes, ...]:
    """The `encoding_ids` of a table that is sealed like this one. They depend on no cell."""
    # Format 1 shows its origin only to the owner, so the host knows such a table by its own id.
    origin = recorded_origin(owner, header.tables[0]) if header.version == 1 else None
    return tuple(dict.fromkeys([*encoding_ids(header), *([origin] if origin else [])]))


def can_hold(meaning: Any, dtype: str, shape: tuple[int, ...]) -> bool:
    """Whether values of this dtype and shape can be ids, or times of the kind `meaning`."""
    if meaning == "id":
        return dtype == "int64" and bool(shape) and shape[-1] > HASH_WORDS
    return meaning in TEMPORAL and dtype != "bool"


def _table_description(header: Header) -> dict[str, Any]:
    keys = "columns like tokenizer" if header.version == TEXT_VERSION else "columns like"
    body = record(unpack(header.description, "description"), keys, "description")
    integer(len(typed(body["like"], list, "description")), 0, 2, "description")
    for start in body["like"]:
        binary(start, ORIGIN_SIZE, "description")
    return body


def _described(column: Column, entry: Any, tokenizer: TokenizerInfo | None) -> Column:
    integer(len(typed(entry, list, "description")), 3, 3, "description")
    meaning, bounds, declared = entry
    column = replace(column, declared=typed(declared, bool, "description"))
    if meaning is None and bounds is None:
        return column
    if meaning == "text" and tokenizer:
        if column.dtype != "int32" or len(column.shape) != 1 or bounds is not None or not declared:
            raise malformed("description")
        length = integer(column.shape[0], fewest_tokens(tokenizer), MAX_TOKENS, "description")
        return text_column(column.name, tokenizer, length)
    if column.categories or not (meaning is None or can_hold(meaning, column.dtype, column.shape)):
        raise malformed("description")
    if meaning != "id":
        return replace(column, temporal=meaning, range=None if bounds is None else _range(bounds))
    if bounds is not None or len(column.shape) != 1:
        raise malformed("description")
    return replace(column, kind="id")


def _range(value: Any) -> tuple[float, float]:
    integer(len(typed(value, list, "range")), 2, 2, "range")
    low, high = value
    if not {type(low), type(high)} <= {int, float} or not -math.inf < low <= high < math.inf:
        raise malformed("range")
    return low, high


def describe_duplicates(subject: str, count: int) -> str:
    """What a join's count of duplicate keys means. `subject` is "left" or "right", and the keys."""
    side, _, keys = subject.partition(" ")
    rows = "1 row repeats" if count == 1 else f"{count:,} rows repeat"
    if side == "left":
        return f"A one-to-one merge on {keys!r} is not so: in its left table, {rows} a key."
    return (
        f"In the right table of a merge on {keys!r}, {rows} a key. The merge took the first row "
        "with each key, and left out the others. To count them all, group that table by the key "
        "before the merge."
    )
