"""From a histogram's noisy sums to a Newton step for each of its cells.

The steps get a Gaussian prior, whose size is estimated from the histogram itself. So a column that
says nothing beyond the noise gets steps near 0, and one that says much gets its full steps.
"""

from typing import NamedTuple

import numpy as np

from glovebox.core.types import Array
from glovebox.trees.bins import GAP

# The variances that the prior may have.
_PRIOR_SIZES = 4.0 ** np.arange(-9, 2)
# Parts of the prior's variance: what all bins share, and what a number's bin has alone.
_SHARED, _OWN = 0.25, 0.15
# Bins of a number that are this part of all its bins apart have a correlation of 1 / e.
_REACH = 0.5


class NoisyHistogram(NamedTuple):
    """Sums [nodes, bins, outputs] for one column, and the deviation of the noise in each."""

    residuals: Array  # The negative gradients.
    hessians: Array
    residual_deviation: float
    hessian_deviation: float


def smoothed_steps(found: NoisyHistogram, is_ordered: bool, dispersion: float) -> Array:
    """[nodes, bins, outputs]: the posterior mean of each step.

    Without any noise, a sum of residuals has a variance of about `dispersion` times its hessian.
    """
    residuals, hessians = (np.moveaxis(sums, 1, -1) for sums in found[:2])
    # A hessian that noise has made too small would make its step too long.
    hessians = np.maximum(hessians, 0) + found.hessian_deviation
    errors = np.sqrt(found.residual_deviation**2 + dispersion * hessians) / hessians
    prior = _prior(residuals.shape[-1], is_ordered)
    # Along these axes, the steps and their errors are all independent, and the errors are 1.
    spreads, axes = np.linalg.eigh(prior / errors[..., :, None] / errors[..., None, :])
    observed = np.einsum("...ba,...b->...a", axes, residuals / hessians / errors)
    signals = np.multiply.outer(_PRIOR_SIZES, np.maximum(spreads, 0))
    misfits = (np.log1p(signals) + observed**2 / (1 + signals)).sum(axis=(1, 2, 3)) / 2
    kept = np.average(signals / (1 + signals), axis=0, weights=np.exp(misfits.min() - misfits))
    steps = np.einsum("...ba,...a->...b", axes, kept * observed) * errors
    return np.asarray(np.moveaxis(steps, -1, 1))


def _prior(bins: int, is_ordered: bool) -> Array:
    """The steps' covariance. Neighbouring bins of a number are alike, but its gaps stand apart."""
    if not is_ordered:
        return np.eye(bins) + _SHARED
    places = np.arange(bins) / bins
    alike = np.exp(-abs(places[:, None] - places) / _REACH)
    alike[GAP], alike[:, GAP], alike[GAP, GAP] = 0, 0, 1
    return np.asarray(alike + _OWN * np.eye(bins) + _SHARED)
