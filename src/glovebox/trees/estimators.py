"""The two estimators."""

from typing import Any, Self

from glovebox.core.secret import Secret
from glovebox.nn.activations import sigmoid, softmax
from glovebox.ops.masks import masked
from glovebox.ops.shape import concatenate
from glovebox.training.private import Privacy
from glovebox.trees.bins import find_bins
from glovebox.trees.boosting import boost
from glovebox.trees.inputs import Classes, read_classes, read_examples, read_features
from glovebox.trees.private.fitting import fit_private
from glovebox.trees.settings import Settings


class _Boosting:
    def __init__(self, *, n_classes: int | None = None, **given: Any) -> None:
        self.n_classes, self._given = n_classes, given

    def _read_classes(self, y: Any) -> Classes | None:
        return None

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        eval_set: Any = None,
        privacy: Privacy | None = None,
    ) -> Self:
        settings, classes, features = (
            Settings(**self._given),
            self._read_classes(y),
            read_features(X),
        )
        self._names = features.names
        if privacy is not None:
            self._bins, self._forest = fit_private(
                self._given, X, y, classes, privacy, lambda done, total: None
            )
            return self
        train, held = read_examples(features, y, sample_weight, classes), None
        if eval_set is not None:
            held = read_examples(
                read_features(eval_set[0], self._names), eval_set[1], None, classes
            )
        self._bins = find_bins(train, settings.max_bins)
        self._forest, _ = boost(settings, self._bins, train, held, lambda done: None)
        return self

    def _margins(self, X: Any) -> Secret:
        features = read_features(X, self._names)
        return masked(self._forest.margins(self._bins.apply(features)), features.mask)


class BoostingClassifier(_Boosting):
    def _read_classes(self, y: Any) -> Classes:
        return read_classes(y, self.n_classes)

    def predict_proba(self, X: Any) -> Secret:
        margins = self._margins(X)
        if self._forest.outputs > 1:
            return softmax(margins)
        return sigmoid(concatenate([-margins, margins], axis=1))


class BoostingRegressor(_Boosting):
    def predict(self, X: Any) -> Secret:
        return self._margins(X)[:, 0]
