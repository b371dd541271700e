"""The two estimators: the front that users call."""

from collections.abc import Sequence
from dataclasses import fields
from typing import Any, Literal, Self

import numpy as np

from glovebox.core.secret import Secret
from glovebox.core.types import Array, require
from glovebox.host import Enclave, runtime_of
from glovebox.ops.masks import masked
from glovebox.ops.names import counting
from glovebox.owner.progress import progress_line
from glovebox.sealed.files import StrPath
from glovebox.training.private import Privacy
from glovebox.trees import checkpoints, fitting, metrics, scoring
from glovebox.trees.boosting import best_round
from glovebox.trees.classes import Classes, read_classes
from glovebox.trees.model import FittedModel, class_numbers, probabilities
from glovebox.trees.parameters import NotFittedError, Parameterized
from glovebox.trees.settings import Settings
from glovebox.trees.xgboost_model import as_booster


class BoostingEstimator(Parameterized):
    def __init__(
        self,
        *,
        n_estimators: int = Settings.n_estimators,
        max_depth: int = Settings.max_depth,
        learning_rate: float = Settings.learning_rate,
        max_bins: int = Settings.max_bins,
        reg_lambda: float = Settings.reg_lambda,
        reg_alpha: float = Settings.reg_alpha,
        gamma: float = Settings.gamma,
        min_child_weight: float = Settings.min_child_weight,
        subsample: float = Settings.subsample,
        colsample_bytree: float = Settings.colsample_bytree,
        random_state: int | None = None,
        verbose: bool | int | Literal["auto"] = "auto",
    ) -> None:
        self.n_estimators = n_estimators
        self.max_depth = max_depth
        self.learning_rate = learning_rate
        self.max_bins = max_bins
        self.reg_lambda = reg_lambda
        self.reg_alpha = reg_alpha
        self.gamma = gamma
        self.min_child_weight = min_child_weight
        self.subsample = subsample
        self.colsample_bytree = colsample_bytree
        self.random_state = random_state
        self.verbose = verbose

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        eval_set: Any = None,
        privacy: Privacy | None = None,
        ranges: Any = None,
        categories: Any = None,
    ) -> Self:
        """Fit on a Table or a matrix. If this raises, an earlier fit stays as it was.

        With `eval_set=(X, y)` all rounds still run, and the enclave keeps the trees up to the best
        one. `ranges` gives columns even bins, from "schema" or a dict of (low, high). With
        `privacy` the trees are differentially private, and `categories` can list a column's names.
        """
        parameters = self.get_params()
        settings = Settings(**{field.name: parameters[field.name] for field in fields(Settings)})
        require(
            isinstance(self.verbose, int) or self.verbose == "auto",
            f'verbose must be True, False or "auto", not {self.verbose!r}',
        )
        given = fitting.FitArguments(X, y, sample_weight, eval_set, privacy, ranges, categories)
        with progress_line("round", always=self.verbose != "auto") as show:

            def progress(done: int) -> None:
                if self.verbose:
                    show("Boosting", done, settings.n_estimators)

            progress(0)
            model = fitting.fit(settings, self._read_classes(y), given, progress)
        self._fitted, self._fitted_parameters = model, parameters
        return self

    def save(self, path: StrPath) -> None:
        """Write the model and its parameters, sealed under the keys of its tables."""
        checkpoints.save(self._model, self._fitted_parameters, path)

    def restore(self, path: StrPath, box: Enclave) -> Self:
        """Take the model and parameters that `save` wrote. `box` must have loaded its tables.

        The trees are as secret as they were. Changes nothing if it raises.
        """
        require(
            isinstance(box, Enclave),
            f"restore takes a path and then an Enclave, not a {type(box).__name__}",
        )
        model, parameters = checkpoints.restore(runtime_of(box), path)
        saved = BoostingRegressor if model.classes is None else BoostingClassifier
        require(
            isinstance(self, saved),
            f"this checkpoint is of a {saved.__name__}. Write {saved.__name__}().restore(...)",
        )
        self.set_params(**(saved().get_params() | parameters))
        self._fitted, self._fitted_parameters = model, parameters
        return self

    def export_scorer(self, X: Any, path: StrPath) -> None:
        """Seal the model for the owner, who runs it on new rows with `glovebox score`.

        `X` is what `predict` takes. The scorer holds how `X` is computed from its table's columns,
        and none of the rows. A classifier's scores are those of `predict_proba`.
        """
        scoring.export_scorer(self._model, X, path)

    def to_xgboost(self) -> Any:
        """The trees as an `xgboost.Booster`, in one release.

        Raises PolicyError, and spends nothing, unless the grants allow all of it.
        """
        return as_booster(self._model)

    @property
    def n_features_in_(self) -> int:
        return len(self._model.bins.edges)

    @property
    def feature_names_in_(self) -> Array:
        """Only after a fit on named columns."""
        if (names := self._model.names) is None:
            raise AttributeError("the model was fitted on a matrix, whose columns have no names")
        return np.array(names, object)

    @property
    def feature_importances_(self) -> Secret:
        """float32 [columns]: each column's share of the gains of all splits."""
        return self._model.forest.importances(self.n_features_in_)

    @property
    def validation_loss_(self) -> Secret:
        """float32 [n_estimators]: the loss on `eval_set` after each round."""
        if (losses := self._model.losses) is None:
            raise AttributeError("the model was fitted without an eval_set")
        return losses

    @property
    def best_iteration_(self) -> Secret:
        """The last round that was kept, from 0: the one with the least loss on `eval_set`."""
        return best_round(self.validation_loss_)

    @property
    def _model(self) -> FittedModel:
        if not self.__sklearn_is_fitted__():
            raise NotFittedError(
                f"this {type(self).__name__} is not fitted yet. Call fit or restore first"
            )
        return self._fitted

    def __sklearn_is_fitted__(self) -> bool:
        return "_fitted" in vars(self)

    def _read_classes(self, y: Any) -> Classes | None:
        return None


class BoostingClassifier(BoostingEstimator):
    """Gradient-boosted trees for two or more classes. docs/trees.md describes the parameters."""

    _estimator_kind = "classifier"

    def __init__(
        self,
        *,
        n_estimators: int = Settings.n_estimators,
        max_depth: int = Settings.max_depth,
        learning_rate: float = Settings.learning_rate,
        max_bins: int = Settings.max_bins,
        reg_lambda: float = Settings.reg_lambda,
        reg_alpha: float = Settings.reg_alpha,
        gamma: float = Settings.gamma,
        min_child_weight: float = Settings.min_child_weight,
        subsample: float = Settings.subsample,
        colsample_bytree: float = Settings.colsample_bytree,
        random_state: int | None = None,
        verbose: bool | int | Literal["auto"] = "auto",
        n_classes: int | Sequence[Any] | None = None,
    ) -> None:
        super().__init__(
            n_estimators=n_estimators,
            max_depth=max_depth,
            learning_rate=learning_rate,
            max_bins=max_bins,
            reg_lambda=reg_lambda,
            reg_alpha=reg_alpha,
            gamma=gamma,
            min_child_weight=min_child_weight,
            subsample=subsample,
            colsample_bytree=colsample_bytree,
            random_state=random_state,
            verbose=verbose,
        )
        self.n_classes = n_classes

    @property
    def classes_(self) -> Array | Secret:
        """The label of each column of `predict_proba`. A Secret, if the names are secret."""
        model = self._model
        assert model.classes is not None
        labels = model.classes.labels(counting(model.classes.count))
        if model.classes.names is None:
            return model.runtime.values([labels])[0]
        if (names := model.classes.names.plain()) is None:
            return labels
        (codes,) = model.runtime.values([labels])
        return np.array([names[code] if code >= 0 else "" for code in codes], object)

    def predict(self, X: Any) -> Secret:
        """[rows]: each row's likeliest class, as a label of the kind that `fit` was given.

        Whole numbers and booleans come as float64 if the fit could have met a faulty label or
        weight, so that they can be NaN.
        """
        model = self._model
        assert model.classes is not None
        features = model.read(X)
        numbers = class_numbers(model.margins(features))
        return masked(model.classes.predictions(numbers), features.mask)

    def predict_proba(self, X: Any) -> Secret:
        """float32 [rows, classes], in the order of `classes_`."""
        features = self._model.read(X)
        return masked(probabilities(self._model.margins(features)), features.mask)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> Secret:
        """The accuracy over the rows that have a label."""
        return metrics.accuracy(self._model, X, y, sample_weight)

    def _read_classes(self, y: Any) -> Classes:
        return read_classes(y, self.n_classes)


class BoostingRegressor(BoostingEstimator):
    """Gradient-boosted trees for a number. docs/trees.md describes the parameters."""

    _estimator_kind = "regressor"

    def predict(self, X: Any) -> Secret:
        """float32 [rows]."""
        features = self._model.read(X)
        return masked(self._model.margins(features)[:, 0], features.mask)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> Secret:
        """R² over the rows that have a label."""
        return metrics.r_squared(self._model, X, y, sample_weight)
