"""Fits a linear regression with standard errors to a sealed table.

The data is the diabetes study of Efron, Hastie, Johnstone and Tibshirani, which scikit-learn ships.
"""

import tempfile
from pathlib import Path

import numpy as np
from sklearn.datasets import load_diabetes

import glovebox as gb

PREDICTORS = ["age", "sex", "bmi", "bp"]


def least_squares(x: gb.Secret, y: gb.Secret) -> tuple[gb.Secret, gb.Secret]:
    """The coefficients and their standard errors."""
    rows, width = x.shape
    gram = x.T @ x
    coefficients = gb.linalg.solve(gram, x.T @ y)
    variance = gb.sum((y - x @ coefficients) ** 2) / (rows - width)
    return coefficients, gb.sqrt(variance * gb.einsum("ii->i", gb.linalg.inv(gram)))


def main() -> tuple[np.ndarray, np.ndarray]:
    with tempfile.TemporaryDirectory() as folder, gb.Enclave() as box:
        # The owner.
        study, key, sealed = (
            load_diabetes(scaled=False),
            Path(folder, "key"),
            Path(folder, "sealed"),
        )
        columns = dict(zip(study.feature_names, study.data.T, strict=True))
        gb.owner.keygen(key)
        gb.owner.seal({**columns, "progression": study.target}, key, sealed)

        # The analyst.
        table = box.load(sealed, key=key)
        x = gb.concatenate([np.ones((len(table), 1)), table[PREDICTORS]], axis=1)
        coefficients, errors = box.decrypt(least_squares(x, table["progression"]))
    for name, value, error in zip(["intercept", *PREDICTORS], coefficients, errors, strict=True):
        print(f"{name:>10} {value:9.3f} ± {error:.3f}")
    return coefficients, errors


if __name__ == "__main__":
    main()
