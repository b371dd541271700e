"""Our accountant, against Google's dp-accounting."""

import itertools
import logging

import dp_accounting as dp
import pytest
from scipy import stats

import glovebox as gb
from glovebox.enclave.dp import accountant

RUNS = [(1.0, 1), (1.0, 30), (0.2, 50), (512 / 32561, 640), (0.01, 10_000), (1e-4, 20_000)]


def theirs(other, noise, rate, steps, deltas):
    other.compose(dp.PoissonSampledDpEvent(rate, dp.GaussianDpEvent(noise)), steps)
    return [other.get_epsilon(delta) for delta in deltas]


@pytest.mark.parametrize(("noise", "run"), list(itertools.product([0.6, 1, 1.8, 5, 30], RUNS)))
def test_epsilon_is_above_the_pld_accountants_and_near_the_rdp_accountants(noise, run, caplog):
    caplog.set_level(logging.ERROR)
    deltas = (1e-5, 1e-8)
    ours = [accountant.epsilon(noise, *run, delta) for delta in deltas]
    assert ours == pytest.approx(theirs(dp.rdp.RdpAccountant(), noise, *run, deltas), rel=0.05)
    # A coarser grid only raises the PLD accountant's figure.
    exact = dp.pld.PLDAccountant(value_discretization_interval=min(ours) / 3000)
    assert all(a >= b for a, b in zip(ours, theirs(exact, noise, *run, deltas), strict=True))


@pytest.mark.parametrize("target", [0.01, 0.3, 1, 8, 40])
@pytest.mark.parametrize("run", RUNS[1:5])
def test_calibration_gives_just_enough_noise(target, run):
    noise = accountant.calibrate(target, *run, 1e-5)
    assert (
        accountant.epsilon(noise, *run, 1e-5)
        <= target
        < accountant.epsilon(noise / 1.002, *run, 1e-5)
    )


def test_an_epsilon_out_of_reach_is_refused():
    with pytest.raises(gb.PolicyError, match=r"Ask for an epsilon above 0\.0035"):
        accountant.calibrate(0.001, 0.1, 100, 1e-5)


def test_the_end_of_the_noise_counts_against_delta():
    """Ideal noise of 0.2 would do here, but a row would take 1 sum in 300,000 out of its reach."""
    noise = accountant.calibrate(50.0, 1.0, 1, 1e-8)
    assert stats.norm.sf(9.4 - 1 / noise) < 1e-8


@pytest.mark.parametrize("rows", [1, 2, 30, 32_561, 10**9])
@pytest.mark.parametrize("run", [*RUNS, (1e-12, 10**9), (0.999, 5)])
@pytest.mark.parametrize("delta", [0.9, 1e-5, 1e-15])
def test_overflows_take_a_hundredth_of_delta_and_no_slot_is_spare(rows, run, delta):
    (rate, steps), size = run, accountant.capacity(rows, *run, delta)

    def chance(size):
        return steps * stats.binom.sf(size - 1, rows - 1, rate)

    assert 0 < size <= rows
    assert chance(size) <= delta / 100 < chance(size - 1 - size // 100_000) * 1.2


def test_the_noise_is_calibrated_to_the_rest_of_delta():
    """With every row in the one batch, the accountants have the same formula and best order."""
    (exact,) = theirs(dp.rdp.RdpAccountant(range(2, 64)), 5, 1.0, 1, [0.99e-5])
    assert accountant.epsilon(5, 1.0, 1, 1e-5) == pytest.approx(exact, rel=1e-6)


@pytest.mark.parametrize(
    ("rows", "rate", "steps", "target"), [(32_561, 512 / 32_561, 640, 1), (200, 0.05, 50, 8)]
)
def test_a_run_with_cut_batches_spends_no_more_than_it_asks_for(rows, rate, steps, target):
    size = accountant.capacity(rows, rate, steps, 1e-5)
    noise = accountant.calibrate(target, rate, steps, 1e-5)

    def spent(size):
        exact = dp.pld.PLDAccountant(value_discretization_interval=target / 500)
        exact.compose(dp.TruncatedSubsampledGaussianDpEvent(rows, rate, size, noise), steps)
        return exact.get_epsilon(1e-5)

    assert spent(size) <= target < spent(round(rows * rate))
