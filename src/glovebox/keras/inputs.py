"""Matches a Table, or a dict of columns, to a model's named inputs."""

import contextlib
import difflib
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import keras
import numpy as np

from glovebox.core.secret import Secret
from glovebox.core.types import require
from glovebox.errors import ShapeError, TableError, UnsupportedError
from glovebox.frame.table import Table
from glovebox.frame.text import model_inputs
from glovebox.ops.encodings import warn
from glovebox.ops.meaning import has_kind
from glovebox.ops.origins import by_name, encode_names, origins, with_origin
from glovebox.ops.vocabulary import whole_number
from glovebox.tensorflow.internals import all_layers
from glovebox.tensorflow.lookup_layers import HASHES, LOOKUPS, declares_inputs
from glovebox.tensorflow.text import as_text
from glovebox.training.batches import Dataset


def match_inputs(model: Any, x: Any) -> Any:
    """`x` with the columns that the model takes in place of each Table, and text as codes."""
    return _matched(model, _declared(model), x, "")


def _declared(model: Any) -> Any:
    """The model's inputs as KerasTensors, in their structure. None if only its code knows them."""
    if isinstance(model, keras.utils.FeatureSpace):
        return dict(model.inputs)
    if isinstance(model, keras.Sequential):
        if declares_inputs(model):
            return model.inputs[0]
        return _declared(model.layers[0]) if model.layers else None
    return model.input if declares_inputs(model) else None


def _matched(model: Any, wanted: Any, x: Any, name: str) -> Any:
    if isinstance(x, list | tuple):
        parts = wanted if isinstance(wanted, list | tuple) else [wanted]
        parts = parts if len(parts) == len(x) else [None] * len(x)
        return tuple(_matched(model, *pair, name) for pair in zip(parts, x, strict=True))
    if isinstance(x, Table | Mapping):
        return _by_name(model, wanted, x)
    if isinstance(wanted, list | tuple) and len(wanted) == 1:
        (wanted,) = wanted
    return _column(model, wanted, x, name)


def _by_name(model: Any, wanted: Any, x: Table | Mapping[str, Any]) -> Any:
    listed = [wanted] if isinstance(wanted, keras.KerasTensor) else wanted
    named: dict[str, Any] = dict(wanted) if isinstance(wanted, Mapping) else {}
    if isinstance(listed, list | tuple) and not any(map(keras.tree.is_nested, listed)):
        named = {tensor.name: tensor for tensor in listed}
    if isinstance(x, Table) and len(named) < 2 and named.keys().isdisjoint(x):
        _refuse_matrix(model, wanted, named)
    # The user's own methods may read more than the inputs, and by name.
    own_class = type(model).__module__.partition(".")[0] != "keras"
    if not named or (own_class and isinstance(x, Mapping)):
        keys = [key for key in x if isinstance(x, Mapping) or x.schema[key].kind != "id"]
        return {key: _matched(model, named.get(key), x[key], key) for key in keys}
    optional = {layer.name for layer in model.layers if getattr(layer, "optional", False)}
    present = set(x)
    require_columns([key for key in named if key not in optional], x, "the model's input")
    found = {
        key: _matched(model, tensor, x[key], key) if key in present else None
        for key, tensor in named.items()
    }
    if own_class or isinstance(wanted, Mapping):
        return found
    return tuple(found.values()) if listed is wanted else found[wanted.name]


def _refuse_matrix(model: Any, wanted: Any, named: Collection[str]) -> None:
    """For a Table none of whose columns is named, if the model takes a single tensor."""
    if named and not isinstance(wanted, Mapping):
        fault = f"its input {next(iter(named))!r} is not named after a column"
    elif not named and isinstance(model, keras.Sequential) and _starts_with_own_layer(model):
        return
    elif not named and isinstance(model, keras.Sequential):
        fault = "its input has no name"
    else:
        return
    raise UnsupportedError(
        f"found Table in a model's data, but {fault}. Name each keras.Input after a column, or "
        'pass one Secret, such as table.features([...]) or table[["a", "b"]]'
    )


def _starts_with_own_layer(model: Any) -> bool:
    return any(type(layer).__module__.partition(".")[0] != "keras" for layer in model.layers[:1])


def require_columns(names: Collection[str], x: Table | Mapping[str, Any], what: str) -> None:
    """Raise TableError for a Table that lacks one of these columns, and ShapeError for a dict."""
    given = list(map(str, x))
    if not (missing := [name for name in names if name not in given]):
        return
    close = difflib.get_close_matches(missing[0], set(given) - set(names), 1)
    shown = ", ".join(given[:12]) + ", ..." * (len(given) > 12)
    raise (TableError if isinstance(x, Table) else ShapeError)(
        f"there is no column for {what} {', '.join(map(repr, missing))}; "
        + (f"did you mean {close[0]!r}?" if close else f"the columns are {shown}.")
        + ' To rename or compute columns, pass a dict: {"name": table["other"], ...}'
    )


@contextlib.contextmanager
def naming_missing_columns(model: Any, datasets: Iterable[Dataset]) -> Iterator[None]:
    """Explain the KeyError, which Keras wraps, of a model's code that reads an absent column."""
    try:
        yield
    except (KeyError, RuntimeError) as error:
        first: BaseException = error
        while isinstance(first.__context__, KeyError | RuntimeError):
            first = first.__context__
        if isinstance(first, KeyError) and first.args and not declares_inputs(model):
            for x, *_ in (data.pack(data.secrets) for data in datasets):
                if isinstance(x, Mapping):
                    require_columns([str(first.args[0])], x, "the key")
        raise


def _column(model: Any, wanted: Any, x: Any, name: str) -> Any:
    dtype = getattr(wanted, "dtype", None)
    if not isinstance(x, Secret):
        reads_text = dtype == "string" if dtype else _has_lookups(model)
        return _plain_text(x, name) if reads_text and hasattr(x, "shape") else x
    require(
        not (name and has_kind(x, "id")),
        f"a model cannot take ids, which are hashes, and {name!r} holds ids. For a lookup or an "
        "Embedding, the owner seals the column with --categorical",
    )
    if has_kind(x, "text"):
        require(
            dtype != "string",
            "the owner sealed this text as tokens, so its input needs an integer dtype and no "
            "TextVectorization",
        )
        return model_inputs(name, x)["input_ids"]
    if dtype != "string":
        if dtype and dtype.startswith("float"):
            _check_numbered_categories(model, wanted, x)
        return x
    if len(sources := origins(x)) > 1 and all(origin.is_codes for origin in sources):
        return with_origin(*by_name(x))
    as_text(x)  # Refuses now what has no public text.
    return x


def _check_numbered_categories(model: Any, wanted: Any, x: Secret) -> None:
    """Warn if a model computes with the codes of categories whose names are other numbers."""
    for origin in origins(x):
        numbers = [whole_number(name) for name in origin.names or () if name]
        if None in numbers or numbers == list(range(len(origin.names or ()))) or not numbers:
            continue
        categorical = (*LOOKUPS, *HASHES, keras.layers.Embedding, keras.layers.CategoryEncoding)
        readers = (layer for layer in model.layers if isinstance(layer, categorical))
        if not any(getattr(layer, "input", None) is wanted for layer in readers):
            warn(
                f"{origin.column!r} holds categories, so the input {wanted.name!r} gets their "
                f"codes, from 0, and not numbers such as {numbers[-1]}. For the numbers, ask the "
                "owner to seal it with --numeric. For the codes, give the input an integer dtype."
            )


def _has_lookups(model: Any) -> bool:
    return any(isinstance(layer, LOOKUPS + HASHES) for layer in all_layers(model))


def _plain_text(x: Any, name: str) -> Any:
    """An array of strings as codes. Any other array stays as it is."""
    cells = np.asarray(x)
    if cells.dtype.kind not in "OSUT":
        return x
    texts = [cell.decode() if isinstance(cell, bytes) else cell for cell in cells.ravel().tolist()]
    require(
        all(isinstance(text, str) for text in texts),
        f'{repr(name) if name else "x"} holds other things than strings. Fill its gaps with ""',
    )
    return encode_names(np.array(texts, object).reshape(cells.shape), name)
