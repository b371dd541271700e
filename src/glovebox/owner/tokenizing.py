"""`--text`: each cell as a fixed number of token ids, which depend on that cell alone."""

import functools
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from numbers import Integral
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from glovebox.errors import TableError
from glovebox.owner.encoders import ColumnEncoder
from glovebox.owner.reading.source import format_names
from glovebox.owner.tokenizer import LoadedTokenizer, load_tokenizer, matching_tokenizer
from glovebox.sealed.files import StrPath
from glovebox.sealed.header import Column, byte_size
from glovebox.sealed.text import (
    MAX_TOKENS,
    MIN_TOKENS,
    NO_TOKEN,
    TextColumn,
    fewest_tokens,
    text_column,
)

if TYPE_CHECKING:
    import tokenizers

# The most characters that are tokenized at a time, and so the most that are read of one cell.
MAX_CHARACTERS = 1 << 20
# The start of a long text stands for the whole once it has this many tokens to spare. Only its last
# few tokens can differ from those of the whole.
_SPARE_TOKENS = 256
_CHARACTERS_PER_TOKEN = 6
_BATCH_BYTES = 1 << 23
# The owner is warned if the vocabulary lacks a larger share of the tokens.
_MAX_UNKNOWN = 0.2


class TextEncoder(ColumnEncoder):
    """A missing cell is the empty text. A text that is too long loses its end."""

    def __init__(self, column: Column, tokenizer: LoadedTokenizer) -> None:
        self.column, self.names = column, None
        self._tokenizer, self._length = tokenizer, column.shape[0]
        self._prefix = _CHARACTERS_PER_TOKEN * (self._length + _SPARE_TOKENS)
        self._gaps = self._cut = self._own_tokens = self._unknown = 0

    def encode(self, values: pa.Array) -> np.ndarray:
        rows = np.full((len(values), self._length), NO_TOKEN, np.int32)
        sizes = pc.utf8_length(values).to_numpy()
        for row, (encoding, characters) in enumerate(self._encodings(values, sizes)):
            ids = self._kept_ids(encoding)
            rows[row, : len(ids)] = ids
            self._cut += len(encoding) > self._length or characters < sizes[row]
            self._own_tokens += len(ids) - len(self._tokenizer.info.empty)
        self._gaps += int(np.count_nonzero(sizes == 0))
        self._unknown += int(np.count_nonzero(rows == self._tokenizer.unknown_id))
        return rows

    @property
    def gaps(self) -> int:
        return self._gaps

    def notes(self, rows: int) -> Iterator[str]:
        name = self.column.name
        if self._cut:
            yield (
                f"Column {name!r}: {self._cut:,} of {rows:,} texts were cut to "
                f"{self._length:,} tokens, and lost their ends."
            )
        if self._unknown > _MAX_UNKNOWN * self._own_tokens > 0:
            yield (
                f"WARNING: {self._unknown:,} of the {self._own_tokens:,} tokens of column {name!r} "
                "are unknown to the tokenizer. Check that it suits the language of the texts."
            )

    def _encodings(
        self, cells: pa.Array, sizes: np.ndarray
    ) -> Iterator[tuple["tokenizers.Encoding", int]]:
        """The tokens of enough of each cell, and how many of its characters that may be."""
        step = MAX_CHARACTERS // self._prefix
        for start in range(0, len(cells), step):
            texts = pc.utf8_slice_codeunits(cells[start : start + step], 0, self._prefix)
            for row, encoding in enumerate(self._tokenize(texts.to_pylist()), start):
                characters, most = self._prefix, min(sizes[row], MAX_CHARACTERS)
                while characters < most and len(encoding) < self._length + _SPARE_TOKENS:
                    characters = min(4 * characters, MAX_CHARACTERS)
                    (encoding,) = self._tokenize([cells[row].as_py()[:characters]])
                yield encoding, characters

    def _tokenize(self, texts: list[str]) -> list["tokenizers.Encoding"]:
        composed = [unicodedata.normalize("NFC", text) for text in texts]
        try:
            return list(self._tokenizer.backend.encode_batch_fast(composed))
        except Exception:  # The library raises nothing more specific, and may quote the cell.
            raise TableError(
                f"The tokenizer failed on a text of column {self.column.name!r}, as it does when "
                "its vocabulary lacks both a word and the token for unknown words. Use another."
            ) from None

    def _kept_ids(self, encoding: "tokenizers.Encoding") -> list[int]:
        """The special tokens that close a text, such as [SEP], stay when it is cut."""
        ids: list[int] = encoding.ids
        if len(ids) <= self._length:
            return ids
        closing = encoding.special_tokens_mask[::-1].index(0)
        return ids[: self._length - closing] + ids[len(ids) - closing :]


class TextChoices:
    """The tokenizer and the length for a table's text columns: by flags, or as under `--like`.

    `named` has the columns that a flag or a schema makes text. With any, mistakes in the flags
    are refused at once, before the table is read. `copied` has the columns of a sealed table that
    serves as the schema. No key vouches for those, so their tokenizer is not fetched by its name.
    """

    def __init__(
        self,
        named: Sequence[str],
        tokenizer: StrPath | None,
        max_tokens: int | None,
        like: Mapping[str, Column],
        copied: Iterable[Column | None] = (),
    ) -> None:
        self._given = tokenizer
        self._like = next((c for c in (*like.values(), *copied) if isinstance(c, TextColumn)), None)
        self._is_authentic = any(column.kind == "text" for column in like.values())
        self._table = f"table given to {'--like' if self._is_authentic else '--schema'}"
        given = {"--tokenizer": tokenizer is not None, "--max-tokens": max_tokens is not None}
        if max_tokens is not None:
            _check_length(max_tokens, self._like, self._table)
        if self._like is None and named and not all(given.values()):
            lacking = " and ".join(flag for flag in given if not given[flag])
            raise TableError(
                f"The text of {format_names(named)} needs {lacking}, as in "
                "--tokenizer google-bert/bert-base-uncased --max-tokens 128."
            )
        if self._like is None and not named and any(given.values()):
            raise TableError(
                "--tokenizer and --max-tokens are for text, and no column is. Pass --text COLUMN."
            )
        self._length = self._like.shape[0] if self._like else int(max_tokens or 0)
        if named and self._length < (fewest := fewest_tokens(self._tokenizer.info)):
            raise TableError(
                f"This tokenizer adds {fewest - 1} special tokens to each text, so --max-tokens "
                f"must be at least {fewest}."
            )

    def encoder(self, name: str) -> TextEncoder:
        return TextEncoder(text_column(name, self._tokenizer.info, self._length), self._tokenizer)

    @functools.cached_property
    def _tokenizer(self) -> LoadedTokenizer:
        if self._like:
            wanted, table = self._like.tokenizer, f"the {self._table}"
            return matching_tokenizer(wanted, self._given, table, self._is_authentic)
        assert self._given is not None, "only a flag or a schema makes text without --like"
        return load_tokenizer(self._given)


def _check_length(max_tokens: Any, like: TextColumn | None, table: str) -> None:
    if not isinstance(max_tokens, Integral) or not MIN_TOKENS <= int(max_tokens) <= MAX_TOKENS:
        raise TableError(f"--max-tokens takes a whole number from {MIN_TOKENS} to {MAX_TOKENS:,}.")
    if like and like.shape[0] != max_tokens:
        raise TableError(
            f"The {table} has {like.shape[0]} tokens for each text. Leave --max-tokens out."
        )


def in_small_batches(
    batches: Iterable[list[Any]], columns: Iterable[Column]
) -> Iterator[list[Any]]:
    """The same rows. Padded, a batch of short texts may take thousands of times its own size."""
    row_bytes = sum(byte_size(column) for column in columns if column.kind == "text")
    if not row_bytes:
        yield from batches
        return
    step = max(1, _BATCH_BYTES // row_bytes)
    for batch in batches:
        for start in range(0, len(batch[0]), step):
            yield [cells[start : start + step] for cells in batch]
