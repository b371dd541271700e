"""The distributions of batches and of noise. A fixed key keeps these tests from failing by luck."""

import itertools

import numpy as np
import planning
import pytest
from scipy import stats

from glovebox.enclave.dp import noise, sampling
from glovebox.enclave.randomness import Generator


@pytest.fixture
def fixed_key(monkeypatch):
    for module in noise, sampling:
        monkeypatch.setattr(module, "Generator", lambda: Generator(bytes(range(32))))


@pytest.fixture
def source(fixed_key):
    return noise.NoiseSource()


def test_each_run_has_numbers_of_its_own():
    assert not np.intersect1d(noise.NoiseSource().normal(100), noise.NoiseSource().normal(100)).size
    first, second = (next(sampling.batches(1000, 0.5, 600)) for _ in range(2))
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
    noise.box_muller(words, theirs)
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-14)
    assert np.hypot(*ours[64 :: len(words) // 2]) > 9.4


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_uniform_values(source, dtype):
    u = source.uniform(200_000, np.dtype(dtype))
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
def test_rounding_keeps_the_mean_and_the_deviation(source, total):
    added = source.add_noise(np.full(2_000_000, total), 2.0) - total
    assert (added.mean(), added.std()) == pytest.approx((0, 2), abs=0.004)


@pytest.mark.parametrize(("rows", "rate", "room"), [(4, 0.01, 4), (30, 0.5, 8), (500, 0.02, 30)])
def test_rows_are_sampled_independently_and_put_in_random_places(fixed_key, rows, rate, room):
    batches = list(itertools.islice(sampling.batches(rows, rate, room), 10_000))
    taken = np.array([np.bincount(places[places >= 0], minlength=rows) for places in batches])
    assert taken.max() == 1
    assert all(len(places) % room == 0 < len(places) for places in batches)
    assert stats.binomtest(taken.sum(), taken.size, rate).pvalue > 0.001
    assert stats.chisquare(taken.sum(0)).pvalue > 0.001
    assert taken.sum(1).var() == pytest.approx(rows * rate * (1 - rate), rel=0.15)
    firsts = np.concatenate([np.flatnonzero(places == 0) % room for places in batches])
    assert stats.chisquare(np.bincount(firsts, minlength=room)).pvalue > 0.001


def test_a_rate_of_one_takes_every_row(fixed_key):
    assert sorted(next(sampling.batches(5, 1.0, 6))) == [-1, 0, 1, 2, 3, 4]
