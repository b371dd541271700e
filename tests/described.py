"""Tables with ids, times and declared columns, written straight to format 2."""

import numpy as np
import pyarrow as pa

from glovebox.owner.ids import encode_ids, id_column
from glovebox.sealed.files import read_owner_key
from glovebox.sealed.header import Column
from glovebox.sealed.owner_table import OwnerTableWriter


def ids(texts, width=8):
    column = id_column("", width)
    return column, encode_ids(pa.array(texts), column), None


def declared(names, texts):
    column = Column("", "category", "int32", (), len(names), tuple(names), declared=True)
    return column, np.int32([names.index(text) for text in texts]), names


def numbers(values, **facts):
    values = np.asarray(values)
    return Column("", "number", values.dtype.name, values.shape[1:], **facts), values, None


def write(owner, **columns):
    """Each keyword is a column, from one of the functions above. Returns the file's path."""
    specs, arrays, names = zip(*columns.values(), strict=True)
    specs = [Column(**vars(spec) | {"name": n}) for n, spec in zip(columns, specs, strict=True)]
    key = read_owner_key(owner.key).new_table_key()
    writer = OwnerTableWriter(key, specs, len(arrays[0]), names)
    statistics = np.array([[np.nanmean(array), np.nanstd(array)] for array in arrays])
    pieces = [*writer.start(), *writer.write(arrays), *writer.finish(statistics)]
    (path := owner.path()).write_bytes(b"".join(pieces))
    return path
