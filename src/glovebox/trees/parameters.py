"""scikit-learn's conventions for an estimator's parameters, without needing scikit-learn."""

import difflib
import inspect
from typing import Any, ClassVar, Self

from glovebox.errors import ShapeError


class NotFittedError(ShapeError, AttributeError):
    """An AttributeError too, as scikit-learn's is, so that `hasattr` finds no fitted attribute."""


class Parameterized:
    """The parameters are the keywords of `__init__`, which only stores them."""

    _estimator_kind: ClassVar[str]

    @classmethod
    def _defaults(cls) -> dict[str, Any]:
        return {name: own.default for name, own in inspect.signature(cls).parameters.items()}

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """The parameters by name, as they were given."""
        return {name: getattr(self, name) for name in self._defaults()}

    def set_params(self, **params: Any) -> Self:
        """Set parameters for the next `fit`, which checks their values."""
        known = list(self._defaults())
        for name in params:
            if name not in known:
                close = difflib.get_close_matches(name, known, 1)
                hint = f"did you mean {close[0]!r}?" if close else f"it has {', '.join(known)}"
                raise ShapeError(f"{type(self).__name__} has no parameter {name!r}; {hint}")
        vars(self).update(params)
        return self

    def __repr__(self) -> str:
        defaults = self._defaults()
        changed = [
            f"{name}={value!r}"
            for name, value in self.get_params().items()
            if repr(value) != repr(defaults[name])
        ]
        return f"{type(self).__name__}({', '.join(changed)})"

    def __sklearn_tags__(self) -> Any:
        from sklearn.utils import ClassifierTags, InputTags, RegressorTags, Tags, TargetTags

        kind = self._estimator_kind
        return Tags(
            estimator_type=kind,
            target_tags=TargetTags(required=True),
            classifier_tags=ClassifierTags() if kind == "classifier" else None,
            regressor_tags=RegressorTags() if kind == "regressor" else None,
            input_tags=InputTags(allow_nan=True, categorical=True),
        )
