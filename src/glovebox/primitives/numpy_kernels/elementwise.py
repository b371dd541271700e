"""Activations, powers, selects and casts."""

import numpy as np

from glovebox.core.types import Array
from glovebox.primitives.activations import Relu, Sigmoid, Softplus
from glovebox.primitives.elementwise import Ufunc, power
from glovebox.primitives.numpy_kernels.binding import kernel_of, temporaries
from glovebox.primitives.numpy_kernels.bits import bits
from glovebox.primitives.select import Bitcast, Cast, Mask, Where
from glovebox.primitives.tiles import tiles


@kernel_of(Relu, in_place=(0,))
def relu(op: Relu, x: Array, out: Array) -> None:
    np.maximum(x, 0, out=out)


@kernel_of(Sigmoid, in_place=(0,))
def sigmoid(op: Sigmoid, x: Array, out: Array) -> None:
    np.multiply(x, -1, out=out)
    np.exp(out, out=out)
    out += 1
    np.reciprocal(out, out=out)


@kernel_of(Softplus, scratch=temporaries(3))
def softplus(op: Softplus, x: Array, out: Array) -> None:
    for tile in tiles(out.shape):
        np.add(np.maximum(x[tile], 0), np.log1p(np.exp(-np.abs(x[tile]))), out=out[tile])


@kernel_of(type(power), scratch=temporaries(3))
def total_power(op: Ufunc, a: Array, b: Array, out: Array) -> None:
    if out.dtype.kind == "f":
        np.power(a, b, out=out)
        return
    a, b = np.broadcast_to(a, out.shape), np.broadcast_to(b, out.shape)
    for tile in tiles(out.shape):
        base, exponent, result = a[tile], b[tile], out[tile]
        # NumPy raises on a negative integer exponent, which would tell the host of one.
        np.power(base, np.where(exponent < 0, exponent & 1, exponent), out=result)
        result *= (exponent >= 0) | (base == 1) | (base == -1)


@kernel_of(Mask, in_place=(0,))
def mask(op: Mask, x: Array, keep: Array, out: Array) -> None:
    np.multiply(bits(x), keep, out=bits(out))


@kernel_of(Where)
def where(op: Where, condition: Array, a: Array, b: Array, out: Array) -> None:
    result = bits(out)
    np.bitwise_xor(bits(a), bits(b), out=result)
    result *= condition
    result ^= bits(b)


@kernel_of(Cast)
def cast(op: Cast, x: Array, out: Array) -> None:
    np.copyto(out, x, casting="unsafe")
    if x.dtype.kind == "f" and out.dtype.kind == "i":
        # What the processor gives for these differs from one architecture to the next.
        limits = np.iinfo(out.dtype)
        for tile in tiles(out.shape):
            values, result = x[tile], out[tile]
            np.copyto(result, limits.max, where=values >= -float(limits.min))
            np.copyto(result, limits.min, where=values <= float(limits.min))
            np.copyto(result, 0, where=np.isnan(values))


@kernel_of(Bitcast)
def bitcast(op: Bitcast, x: Array, out: Array) -> None:
    bits(out)[...] = bits(x)
