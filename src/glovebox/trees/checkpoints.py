"""A fitted model in a sealed checkpoint. docs/formats.md gives the layout."""

import json
import os
from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any

import numpy as np

from glovebox.client.runtime import Runtime
from glovebox.core.secret import Secret, constant
from glovebox.core.types import INT64
from glovebox.errors import IntegrityError, ShapeError, UnsupportedError
from glovebox.ops.encodings import sealed_encodings
from glovebox.ops.names import CategorySet, NamesUnion, PublicNames
from glovebox.rows.sealed_names import NamesRecord, SealedNames
from glovebox.sealed.files import StrPath
from glovebox.training.checkpoint import read_checkpoint, write_checkpoint
from glovebox.training.encodings import TrainedOn
from glovebox.trees.bins import Bins, CategoryBins
from glovebox.trees.classes import Classes
from glovebox.trees.forest import Forest
from glovebox.trees.model import FittedModel

# The first line of the structure.
_VERSION = b"trees 1"
_STRUCTURE, _LABEL = "(trees)", "(label)"
# Written out, since these names are stored and Forest's are free to change.
_FOREST = "columns", "sets", "leaves", "gains", "covers", "base"
# Gives the names record of the table with this id.
_Records = Callable[[bytes], NamesRecord]


def save(model: FittedModel, parameters: Mapping[str, Any], path: StrPath) -> None:
    """An earlier file at `path` stays whole unless the new one is."""
    _require_path(path)
    bins, classes, runtime = model.bins, model.classes, model.runtime
    structure = {
        "parameters": parameters,
        "features": model.names,
        "categories": [[at, _described(own.names)] for at, own in bins.categories.items()],
        "classes": classes and _described_classes(classes),
    }
    text = _VERSION + b"\n" + json.dumps(structure, default=_as_plain).encode()
    arrays = {
        _STRUCTURE: constant(np.frombuffer(text + b" " * (-len(text) % INT64.itemsize), "<i8")),
        **{name: getattr(model.forest, name) for name in _FOREST},
        "edges": bins.edges,
        "origins": bins.origins,
        **{f"bins/{place}": own.bins for place, own in bins.categories.items()},
        "classes": classes and classes.codes,
        "losses": model.losses,
        _LABEL: model.label and runtime.stored(model.label).reshape(-1)[:0].sum(),
    }
    present = {name: value for name, value in arrays.items() if value is not None}
    handles = dict(zip(present, runtime.handles(list(present.values())), strict=True))
    try:
        write_checkpoint(runtime.session, handles, path)
    except UnsupportedError as error:
        if "no sealed table" not in str(error):
            raise
        raise UnsupportedError(
            "these trees were fitted on no sealed table, so there is no key to seal them under. "
            "Use to_xgboost().save_model(path)"
        ) from None


def restore(runtime: Runtime, path: StrPath) -> tuple[FittedModel, dict[str, Any]]:
    """The model, whose values have their labels back, and the parameters of its fit."""
    _require_path(path)
    session = runtime.session
    header, handles = read_checkpoint(session, path)
    if _STRUCTURE not in handles:
        raise IntegrityError(
            f"{os.fspath(path)} holds no trees. If it is a neural network's checkpoint, use "
            "gb.keras.SecretModel.restore or gb.torch.load"
        )
    version, text = session.download([handles[_STRUCTURE]])[0].tobytes().split(b"\n", 1)
    if version != _VERSION:
        raise UnsupportedError(f"a later Glovebox wrote {os.fspath(path)}. Upgrade glovebox-ml")
    structure = json.loads(text)
    arrays = {name: runtime.stored(handle) for name, handle in handles.items()}
    names = None if structure["features"] is None else tuple(structure["features"])
    records = cache(partial(_names_record, runtime))
    categories = {
        place: CategoryBins(_names(records, parts), arrays[f"bins/{place}"])
        for place, parts in structure["categories"]
    }
    tables = [session.tables[id] for id in header.tables if id in session.tables]
    trained_on = TrainedOn.tables(tables) if names is None and not categories else None
    edges = arrays["edges"]
    model = FittedModel(
        runtime,
        names,
        Bins(edges.shape[1] + 2, edges, categories, arrays.get("origins"), trained_on),
        Forest(*(arrays[name] for name in _FOREST)),
        structure["classes"] and _classes(records, structure["classes"], arrays.get("classes")),
        arrays.get("losses"),
        handles.get(_LABEL),
    )
    return model, structure["parameters"]


def _require_path(path: object) -> None:
    if not isinstance(path, str | os.PathLike):
        raise ShapeError(
            f"a checkpoint needs a file's path, not a {type(path).__name__}: call save(path) and "
            "restore(path, box)"
        )


def _as_plain(value: Any) -> Any:
    """For a parameter that JSON lacks: a NumPy number, or classes in a range or an array."""
    if isinstance(value, np.generic):
        return value.item()
    return list(value) if hasattr(value, "__iter__") else float(value)


def _described(names: CategorySet) -> list[dict[str, Any]]:
    """Secret names stay in their table, which must be loaded for a restore in any case."""
    return [
        {"column": own.encoding.column, "table": own.record.header.tables[0].hex()}
        if isinstance(own, SealedNames)
        else {"column": own.encoding.column, "names": own.public}
        for own in names.parts()
    ]


def _names(records: _Records, parts: list[dict[str, Any]]) -> CategorySet:
    found = [
        PublicNames.of(part["names"], part["column"])
        if "names" in part
        else _sealed_names(records(bytes.fromhex(part["table"])), part["column"])
        for part in parts
    ]
    return found[0] if len(found) == 1 else NamesUnion(found)


def _names_record(runtime: Runtime, table: bytes) -> NamesRecord:
    """The table's Table may be long gone, as the enclave needs only its grant."""
    session = runtime.session
    if table not in session.legends:
        raise ShapeError(
            "the trees need the category names of a table that they were fitted on. Load it first"
        )
    return NamesRecord(runtime, session.tables[table], *session.legends[table], None)


def _sealed_names(record: NamesRecord, column: str) -> CategorySet:
    header = record.header
    place = [own.name for own in header.columns].index(column)
    first = sum(own.categories or 0 for own in header.columns[:place])
    return SealedNames(sealed_encodings(header)[place], record, first)


def _described_classes(classes: Classes) -> dict[str, Any]:
    if classes.names is not None:
        return {"count": classes.count, "names": _described(classes.names)}
    assert classes.values is not None
    values = classes.values
    return {
        "count": classes.count,
        "values": values.tolist(),
        "dtype": values.dtype.name,
        "needs_gap": classes.needs_gap,
    }


def _classes(records: _Records, described: dict[str, Any], codes: Secret | None) -> Classes:
    if "names" in described:
        return Classes(described["count"], _names(records, described["names"]), codes=codes)
    values = np.array(described["values"], described["dtype"])
    return Classes(described["count"], values=values, needs_gap=described.get("needs_gap", False))
