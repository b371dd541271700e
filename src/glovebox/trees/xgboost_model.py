"""Releases a fitted model, and writes it in XGBoost's JSON format."""

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from glovebox.core import tree
from glovebox.core.types import Array
from glovebox.errors import PolicyError, UnsupportedError
from glovebox.ops.encodings import warn
from glovebox.trees.model import FittedModel
from glovebox.trees.xgboost_trees import ReleasedTree, as_xgboost_tree

# The release whose format this writes. An older one could silently ignore parts of it.
_VERSION = [3, 2, 0]
# XGBoost's code for categories that are int64.
_INT64 = 15
# XGBoost stores two classes' base score as a float32 probability, which is precise between these.
_BASE_LOG_ODDS = -13.0, 4.0
# The last character of ASCII.
_LAST = b"\x7f"
_ALLOWED_IN_NAMES = str.maketrans({"[": "(", "]": ")", "<": "_"})


def as_booster(model: FittedModel) -> Any:
    """Whatever can fail without a value comes before the one release."""
    try:
        import xgboost
    except ImportError:
        raise UnsupportedError(
            "to_xgboost needs XGBoost: pip install 'glovebox-ml[xgboost]'. Nothing was spent"
        ) from None
    if [int(part) for part in xgboost.__version__.split(".")[:2]] < _VERSION[:2]:
        raise UnsupportedError(
            f"to_xgboost needs XGBoost 3.2 or later, not {xgboost.__version__}. Nothing was spent"
        )
    names = {place: own.names.plain() for place, own in model.bins.categories.items()}
    document = _document(model, _released(model), names)
    return xgboost.Booster(model_file=bytearray(json.dumps(document), "ascii"))


def _released(model: FittedModel) -> dict[str, Any]:
    secrets: dict[str, Any] = {
        **model.forest._asdict(),
        "edges": model.bins.edges,
        "origins": [] if model.bins.origins is None else [model.bins.origins],
        "bins": {place: own.bins for place, own in model.bins.categories.items()},
    }
    try:
        plain: dict[str, Any] = tree.rebuild(secrets, model.runtime.values(tree.leaves(secrets)))
    except PolicyError as error:
        raise PolicyError(
            "to_xgboost would release the trees, and nothing was spent. To keep them sealed, use "
            f"export_scorer or save; to take them home, fit with privacy=. In detail: {error}"
        ) from None
    return plain


def _document(
    model: FittedModel, plain: Mapping[str, Any], names: Mapping[int, Sequence[str] | None]
) -> dict[str, Any]:
    outputs, count = model.forest.outputs, len(plain["edges"])
    features = _feature_names(model.names)
    labels = features or [f"f{place}" for place in range(count)]
    origins = {
        label: float(origin)
        for released in plain["origins"]
        for label, origin in zip(labels, released, strict=True)
        if origin
    }
    _warn_of_inputs(origins, {labels[place]: own for place, own in names.items()})
    objective, base_score, rest = _objective(model, plain["base"])
    trees = _trees(plain, outputs, rest, names)
    booster = {
        "gbtree_model_param": {"num_parallel_tree": "1", "num_trees": str(len(trees))},
        "iteration_indptr": list(range(0, len(trees) + 1, outputs)),
        "tree_info": [number % outputs for number in range(len(trees))],
        "trees": trees,
        "cats": _categories(count, names, plain["bins"]),
    }
    learner = {
        "attributes": {"origins": json.dumps(origins)} if origins else {},
        "feature_names": features,
        "feature_types": ["c" if place in names else "float" for place in range(count)],
        "gradient_booster": {"name": "gbtree", "model": booster},
        "learner_model_param": {
            "base_score": json.dumps(base_score),
            "boost_from_average": "0",
            "num_class": str(outputs if outputs > 1 else 0),
            "num_feature": str(count),
            "num_target": "1",
        },
        "objective": objective,
    }
    return {"learner": learner, "version": _VERSION}


def _objective(model: FittedModel, base: Array) -> tuple[dict[str, Any], list[float], Array]:
    """XGBoost's objective and base score, and the part of the base that it cannot hold."""
    held = np.where(np.isfinite(base), base, 0).astype(np.float64)
    if len(base) > 1:
        classes = {"softmax_multiclass_param": {"num_class": str(len(base))}}
        return {"name": "multi:softprob", **classes}, held.tolist(), base - held
    loss = {"reg_loss_param": {"scale_pos_weight": "1"}}
    if model.classes is None:
        return {"name": "reg:squarederror", **loss}, held.tolist(), base - held
    held = held.clip(*_BASE_LOG_ODDS)
    return {"name": "binary:logistic", **loss}, [1 / (1 + math.exp(-held[0]))], base - held


def _trees(
    plain: Mapping[str, Any], outputs: int, rest: Array, names: Mapping[int, Sequence[str] | None]
) -> list[dict[str, Any]]:
    """Up to the last round that adds anything. The first round's leaves take in `rest`."""
    leaves = plain["leaves"].copy()
    leaves[:outputs] += rest[:, None]
    rounds = 1 + np.flatnonzero(leaves.any(1)).max(initial=0) // outputs
    bins = {place: _same_for_one_name(own, names[place]) for place, own in plain["bins"].items()}
    arrays = [leaves if name == "leaves" else plain[name] for name in ReleasedTree._fields]
    return [
        as_xgboost_tree(
            number, ReleasedTree(*(own[number] for own in arrays)), plain["edges"], bins
        )
        for number in range(rounds * outputs)
    ]


def _same_for_one_name(bins: Array, names: Sequence[str] | None) -> Array:
    """Tables that were joined may list a name twice. Rows have its first code, and XGBoost any."""
    if names is None:
        return bins
    first: dict[str, int] = {}
    return bins[[first.setdefault(name, code) for code, name in enumerate(names)]]


def _categories(
    count: int, names: Mapping[int, Sequence[str] | None], bins: Mapping[int, Array]
) -> dict[str, Any]:
    """What lets XGBoost match a DataFrame's categories by name. Secret ones are named by code."""
    if not names:
        return {"enc": [], "feature_segments": [], "sorted_idx": []}
    encodings: list[dict[str, Any]] = []
    segments, order = [0], list[int]()
    for place in range(count):
        own = names.get(place, ())
        if own is None:
            codes = list(range(len(bins[place])))
            encodings.append({"type": _INT64, "values": codes})
            order += codes
        else:
            texts = [name.encode(errors="replace") for name in own]
            texts += _catch_alls(texts)
            offsets = np.cumsum([0, *map(len, texts)]).tolist() if texts else []
            values = np.frombuffer(b"".join(texts), np.int8).tolist()
            encodings.append({"offsets": offsets, "values": values})
            order += sorted(range(len(texts)), key=texts.__getitem__)
        segments.append(len(order))
    return {"enc": encodings, "feature_segments": segments, "sorted_idx": order}


def _catch_alls(texts: Sequence[bytes]) -> list[bytes]:
    """Spare names, which no split lists, so that a name that the table lacks goes where gaps go.

    XGBoost 3.2 takes an unknown name for the next known one in sorted order, without a word. So
    one spare name sorts just before each real one, and one after them all.
    """
    before = [text[:-1] + bytes([text[-1] - 1]) + _LAST for text in texts if text and text[-1]]
    return sorted({*before, _LAST}.difference(texts)) if texts else []


def _feature_names(names: Sequence[str] | None) -> list[str]:
    """XGBoost refuses three characters, and two columns of one name."""
    found: dict[str, None] = {}
    kept = set(names or ())
    for name in names or ():
        new = name.translate(_ALLOWED_IN_NAMES)
        while new in found or (new != name and new in kept):
            new += "_"
        found[new] = None
    return list(found)


def _warn_of_inputs(
    origins: Mapping[str, float], names: Mapping[str, Sequence[str] | None]
) -> None:
    if origins:
        warn(
            "XGBoost computes in float32, which is too coarse for some columns. Subtract these "
            f'numbers from them first: {origins}. booster.attr("origins") has them too.'
        )
    if secret := [column for column, own in names.items() if own is None]:
        warn(
            f"The category names of {secret} stay secret, so XGBoost takes the sealed table's "
            "codes for them. For names, ask the owner to seal with --publish or --schema."
        )
    if others := [column for column, own in names.items() if not "".join(own or ()).isascii()]:
        warn(
            f"XGBoost misreads a DataFrame's category names that are not ASCII, as {others} have. "
            "Give it an array that has their codes."
        )
