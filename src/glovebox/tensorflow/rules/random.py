"""Rules for random numbers. From a seed they are the numbers that TensorFlow draws on a CPU."""

import math
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from glovebox.core.secret import Secret, as_secret, constant, with_gradient
from glovebox.core.types import DTYPES, FLOAT64, INT64
from glovebox.errors import UnsupportedError
from glovebox.ops import elementwise as e
from glovebox.ops.select import where
from glovebox.ops.shape import broadcast_to, stack, stop_gradient
from glovebox.primitives.index import gather
from glovebox.primitives.numpy_kernels.random import KEY_STEPS, MULTIPLIERS, SEED_KEY
from glovebox.primitives.random import Normal, Uniform
from glovebox.tensorflow.rules.registry import RuleContext, rule, static

# TensorFlow's numbers for the Philox generator, and for leaving the choice to the device.
_PHILOX = (1, 3)
_WORD = 1 << 32
# The bits of a random word that a uniform float32 keeps: the lowest 23.
_FRACTION = 1 << 23
# TensorFlow sets aside this many counters for each gamma sample. All are drawn, hence the limit.
_GAMMA_COUNTERS, _MAX_GAMMAS = 256, 1 << 14
# Each try succeeds 19 times in 20 or more.
_GAMMA_TRIES = 7


@dataclass
class _Seed:
    """Stands for both the key and the counter, which a random op derives from the seed itself."""

    value: Secret


@rule("StatelessRandomGetKeyCounter")
def _key_and_counter(context: RuleContext, seed: Any) -> list[_Seed]:
    return [_Seed(as_secret(seed))] * 2


def _philox_seed(key: Any, algorithm: Any) -> Secret:
    if not isinstance(key, _Seed) or static(algorithm) not in _PHILOX:
        raise UnsupportedError("a generator other than Philox from a seed")
    return key.value


def _sample(context: RuleContext, shape: Any, seed: Secret) -> Secret:
    if context.dtype.name not in DTYPES or context.dtype.kind != "f":
        raise UnsupportedError(f"dtype {context.dtype.name}")
    kind = Normal if "Normal" in context.op.type else Uniform
    return kind(tuple(static(shape)), context.dtype.name)(seed)


@rule("StatelessRandomUniformV2", "StatelessRandomNormalV2")
def _stateless_random(context: RuleContext, shape: Any, key: Any, _: Any, algorithm: Any) -> Secret:
    return _sample(context, shape, _philox_seed(key, algorithm))


@rule("RandomUniform", "RandomStandardNormal")
def _stateful_random(context: RuleContext, shape: Any) -> Secret:
    return _sample(context, shape, context.variables.next_seed())


@rule("RandomUniformInt")
def _stateful_random_integers(context: RuleContext, shape: Any, low: Any, high: Any) -> Secret:
    fraction = Uniform(tuple(static(shape)), "float64")(context.variables.next_seed())
    span = as_secret(high).astype(FLOAT64) - low  # As integers, it may overflow.
    return e.minimum(e.floor(fraction * span).astype(INT64) + low, high - 1)


@rule("StatelessRandomUniformIntV2")
def _stateless_random_integers(
    context: RuleContext, shape: Any, key: Any, _: Any, algorithm: Any, low: Any, high: Any
) -> Secret:
    """The remainder of one random word, or of two for int64."""
    seed, count = _philox_seed(key, algorithm), math.prod(static(shape))
    known = isinstance(low, np.ndarray) and isinstance(high, np.ndarray)
    if known and not 0 < int(high) - int(low) <= 1 << 62:
        raise UnsupportedError("a range that is empty, or wider than 2**62")
    span = as_secret(high).astype(INT64) - low
    if context.dtype == INT64:
        lower, upper = _words(seed, 2 * count).reshape(count, 2).T
        # Halved first, since the two words together may not fit a signed integer.
        bits = (upper * (_WORD // 2) + lower // 2) % span * 2 + lower % 2
    else:
        bits = _words(seed, count)
    return e.add(bits % span, low).reshape(static(shape))


def _words(seed: Secret, count: int) -> Secret:
    """A seed's first 32-bit words. The enclave's own op gives only the low bits of each.

    Those bits are still taken from that op, so that a private run draws them anew for each row.
    """
    upper, lower = _halves(seed.astype(INT64))
    even, odd = _philox(lower[:, None], upper[:, None], constant(SEED_KEY[:, None], INT64))
    counters = np.arange(-(-count // 4))
    even, odd = _philox(
        stack([counters, broadcast_to(even[1], counters.shape)]),
        stack([np.zeros(1, INT64), odd[1]]),
        stack([even[0], odd[0]]),
    )
    words = stack([even, odd], -1).transpose(1, 0, 2).ravel()[:count]
    return (words & -_FRACTION) + (Uniform((count,), "float32")(seed) * _FRACTION).astype(INT64)


def _philox(even: Secret, odd: Secret, key: Secret) -> tuple[Secret, Secret]:
    """Philox-4x32-10 on words 0 and 2, and words 1 and 3, of each counter."""
    for _ in range(10):
        upper, lower = _halves((even * MULTIPLIERS.astype(INT64))[::-1])
        even, odd = upper ^ odd ^ key, lower
        key = (key + KEY_STEPS.astype(INT64)) & (_WORD - 1)
    return even, odd


def _halves(x: Secret) -> tuple[Secret, Secret]:
    return (x // _WORD) & (_WORD - 1), x & (_WORD - 1)


class _Draws:
    """Each gamma sample's own run of counters. One counter gives two numbers, the second first."""

    def __init__(self, seed: Secret, count: int) -> None:
        size = (count * _GAMMA_COUNTERS * 2,)
        self._numbers = {kind: kind(size, "float64")(seed) for kind in (Normal, Uniform)}
        self._next = constant(np.arange(count) * _GAMMA_COUNTERS * 2)
        # Where each distribution's spare number is, or -1.
        self._spare = dict.fromkeys(self._numbers, constant(np.full(count, -1)))

    def first_uniform(self) -> Secret:
        return self._numbers[Uniform][1 :: _GAMMA_COUNTERS * 2]

    def take(self, kind: type[Uniform], wanted: Secret) -> Secret:
        """A number for each sample. It is used up only where it is `wanted`."""
        spare = self._spare[kind]
        number = gather(self._numbers[kind], where(spare < 0, self._next + 1, spare))
        self._spare[kind] = where(wanted, where(spare < 0, self._next, -1), spare)
        self._next = where(wanted & (spare < 0), self._next + 2, self._next)
        return number


@rule("StatelessRandomGammaV3")
def _stateless_gamma(
    context: RuleContext, shape: Any, key: Any, _: Any, algorithm: Any, alpha: Any
) -> Secret:
    """Marsaglia and Tsang's rejection method, with a fixed number of tries."""
    count, alpha = math.prod(static(shape)), as_secret(alpha)
    if count > _MAX_GAMMAS:
        raise UnsupportedError(f"more than {_MAX_GAMMAS:,} samples at once")
    if not count:
        return constant(np.empty(static(shape)))
    draws, each = _Draws(_philox_seed(key, algorithm), count), count // alpha.size
    # The samples for one alpha are drawn one after another.
    alphas = broadcast_to(stop_gradient(alpha).astype(FLOAT64).reshape(-1, 1), (alpha.size, each))
    alphas = alphas.ravel()
    d = alphas + where(alphas < 1, 2 / 3, -1 / 3)
    sample, trying = d, constant(np.ones(count, bool))
    for _ in range(_GAMMA_TRIES):
        x = draws.take(Normal, trying)
        v = (1 + x / (3 * e.sqrt(d))) ** 3
        u = draws.take(Uniform, trying & (v > 0))
        accepted = trying & (v > 0) & (e.log(u) < x * x / 2 + d * (1 - v + e.log(v)))
        sample, trying = where(accepted, d * v, sample), trying & ~accepted
    boost = draws.take(Uniform, alphas < 1) ** (1 / alphas)
    sample = where(alphas < 1, sample * boost, sample)
    sample = where(alphas == 1, -e.log(1 - draws.first_uniform()), sample)
    samples = sample.reshape(alpha.size, each).T.reshape(static(shape))
    return with_gradient(samples, _no_gamma_gradient, (alpha,))


def _no_gamma_gradient(*_: Secret) -> NoReturn:
    raise UnsupportedError("the gradient of a gamma or beta sample (use keras.ops.stop_gradient)")
