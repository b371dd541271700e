"""Two tiny tokenizers, and the tokens that the library's own padding and truncation give."""

import string

import numpy as np
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

WORDS = ["good", "bad", "film", "plot", "the", "was", "not", "very"]
TEXTS = [
    "The film was good",
    "bad",
    "",
    "not very good, not very bad: the plot was the plot",
    "NA",
    "007",
    "2024-01-31",
    'the "plot"\n\nwas bad',
    "good [PAD] film <|endoftext|>",
    "1.50",
    "?",
    "caf\xe9 \U0001f600",
]


def like_bert():
    """It frames each text in [CLS] and [SEP]. Its pad token is not the first."""
    letters = string.ascii_lowercase + string.digits
    special = ["[UNK]", "[CLS]", "[SEP]", "[PAD]"]
    tokens = [*special, *WORDS, *letters, *(f"##{c}" for c in letters), *string.punctuation]
    vocabulary = {token: id for id, token in enumerate(tokens)}
    tokenizer = Tokenizer(models.WordPiece(vocabulary, unk_token="[UNK]"))
    tokenizer.normalizer = normalizers.BertNormalizer()
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 2), ("[CLS]", 1))
    tokenizer.add_special_tokens(special)
    return tokenizer


def like_gpt2(dropout=None):
    """It keeps white space, adds no tokens, and has no pad token."""
    merges = [("o", "o"), ("g", "oo"), ("goo", "d"), ("t", "h"), ("th", "e")]
    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    vocabulary = {token: id for id, token in enumerate(tokens)}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, dropout=dropout))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.add_special_tokens(["<|endoftext|>"])
    return tokenizer


def saved(tokenizer, folder):
    folder.mkdir(exist_ok=True)
    tokenizer.save(str(path := folder / "tokenizer.json"))
    return path


def expected(tokenizer, texts, length, pad_id=-1):
    """The ids and the attention mask."""
    tokenizer = Tokenizer.from_str(tokenizer.to_str())
    tokenizer.enable_truncation(length)
    tokenizer.enable_padding(length=length)
    encodings = [tokenizer.encode(text) for text in texts]
    mask = np.array([encoding.attention_mask for encoding in encodings], np.int32)
    return np.where(mask, [encoding.ids for encoding in encodings], pad_id), mask


def stored(tokenizer, texts, length):
    return expected(tokenizer, texts, length)[0]
