"""Strict reading of MessagePack that an adversary may have written."""

from typing import Any, TypeVar

import msgpack

from glovebox.errors import IntegrityError

T = TypeVar("T")


def malformed(what: str) -> IntegrityError:
    """The error for a bad field. `what` names the field and never quotes its value."""
    return IntegrityError(f"The file is damaged or forged (bad {what}). Get a fresh copy.")


def unpack(data: bytes, what: str, use_list: bool = True) -> dict[str, Any]:
    """Decode one map, in memory proportional to `len(data)`."""
    try:
        # Decoding allocates an array as soon as it reads its length. So skip over the data first,
        # which allocates nothing and checks that every length is backed by bytes.
        unpacker = msgpack.Unpacker()
        unpacker.feed(data)
        unpacker.skip()
        found = msgpack.unpackb(data, use_list=use_list, object_pairs_hook=_dict_without_duplicates)
        return typed(found, dict, what)
    except (ValueError, TypeError, OverflowError, msgpack.UnpackException):
        raise malformed(what) from None


def _dict_without_duplicates(pairs: Any) -> dict[str, Any]:
    pairs = list(pairs)
    result = dict(pairs)
    if len(result) != len(pairs):
        raise ValueError("a key is repeated")
    return result


def typed(value: Any, kind: type[T], what: str) -> T:
    """`value`, if it is exactly a `kind`: a bool does not pass for an int."""
    if type(value) is not kind:
        raise malformed(what)
    return value


def record(value: Any, keys: str, what: str) -> dict[str, Any]:
    """`value`, if it is a map with these space-separated keys and no others."""
    if set(typed(value, dict, what)) != set(keys.split()):
        raise malformed(what)
    return dict(value)


def integer(value: Any, low: int, high: int, what: str) -> int:
    """`value`, if it is an integer from `low` to `high`."""
    if not low <= typed(value, int, what) <= high:
        raise malformed(what)
    return int(value)


def binary(value: Any, size: int, what: str) -> bytes:
    """`value`, if it is `size` bytes."""
    if len(typed(value, bytes, what)) != size:
        raise malformed(what)
    return bytes(value)
