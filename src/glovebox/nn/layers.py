"""Normalisation, lookups and randomness."""

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any, ParamSpec

from glovebox.core.function import function
from glovebox.core.registry import opaque
from glovebox.core.secret import Secret, as_secret
from glovebox.core.types import FLOAT32, Shape, broadcast_shapes, require
from glovebox.ops import reduce
from glovebox.ops.axes import Axes, as_ints
from glovebox.ops.codes import check_lookup
from glovebox.ops.elementwise import log, sqrt, square
from glovebox.ops.operands import convert, floating, is_weak, promote
from glovebox.ops.random import draw_seed
from glovebox.primitives.index import gather
from glovebox.primitives.random import Normal, Uniform
from glovebox.primitives.select import mask

P = ParamSpec("P")


def _random(body: Callable[P, Secret]) -> Callable[P, Secret]:
    """A function whose `seed` is fixed when it is called, even if its shapes are still pending."""
    recorded, signature = function(body), inspect.signature(body)

    @functools.wraps(body)
    def seeded(*args: P.args, **kwargs: P.kwargs) -> Secret:
        kwargs.pop("name", None)
        given = signature.bind(*args, **kwargs)
        given.arguments["seed"] = draw_seed(given.arguments.get("seed"))
        return recorded(*given.args, **given.kwargs)

    return opaque(seeded)


def _completed(shape: Any, like: Shape) -> Shape:
    """`shape`, with each None taken from `like`. They are aligned at their last axes."""
    shape = [shape] if isinstance(shape, int) else shape
    known = dict(enumerate(like, len(shape) - len(like)))
    sizes = [known.get(axis) if size is None else size for axis, size in enumerate(shape)]
    return as_ints(sizes, "a size")


@function
def moments(x: Any, axes: Axes, *, keepdims: bool = False) -> tuple[Secret, Secret]:
    """The mean and the variance along `axes`."""
    return reduce.mean(x, axes, keepdims=keepdims), reduce.var(x, axes, keepdims=keepdims)


@function
def batch_normalization(
    x: Any, mean: Any, variance: Any, offset: Any, scale: Any, variance_epsilon: float
) -> Secret:
    """scale * (x - mean) / sqrt(variance + variance_epsilon) + offset. Those two may be None."""
    values, centre, spread = map(floating, promote(x, mean, variance))
    normal = (values - centre) * ((1 if scale is None else scale) / sqrt(spread + variance_epsilon))
    return normal if offset is None else normal + offset


@function
def embedding_lookup(params: Any, ids: Any) -> Secret:
    """Rows of `params`. Both may be secret. An id outside [0, rows) gives zeros."""
    if isinstance(params, list | tuple) and params and len(getattr(params[0], "shape", ())) > 1:
        require(
            len(params) == 1, "a table in shards is not supported; join them in their ids' order"
        )
        (params,) = params
    table, rows = as_secret(params), as_secret(ids)
    found = gather(table, rows)
    check_lookup(rows, len(table))
    return found


@_random
def dropout(x: Any, rate: Any, noise_shape: Any = None, seed: Any = None) -> Secret:
    """Zero each element with probability `rate`, and scale the others by 1 / (1 - rate)."""
    values = floating(x)
    require(isinstance(rate, Secret) or 0 <= rate < 1, "rate must be at least 0 and less than 1")
    shape = values.shape if noise_shape is None else _completed(noise_shape, values.shape)
    require(
        broadcast_shapes(values.shape, shape) == values.shape, "noise_shape must broadcast to x"
    )
    chance = convert(rate, values.dtype)
    return mask(values / (1 - chance), Uniform(shape, values.dtype.name)(seed) >= chance)


@_random
def random_normal(
    shape: Any = None, mean: Any = 0.0, stddev: Any = 1.0, dtype: Any = None, seed: Any = None
) -> Secret:
    """mean + stddev * noise, so both get gradients. By default, in their shape and dtype.

    The host knows the seed, and so the noise: it hides nothing.
    """
    centre, spread = map(floating, promote(mean, stddev))
    if dtype is not None or (is_weak(mean) and is_weak(stddev)):
        centre, spread = (x.astype(FLOAT32 if dtype is None else dtype) for x in (centre, spread))
    common = broadcast_shapes(centre.shape, spread.shape)
    sizes = common if shape is None else _completed(shape, common)
    require(broadcast_shapes(sizes, common) == sizes, f"mean and stddev must broadcast to {sizes}")
    noise: Secret = Normal(sizes, centre.dtype.name)(seed)
    return centre + spread * noise


@function
def normal_log_prob(x: Any, mean: Any = 0.0, stddev: Any = 1.0) -> Secret:
    """The logarithm of the normal density at each element."""
    values, centre, spread = map(floating, promote(x, mean, stddev))
    return -0.5 * square((values - centre) / spread) - log(spread) - 0.5 * math.log(2 * math.pi)
