"""Columns of text: each row has token ids, and then NO_TOKEN. These functions take no mask."""

import numpy as np

from glovebox.core.secret import Secret, constant, node_of
from glovebox.core.types import INT32
from glovebox.errors import TableError
from glovebox.ops.meaning import has_kind
from glovebox.sealed.text import NO_TOKEN, TokenizerInfo


def tokenizer_of(text: Secret) -> TokenizerInfo:
    tokenizer: TokenizerInfo = node_of(text).meaning.encodings[0].public[0]
    return tokenizer


def empty_text(text: Secret) -> Secret:
    """The row that stands for a missing text in this column."""
    row, empty = np.full(text.shape[-1], NO_TOKEN, INT32), tokenizer_of(text).empty
    row[: len(empty)] = empty
    return constant(row)


def is_empty(text: Secret) -> Secret:
    """Which texts have only the special tokens. The last axis is dropped."""
    empty: Secret = text[..., len(tokenizer_of(text).empty)] == NO_TOKEN
    return empty


def refuse_text(name: str, column: Secret, use: str) -> None:
    """`use` ends the sentence "it cannot be ..."."""
    if has_kind(column, "text"):
        raise TableError(
            f"{name!r} holds text, as tokens, so it cannot be {use}. Use another column, or ask "
            "the owner to seal it with --id or --categorical"
        )
