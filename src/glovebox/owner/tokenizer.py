"""Loads a tokenizer from a file, a model's folder or the Hugging Face Hub. It is data, not code."""

import hashlib
import json
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from glovebox.errors import TableError, UnsupportedError
from glovebox.sealed.files import StrPath
from glovebox.sealed.text import HUB_NAME, MAX_VOCAB_SIZE, TokenizerInfo

if TYPE_CHECKING:
    import tokenizers

MAX_FILE_BYTES = 1 << 27
_FILE, _SETTINGS = "tokenizer.json", "tokenizer_config.json"
# The parts of that file which decide a text's tokens.
_PARTS = ("added_tokens", "normalizer", "pre_tokenizer", "model", "post_processor")
# In order of preference. A model that has no pad token is usually padded with its end token.
_PAD_TOKENS = ("[PAD]", "<pad>", "<|pad|>", "<|padding|>")
_END_TOKENS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>")
_SAVE_IT = "For a model that has none, AutoTokenizer's save_pretrained in transformers writes one."


@dataclass(frozen=True)
class LoadedTokenizer:
    """`backend` neither pads nor cuts. `unknown_id` stands for what its vocabulary lacks."""

    backend: "tokenizers.Tokenizer"
    info: TokenizerInfo
    unknown_id: int | None


def load_tokenizer(given: StrPath) -> LoadedTokenizer:
    """A path that exists comes before a name on the Hub. Raises TableError or UnsupportedError."""
    _require_library()
    if path := tokenizer_file(given):
        settings = path.with_name(_SETTINGS) if os.path.isdir(given) else None
        return _read(path, None, _pad_token(settings))
    if os.path.isdir(given):
        raise TableError(f"The folder {os.fspath(given)} has no {_FILE}. {_SAVE_IT}")
    # A mistyped path is never sent to the Hub.
    if isinstance(given, str) and HUB_NAME.fullmatch(given) and not given.endswith(".json"):
        path, settings = _download(given, _FILE), None
        with suppress(TableError):  # Not every model has settings.
            settings = _download(given, _SETTINGS)
        return _read(path, given, _pad_token(settings))
    raise TableError(
        f"There is no tokenizer at {os.fspath(given)!r}. Give --tokenizer the path of a {_FILE} or "
        "of a model's folder, or a model's name, such as google-bert/bert-base-uncased."
    )


def tokenizer_file(given: StrPath | None) -> Path | None:
    """The file on this machine that `given` stands for, if there is one."""
    if given is None:
        return None
    if not isinstance(given, str | os.PathLike):
        raise TypeError(
            "tokenizer must be a model's name, or the path of its tokenizer.json or its folder. "
            "Save a tokenizer object first, with its save or save_pretrained"
        )
    path = Path(given, _FILE) if os.path.isdir(given) else Path(given)
    return path if os.path.isfile(path) else None


def matching_tokenizer(
    wanted: TokenizerInfo, given: StrPath | None, table: str, is_authentic: bool = True
) -> LoadedTokenizer:
    """The tokenizer that `table` was sealed with: the one `given`, or else the one that it names.

    A name is followed only if `is_authentic` says that the owner's key vouches for the header.
    """
    if given is not None:
        found = load_tokenizer(given)
    elif wanted.name and is_authentic:
        _require_library()
        found = _read(_download(wanted.name, _FILE), wanted.name)
    else:
        doubt = "" if is_authentic else " None of your keys confirms that, so nothing is fetched."
        raise TableError(
            f"The text of {table} was tokenized with {wanted}.{doubt} Pass it with --tokenizer."
        )
    if found.info != wanted:
        raise TableError(
            f"The text of {table} was tokenized with {wanted}, and {found.info} differs from it. "
            f"Pass --tokenizer with the very {_FILE} that it was sealed with."
        )
    return LoadedTokenizer(found.backend, wanted, found.unknown_id)


def _require_library() -> None:
    try:
        import tokenizers  # noqa: F401
    except ImportError:
        raise UnsupportedError(
            "Text is tokenized by the tokenizers package: pip install 'glovebox-ml[text]'"
        ) from None


def _download(name: str, file: str) -> Path:
    import huggingface_hub as hub
    from huggingface_hub import errors

    try:
        if hub.try_to_load_from_cache(name, file) is None:
            # Where there is no connection, this fails at once. The download would keep retrying.
            hub.get_hf_file_metadata(hub.hf_hub_url(name, file))
        return Path(hub.hf_hub_download(name, file))
    except (errors.HfHubHTTPError, errors.HFValidationError) as error:
        if isinstance(error, errors.EntryNotFoundError):
            raise TableError(f"The model {name!r} has no {file}. {_SAVE_IT}") from None
        problem = "is no file or folder here, and the Hugging Face Hub does not give it out"
        remedy = "Check the name, log in if the model is private or gated"
    except Exception as error:  # Those of its HTTP client, which differs between its versions.
        problem = f"could not be fetched from the Hugging Face Hub ({type(error).__name__})"
        remedy = "Check the connection"
    raise TableError(
        f"The tokenizer {name!r} {problem}. {remedy}, or pass --tokenizer with a {_FILE}."
    )


def _pad_token(settings: Path | None) -> str | None:
    """The pad token that a model's settings name, as a string or as an object with `content`."""
    if settings is None or not settings.is_file():
        return None
    try:
        token = json.loads(settings.read_bytes()).get("pad_token")
        return token if token is None or isinstance(token, str) else str(token["content"])
    except (ValueError, AttributeError, KeyError, TypeError):
        raise TableError(
            f"{settings} is damaged. Get a fresh copy, or give --tokenizer the {_FILE} alone."
        ) from None


def _read(path: Path, name: str | None, pad_token: str | None = None) -> LoadedTokenizer:
    import tokenizers

    if path.stat().st_size > MAX_FILE_BYTES:
        raise TableError(
            f"{name or path} is over the limit of {MAX_FILE_BYTES >> 20} MiB for a tokenizer. "
            f"Give --tokenizer the model's {_FILE}, and not its weights."
        )
    data = path.read_bytes()
    try:
        document = json.loads(data)
        if "dropout" in document["model"]:  # It would give one text different tokens each time.
            document["model"]["dropout"] = None
        backend = tokenizers.Tokenizer.from_str(json.dumps(document))
        own_padding = backend.padding
        backend.no_padding()
        backend.no_truncation()
        empty = tuple(backend.encode("").ids)
    except Exception:  # The library raises nothing more specific.
        raise TableError(
            f"{name or path} is not a {_FILE} that tokenizers {tokenizers.__version__} reads. Give "
            f"--tokenizer that file, or the folder that has it. {_SAVE_IT}"
        ) from None
    size = max([*backend.get_vocab().values(), *empty], default=-1) + 1
    if not 0 < size <= MAX_VOCAB_SIZE:
        raise TableError(f"The vocabulary of {name or path} is empty, or has ids beyond int32.")
    pad_ids = [backend.token_to_id(pad_token)] if pad_token else []
    pad_ids += [own_padding["pad_id"]] if own_padding else []
    pad_ids += map(backend.token_to_id, (*_PAD_TOKENS, *_END_TOKENS))
    pad_id = next((id for id in pad_ids if id is not None and id < size), 0)
    model = document["model"]
    unknown = backend.token_to_id(token) if (token := model.get("unk_token")) else None
    info = TokenizerInfo(name, _digest(document), size, pad_id, empty)
    return LoadedTokenizer(backend, info, model.get("unk_id", unknown))


def _digest(document: dict[str, Any]) -> str:
    """Of the file's own content, so that it stays the same when the library is upgraded."""
    parts = {part: document.get(part) for part in _PARTS}
    text = json.dumps(parts, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()
