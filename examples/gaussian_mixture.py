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


def step(x: gb.Secret, shares: gb.Secret) -> tuple[gb.Secret, gb.Secret]:
    """From each component's share of each row, [k, rows]: better shares, and the log-likelihood."""
    rows, width = x.shape
    sizes = shares.sum(1)
    offsets = x - (shares @ x / sizes[:, None])[:, None]
    covariances = (offsets.mT * shares[:, None]) @ offsets / sizes[:, None, None]
    logdet, precisions = gb.linalg.logdet_inverse(covariances + 1e-6 * np.eye(width))
    distances = gb.sum((offsets @ precisions) * offsets, 2)
    constant = gb.log(sizes / rows) - (logdet + width * math.log(2 * math.pi)) / 2
    joint = constant[:, None] - distances / 2
    log_shares = gb.nn.log_softmax(joint, 0)
    return gb.exp(log_shares), gb.mean(joint[0] - log_shares[0])


def main() -> float:
    with tempfile.TemporaryDirectory() as folder, gb.Enclave() as box:
        # The owner.
        key, sealed = Path(folder, "key"), Path(folder, "iris.sealed")
        gb.owner.keygen(key)
        gb.owner.seal({"sizes": load_iris().data}, key, sealed)

        # The host starts from thirds by petal length, without learning which rows those are.
        x = box.load(sealed, key=key)["sizes"]
        thirds = gb.argsort(gb.argsort(x[:, 2])) * 3 // len(x)
        shares = gb.one_hot(thirds, 3, axis=0, dtype="float64")
        for _ in range(50):
            shares, likelihood = step(x, shares)
            shares = box.compute(gb.stop_gradient(shares))
        weights, mean_likelihood = box.decrypt([shares.mean(1), likelihood])
    print(f"Weights {weights.round(3)}; mean log-likelihood {mean_likelihood:.4f}")
    return float(mean_likelihood)


if __name__ == "__main__":
    main()
