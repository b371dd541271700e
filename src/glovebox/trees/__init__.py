"""Boosted trees on sealed tables, with scikit-learn's conventions. See docs/trees.md."""

from glovebox.trees.estimators import BoostingClassifier, BoostingRegressor

__all__ = ["BoostingClassifier", "BoostingRegressor"]
