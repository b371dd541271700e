"""Random programs, of every op in the registry."""

import functools

import numpy as np
from kernel_cases import calls, ordinary, wild

import glovebox as gb
from glovebox.core.autodiff import full
from glovebox.core.lower import encode, lower
from glovebox.core.op import OPS
from glovebox.core.secret import constant
from glovebox.core.types import INT64, TensorType
from glovebox.primitives.index import Gather, scatter_add
from glovebox.primitives.select import Cast
from glovebox.primitives.shape import Reshape

# As `calls` takes them. The last ones reach other kernels, and workers.
_SIZES = [(6, 15, (((), 2, 1),)), (6, 15, (((3,), 4, 2),)), (12, 20, (((2,), 9, 3),))] * 3 + [
    (36, 45, (((), 48, 2),)),
    (66, 70, (((), 129, 1),)),
]
_calls = functools.cache(calls)


def shaped(dice, x, type):
    """A value of `type`, made of the elements of `x`."""
    if x._node.type == type:
        return x
    if not x.size:
        x = x.sum()
    flipped = len(type.shape) > 1 and dice.random() < 0.2
    places = (np.arange(type.size) + dice.randrange(x.size)) % x.size
    places = constant(places.reshape(type.shape[:: -1 if flipped else 1]))
    taken = Gather()(Reshape((x.size,))(x), places)
    taken = gb.transpose(taken) if flipped else taken
    return taken if x.dtype == type.dtype else Cast(type.dtype.name)(taken)


def plain(dice, type):
    return _plain(type, dice.randrange(12))


@functools.lru_cache(1024)
def _plain(type, seed):
    return np.asarray((ordinary if seed % 3 else wild)(type, np.random.default_rng(seed)))


def grow(dice, values, count, small=False):
    """`values`, and after them the results of `count` ops on any that came before."""
    values = list(values)
    for _ in range(count):
        size = dice.choice(_SIZES[: 2 if small else None])
        op, types, _ = dice.choice(_calls(dice.choice(sorted(OPS)), *size))
        operands = [
            constant(plain(dice, type))
            if place and dice.random() < 0.3
            else shaped(dice, dice.choice([values[-1], dice.choice(values)]), type)
            for place, type in enumerate(types[:3])
        ]
        # A concatenation has many operands, all alike.
        rest = [shaped(dice, operands[-1], type) for type in types[3:]]
        values.append(op(*operands, *rest))
    return values


def layer_gradient(dice, weights, values):
    """For 4 x 4 `weights`, in one of the forms that the enclave clips without building them."""

    def some(*shape, dtype=weights.dtype):
        return shaped(dice, dice.choice(values), TensorType(shape, dtype))

    terms, ids = dice.choice([1, 1, 2, 2, 3]), some(2, dtype=INT64)
    if dice.random() < 0.35:
        return scatter_add(full(weights._node.type, 0), ids, Gather()(weights, ids) * some(2, 4))
    product = gb.matmul(some(4, terms), gb.matmul(some(terms, 4), weights))
    return dice.choice([product, gb.transpose(product)])


def encoded(outputs, inputs, failing=False):
    """The program as it is sent, and its constants. If `failing`, `erf` is an op that fails."""
    program, sources = lower(outputs, inputs)
    define = encode(program)
    for instruction in define[1]:
        if failing and instruction[0] == "erf":
            instruction[0] = "fail"
    return define, sources[len(inputs) :]
