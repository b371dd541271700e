"""The steps of `fit`, from the user's arguments to a fitted model."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from glovebox.core.types import require
from glovebox.ops.select import where
from glovebox.training.private import Privacy
from glovebox.trees.bins import find_bins
from glovebox.trees.boosting import boost
from glovebox.trees.classes import Classes
from glovebox.trees.inputs import (
    Examples,
    Features,
    find_faults,
    read_examples,
    read_features,
    runtime_among,
)
from glovebox.trees.model import FittedModel, table_label
from glovebox.trees.private.fitting import fit_private
from glovebox.trees.settings import Settings

# The forest may take this part of the enclave's memory, as stacking its trees makes a copy.
_FOREST_PART = 4


class FitArguments(NamedTuple):
    """As the user gave them."""

    x: Any
    y: Any
    sample_weight: Any
    eval_set: Any
    privacy: Privacy | None
    ranges: Any
    categories: Any


def fit(
    settings: Settings,
    classes: Classes | None,
    given: FitArguments,
    progress: Callable[[int], None],
) -> FittedModel:
    """`progress` is told how many rounds are done."""
    x, y, sample_weight, eval_set, privacy, ranges, categories = given
    _check_privacy(given)
    features = read_features(x, None, runtime_among(x, y, sample_weight))
    runtime, names = features.runtime, features.names
    _require_room(settings, classes, runtime.session.sizes.limit)
    if privacy is not None:
        label = table_label(features)
        bins, forest = fit_private(
            settings, x, y, sample_weight, classes, privacy, ranges, categories, progress
        )
        return FittedModel(runtime, names, bins, forest, classes, label=label)

    train = read_examples(features, y, sample_weight, classes)
    evaluation = None if eval_set is None else _evaluation(eval_set, features, classes)
    faulty = find_faults(train)
    bins = find_bins(train, settings.max_bins, ranges)
    forest, losses = boost(settings, bins, train, evaluation, progress)
    if faulty is not None:
        (base,) = runtime.materialize([where(faulty, np.nan, forest.base)])
        forest = forest._replace(base=base)
        if losses is not None:
            (losses,) = runtime.materialize([where(faulty, np.nan, losses)])
    if classes is not None:
        # Whatever the grant, so that a program gets the same dtypes on mock rows.
        classes = replace(classes, needs_gap=bool(train.faults))
    return FittedModel(runtime, names, bins, forest, classes, losses)


def _check_privacy(given: FitArguments) -> None:
    if given.privacy is None:
        require(
            given.categories is None,
            "categories= is for a fit with privacy=. Without it, trees take a category column as "
            "it is, so leave categories out",
        )
        return
    require(
        isinstance(given.privacy, Privacy),
        f"privacy must be a gb.Privacy(epsilon, delta), not {given.privacy!r}",
    )
    require(
        given.eval_set is None,
        "a private fit takes no eval_set, as no epsilon would cover the choice of a round. Hold "
        "rows out, and take a private mean of the errors afterwards. Nothing was spent",
    )


def _require_room(settings: Settings, classes: Classes | None, limit: int) -> None:
    outputs = classes.count if classes is not None and classes.count > 2 else 1
    trees = settings.n_estimators * outputs
    # Four bytes each for a column, a gain, a leaf, a cover, and the words of a set.
    size = trees * 2**settings.max_depth * 4 * (4 + -(-settings.max_bins // 32))
    require(
        size <= limit // _FOREST_PART,
        f"{trees:,} full trees of depth {settings.max_depth} take {size:,} bytes, and this enclave "
        f"has room for {limit // _FOREST_PART:,}. Lower max_depth or n_estimators, or raise "
        "`serve --memory`",
    )


def _evaluation(eval_set: Any, train: Features, classes: Classes | None) -> Examples:
    """It is a pair, or a list of one as XGBoost has it."""
    is_sequence = isinstance(eval_set, list | tuple)
    pair = eval_set[0] if is_sequence and len(eval_set) == 1 else eval_set
    require(
        isinstance(pair, list | tuple) and len(pair) in (2, 3) and not isinstance(pair[0], tuple),
        "eval_set is one set of rows and their labels: (X, y) or [(X, y)]. Weights may come third",
    )
    x, y, weights = (*pair, None)[:3]
    features = read_features(x, train.names, train.runtime)
    require(
        features.width == train.width,
        f"eval_set has {features.width:,} columns, and X has {train.width:,}",
    )
    return read_examples(features, y, weights, classes)
