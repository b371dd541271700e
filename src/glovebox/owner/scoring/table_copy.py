"""What a scorer holds of the table that it was exported from: its header, names and reading."""

import io
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from glovebox.owner.chunked_reader import LazyArray
from glovebox.owner.keyring import FileKeys
from glovebox.owner.legends import ResultNames
from glovebox.sealed.description import Codes, NameList
from glovebox.sealed.fields import malformed
from glovebox.sealed.files import read_header
from glovebox.sealed.header import MAC_SIZE, MAX_BODY_SIZE, PREAMBLE_SIZE, Header, authenticate
from glovebox.sealed.owner_table import decode_names, decode_reading
from glovebox.sealed.reading import DEFAULT_READING, Reading
from glovebox.sealed.records import RecordCipher, encode_array


def table_header(copy: memoryview, scorer: Header, keys: FileKeys) -> Header:
    """The header that the copy starts with. Its table's key authenticates it, if that was given."""
    header = read_header(io.BytesIO(copy[: PREAMBLE_SIZE + MAX_BODY_SIZE + MAC_SIZE]))
    # Otherwise the owner might pass on names from a table that this analyst was never granted.
    if header.kind != "table" or header.tables[0] not in scorer.tables:
        raise malformed("legend")
    if table := keys.tables.get(header.tables[0]):
        authenticate(header, table.key)
    return header


def sealed_names(
    copy: memoryview, header: Header, columns: Collection[int], keys: FileKeys
) -> tuple[dict[int, tuple[str, ...]], Reading]:
    """The names of some columns, and how cells were read. A copy of only a header says neither.

    The table's own key authenticates them, so no host chose them.
    """
    if not columns and len(copy) - len(header.raw) < header.record_size(0):
        return {}, DEFAULT_READING
    cipher = RecordCipher(header, keys.tables[header.tables[0]].key)
    plain = cipher.open(0, copy[len(header.raw) :][: cipher.sealed_size(0)])
    names = {at: own for at, own in enumerate(decode_names(plain, header, columns)) if own}
    return names, decode_reading(plain, header)


def carried_reading(words: LazyArray) -> Reading:
    """How the cells of a joint scorer's table were read."""
    return Reading.decode(bytes(encode_array(words.whole())).lstrip(b"\0"))


def carried_names(
    lists: Mapping[int, NameList | None], header: Header, arrays: Sequence[LazyArray]
) -> dict[int, tuple[str, ...]]:
    """The names of some columns in a joint scorer, whose reader may lack the table's key."""
    if any((own and own.size) != header.columns[at].categories for at, own in lists.items()):
        raise malformed("names")
    codes = {at: Codes([own]) for at, own in lists.items() if own}
    carried, names = ResultNames(list(codes.values()), arrays), {}
    for at, content in codes.items():
        places = carried.renumbered(LazyArray.of(np.arange(content[0].size)), content).whole()
        names[at] = tuple(carried.names[place] for place in places)
        if len(set(names[at])) < len(places):
            raise malformed("category names")
    return names
