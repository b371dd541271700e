"""The noise of a call's measurements, against Google's dp-accounting."""

import math

import dp_accounting as dp
import numpy as np
import pytest

import glovebox as gb
from glovebox.core import gaussian_dp
from glovebox.training.measurements import deviation

SPLITS = [[1.0], [0.5, 0.3, 0.15, 0.05]]


@pytest.mark.parametrize("shares", SPLITS, ids=["whole", "in shares"])
@pytest.mark.parametrize("delta", [1e-3, 1e-6, 1e-10])
@pytest.mark.parametrize("epsilon", [0.01, 0.1, 1, 8])
def test_a_call_spends_at_most_its_epsilon_and_nearly_all_of_it(epsilon, delta, shares):
    # The grid's error is on the safe side, so it can only raise this accountant's figure.
    exact = dp.pld.PLDAccountant(value_discretization_interval=epsilon / 300)
    for share in shares:
        exact.compose(dp.GaussianDpEvent(deviation(gb.Privacy(epsilon, delta), share)))
    assert 0.995 * epsilon < exact.get_epsilon(delta) <= epsilon


@pytest.mark.parametrize("delta", [1e-15, 1e-5, 0.5])
@pytest.mark.parametrize("epsilon", [1e-5, 1, 50, 1e300])
def test_extreme_budgets_get_no_less_noise_than_ideal_noise_would_need(epsilon, delta):
    noise = gaussian_dp.noise_for(epsilon, delta)
    assert noise >= dp.get_sigma_gaussian(min(epsilon, 100), delta)
    assert math.exp(-((9.4 - 1 / noise) ** 2) / 2) < delta


def test_an_epsilon_out_of_reach_is_refused():
    with pytest.raises(gb.PolicyError, match="too small to measure"):
        gaussian_dp.noise_for(1e-9, 1e-12)


@pytest.mark.parametrize("noise", [0.2, 0.5, 4, 1e3])
def test_the_tails_cover_a_row_however_it_is_spread(noise):
    """A pair of noise values ends at a radius of 9.4, and a shift can take its rim past that."""
    pairs = np.unique(np.geomspace(1, 1e9, 200).round())
    shifts = 1 / noise / np.sqrt(pairs)
    rims = pairs * math.exp(-(9.4**2) / 2) * np.expm1(9.4 * shifts - shifts**2 / 2)
    small = [gaussian_dp.small_tails(noise, count) for count in pairs]
    assert (rims <= np.add(small, math.exp(-((9.4 - 1 / noise) ** 2) / 2))).all()
