"""What `score` gives: accuracy for a classifier, and R² for a regressor."""

from typing import Any

import numpy as np

from glovebox.core.secret import Secret
from glovebox.core.types import FLOAT64
from glovebox.ops.elementwise import isnan, square
from glovebox.ops.gaps import isna
from glovebox.ops.select import where
from glovebox.trees.columns import read_vector
from glovebox.trees.inputs import Examples, find_faults, read_examples
from glovebox.trees.model import FittedModel, class_numbers


def accuracy(model: FittedModel, x: Any, y: Any, sample_weight: Any) -> Secret:
    """A label that is none of the model's classes counts as a miss."""
    features = model.read(x)
    targets = read_examples(features, y, None, model.classes).targets
    gaps = where(isna(read_vector("y", y)), np.nan, 0.0)
    labelled = read_examples(features, gaps, sample_weight, None)
    predicted = class_numbers(model.margins(features))
    hits = where(predicted < 0, np.nan, (predicted == targets).astype(FLOAT64))
    return _finished(labelled, _mean(labelled, hits))


def r_squared(model: FittedModel, x: Any, y: Any, sample_weight: Any) -> Secret:
    """As scikit-learn's: where all labels are equal, 1 for a perfect fit and otherwise 0."""
    features = model.read(x)
    rows = read_examples(features, y, sample_weight, None)
    targets = rows.targets.astype(FLOAT64)
    error = _mean(rows, square(targets - model.margins(features)[:, 0]))
    variance = _mean(rows, square(targets - _mean(rows, targets)))
    constant_labels = where(error > 0, 0.0, 1 - error)
    return _finished(rows, where(variance > 0, 1 - error / variance, constant_labels))


def _mean(rows: Examples, values: Secret) -> Secret:
    """Over the rows that count, by their weights. NaN if there are none."""
    counts = ~isnan(rows.targets)
    weights = (counts if rows.weights is None else rows.weights).astype(FLOAT64)
    mean: Secret = where(counts, weights * values, 0).sum() / weights.sum()
    return mean


def _finished(rows: Examples, score: Secret) -> Secret:
    if (faulty := find_faults(rows)) is not None:
        score = where(faulty, np.nan, score)
    return rows.features.runtime.materialize([score])[0]
