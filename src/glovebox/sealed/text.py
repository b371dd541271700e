"""What a header of format 4 says of its text columns. The enclave sees them as whole numbers."""

import re
from dataclasses import dataclass, field
from typing import Any

from glovebox.sealed.fields import binary, integer, malformed, record, typed
from glovebox.sealed.header import Column

TEXT_VERSION = 4
# What fills a row after its last token. A pad id would not do, since a text may hold that token.
NO_TOKEN = -1
MIN_TOKENS, MAX_TOKENS = 2, 1 << 16
MAX_VOCAB_SIZE = 2**31 - 1
# A model's name on the Hugging Face Hub.
HUB_NAME = re.compile(r"(\w[\w.-]{0,95}/)?\w[\w.-]{0,95}", re.ASCII)


@dataclass(frozen=True)
class TokenizerInfo:
    """What everyone may know of a tokenizer. Two that are equal give the same tokens.

    `name` is its name on the Hugging Face Hub, or None if it came from a file. `empty` has the
    special tokens that it adds to every text, which are all the tokens of an empty one.
    """

    name: str | None = field(compare=False)
    digest: str
    vocab_size: int
    pad_id: int = field(compare=False)
    empty: tuple[int, ...]

    def __str__(self) -> str:
        return f"{self.name or 'a tokenizer file'} (digest {self.digest[:12]})"

    def to_map(self) -> dict[str, Any]:
        return vars(self) | {"digest": bytes.fromhex(self.digest)}

    @classmethod
    def parse(cls, value: Any) -> "TokenizerInfo":
        what = "tokenizer"
        body = record(value, "name digest vocab_size pad_id empty", what)
        name, size = body["name"], integer(body["vocab_size"], 1, MAX_VOCAB_SIZE, what)
        if name is not None and not HUB_NAME.fullmatch(typed(name, str, what)):
            raise malformed(what)
        digest, pad_id = (
            binary(body["digest"], 32, what),
            integer(body["pad_id"], 0, size - 1, what),
        )
        empty = tuple(integer(id, 0, size - 1, what) for id in typed(body["empty"], list, what))
        return cls(name, digest.hex(), size, pad_id, empty)


@dataclass(frozen=True, kw_only=True)
class TextColumn(Column):
    """Each row has a text's token ids, and then NO_TOKEN up to the one size in `shape`."""

    tokenizer: TokenizerInfo


def text_column(name: str, tokenizer: TokenizerInfo, max_tokens: int) -> TextColumn:
    """It is declared, since a row's tokens depend on that row alone."""
    return TextColumn(name, "text", "int32", (max_tokens,), declared=True, tokenizer=tokenizer)


def fewest_tokens(tokenizer: TokenizerInfo) -> int:
    """The shortest row that has room for a token of the text itself."""
    return max(MIN_TOKENS, len(tokenizer.empty) + 1)
