"""The distributions of batches and of noise. A fixed key keeps these tests from failing by luck."""

import numpy as np
import planning
import pytest
from scipy import stats

from glovebox.core.expr import placeholder
from glovebox.core.types import TensorType
from glovebox.enclave.dp import noise, numpy_noise, programs, sampling
from glovebox.enclave.randomness import Generator
from glovebox.enclave.stopping import Stop


@pytest.fixture
def fixed_key(monkeypatch):
    for module in noise, sampling:
        monkeypatch.setattr(module, "Generator", lambda: Generator(bytes(range(32))))


@pytest.fixture
def source(fixed_key):
    return noise.NoiseSource(50_000)


def batches(rows, rate, steps, slots, guarded=True):
    return sampling.Sampler(rows, rate, steps, slots, guarded).draw(Stop())


def test_each_run_has_numbers_of_its_own():
    assert not np.intersect1d(*(noise.NoiseSource(1).normal(100) for _ in range(2))).size
    first, second = (batches(1000, 0.5, 1, 600)[0] for _ in range(2))
    assert set(first) != set(second)


def test_noise_is_normal_out_to_its_tails_and_never_used_twice(source):
    z = np.concatenate([source.normal(count) for count in (1, 7, 100_000, 3, 3_000_000)])
    assert stats.kstest(z, "norm").pvalue > 0.01
    assert stats.binomtest((abs(z) > 4).sum(), len(z), 2 * stats.norm.sf(4)).pvalue > 0.01
    assert len(np.unique(z)) == len(z)


@pytest.mark.parametrize("target", planning.TARGETS.values(), ids=planning.TARGETS)
def test_the_native_normal_values_are_numpys_to_the_last_places(target):
    words = Generator(bytes(32)).integers(200_006, "u8")
    words[:64] >>= np.arange(64, dtype="u8")
    words[64:66] = 0, 2**64 - 1
    ours, theirs = np.empty((2, len(words)))
    target.normal(words, ours)
    numpy_noise.box_muller(words, theirs)
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-14)
    assert np.hypot(*ours[64 :: len(words) // 2]) > 9.4


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_uniform_values(source, dtype):
    words = source.words(200_000, np.dtype(dtype).itemsize)
    given = placeholder(TensorType(words.shape, words.dtype))
    step = programs.PlannedStep([programs.uniform(given, np.dtype(dtype))], [], [given], 1)
    (u,) = step.begin(Stop(), [words]).outputs
    assert (u.dtype, u.min() >= 0, u.max() < 1) == (dtype, True, True)
    assert stats.kstest(u, "uniform").pvalue > 0.01


def test_the_bits_of_a_noisy_sum_show_nothing_of_the_sum(source):
    """Neighbouring sums reach the same set of floats, which naive noise fails to do."""

    def shared(add_noise):
        a, b = (add_noise(np.full(50_000, total)).view("i8") for total in (-1e-3, 0.7123))
        return np.isin(b, a).mean(), np.isin(a, b).mean()

    assert min(shared(lambda sums: source.add_noise(sums, 3.3))) > 0.999
    assert max(shared(lambda sums: sums + 3.3 * source.normal(len(sums)))) < 0.001


@pytest.mark.parametrize("total", [0.0, 0.03, -1e9])
def test_rounding_keeps_the_mean_and_the_deviation(fixed_key, total):
    added = noise.NoiseSource(2_000_000).add_noise(np.full(2_000_000, total), 2.0) - total
    assert (added.mean(), added.std()) == pytest.approx((0, 2), abs=0.004)


@pytest.mark.parametrize(("rows", "rate", "room"), [(4, 0.01, 4), (30, 0.5, 32), (500, 0.02, 36)])
def test_rows_are_sampled_independently_and_put_in_random_places(fixed_key, rows, rate, room):
    drawn = batches(rows, rate, 10_000, room)
    taken = np.array([np.bincount(places[places >= 0], minlength=rows) for places in drawn])
    assert taken.max() == 1
    assert stats.binomtest(taken.sum(), taken.size, rate).pvalue > 0.001
    assert stats.chisquare(taken.sum(0)).pvalue > 0.001
    assert taken.sum(1).var() == pytest.approx(rows * rate * (1 - rate), rel=0.15)
    firsts = np.concatenate([np.flatnonzero(places == 0) for places in drawn])
    assert stats.chisquare(np.bincount(firsts, minlength=room)).pvalue > 0.001


def test_a_rate_of_one_takes_every_row(fixed_key):
    assert sorted(batches(5, 1.0, 1, 6)[0]) == [-1, 0, 1, 2, 3, 4]


def test_the_least_rate_takes_none(fixed_key):
    assert (batches(10**6, 1e-12, 100, 5000) == -1).all()


def test_a_batch_is_cut_only_if_it_overflows(fixed_key):
    sizes = np.bincount((batches(30, 0.2, 20_000, 8) >= 0).sum(1))
    chances = [*stats.binom.pmf(range(8), 30, 0.2), stats.binom.sf(7, 30, 0.2)]
    assert stats.chisquare(sizes, 20_000 * np.array(chances)).pvalue > 0.001


def test_every_grant_gets_the_same_batches_from_one_key(fixed_key):
    np.testing.assert_array_equal(batches(900, 0.1, 50, 160), batches(900, 0.1, 50, 160, False))
