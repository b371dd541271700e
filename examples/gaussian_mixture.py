"""Fits a Gaussian mixture to a sealed table by expectation-maximisation.

The data is Fisher's iris flowers, which scikit-learn ships. Each step needs every component's
log-determinant and inverse, and gets both from one call.
"""

import math
import tempfile
from pathlib import Path

import numpy as np
from sklearn.datasets import load_iris

import glovebox as gb


def step(x: gb.Secret, responsibilities: gb.Secret) -> tuple[gb.Secret, gb.Secret]:
    """One EM step. Gives the new responsibilities, [components, rows], and the log-likelihood."""
    rows, width = x.shape
    sizes = responsibilities.sum(1)
    offsets = x - (responsibilities @ x / sizes[:, None])[:, None]
    covariances = (offsets.mT * responsibilities[:, None]) @ offsets / sizes[:, None, None]
    logdet, precisions = gb.linalg.logdet_inverse(covariances + 1e-6 * np.eye(width))
    distances = gb.sum((offsets @ precisions) * offsets, 2)
    constant = gb.log(sizes / rows) - (logdet + width * math.log(2 * math.pi)) / 2
    joint = constant[:, None] - distances / 2
    log_posterior = gb.nn.log_softmax(joint, 0)
    return gb.exp(log_posterior), gb.mean(joint[0] - log_posterior[0])


def main() -> float:
    with tempfile.TemporaryDirectory() as folder, gb.Enclave() as box:
        # The owner.
        key, sealed = Path(folder, "key"), Path(folder, "iris.sealed")
        gb.owner.keygen(key)
        gb.owner.seal({"sizes": load_iris().data}, key, sealed)

        # The analyst starts from thirds by petal length, without learning which rows those are.
        x = box.load(sealed, key=key)["sizes"]
        thirds = gb.argsort(gb.argsort(x[:, 2])) * 3 // len(x)
        responsibilities = gb.one_hot(thirds, 3, axis=0, dtype="float64")
        for _ in range(50):
            responsibilities, likelihood = step(x, responsibilities)
            responsibilities = box.compute(gb.stop_gradient(responsibilities))
        weights, mean_likelihood = box.decrypt([responsibilities.mean(1), likelihood])
    print(f"Weights {weights.round(3)}; mean log-likelihood {mean_likelihood:.4f}")
    return float(mean_likelihood)


if __name__ == "__main__":
    main()
