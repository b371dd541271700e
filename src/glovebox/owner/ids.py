"""Id columns: in each row, a 128-bit hash of the id's text, and then that text at a fixed width."""

import numpy as np
import pyarrow as pa

from glovebox.sealed.description import HASH_WORDS, hash_id
from glovebox.sealed.header import Column

_WORD = np.dtype("<i8")
_HASH_SIZE = HASH_WORDS * _WORD.itemsize
# The ids that are held as Python objects at a time.
_BATCH_ROWS = 1 << 15


def id_column(name: str, max_bytes: int) -> Column:
    """A column that keeps whole any id of up to `max_bytes` bytes of UTF-8. Its width is public."""
    return Column(name, "id", "int64", (HASH_WORDS + max(1, -(-max_bytes // _WORD.itemsize)),))


def encode_ids(cells: pa.Array, column: Column) -> np.ndarray:
    """int64 [rows, words] for an array of text, in which a missing id is "" or null."""
    size = column.shape[0] * _WORD.itemsize
    rows = np.empty(len(cells), [("hash", f"S{_HASH_SIZE}"), ("text", f"S{size - _HASH_SIZE}")])
    for start in range(0, len(cells), _BATCH_ROWS):
        part = cells.slice(start, _BATCH_ROWS).cast(pa.large_binary()).fill_null(b"")
        texts = part.to_numpy(zero_copy_only=False)
        rows["hash"][start : start + _BATCH_ROWS] = list(map(hash_id, texts))
        rows["text"][start : start + _BATCH_ROWS] = texts  # NumPy pads or cuts each.
    return rows.view(_WORD).reshape(len(cells), *column.shape).astype(np.int64, copy=False)


def decode_ids(words: np.ndarray) -> np.ndarray:
    """The texts, as objects, of any int64 [..., words]. A missing id is "".

    A text that does not match its hash was cut. It ends in "..." and the hash, so that it can pass
    neither for a whole id nor for another that starts alike.
    """
    size, data = words.shape[-1] * _WORD.itemsize, words.astype(_WORD, copy=False).tobytes()
    texts = np.empty(len(data) // size, object)
    for row, start in enumerate(range(0, len(data), size)):
        digest = data[start : start + _HASH_SIZE]
        text = data[start + _HASH_SIZE : start + size].rstrip(b"\0")
        mark = "" if hash_id(text) == digest else f"...{digest.hex()}"
        texts[row] = text.decode(errors="ignore") + mark
    return texts.reshape(words.shape[:-1])
