"""What a case of op_cases.py draws its shapes and values from, and what it gives back."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from glovebox.core import tree
from glovebox.core.lower import lower
from glovebox.core.program import check
from glovebox.core.secret import placeholder
from glovebox.core.types import TensorType


class Call(NamedTuple):
    """Three functions of `inputs`. Without NumPy's, TensorFlow's gives the expected value too."""

    inputs: list
    ours: Callable
    numpy: Callable | None
    tensorflow: Callable | None


class Draw:
    """Hypothesis picks shapes and options. Values are random, so they meet no kink or tie."""

    def __init__(self, data, dtype):
        self._draw, self.dtype = data.draw, dtype
        self.random = np.random.default_rng(data.draw(st.integers(0, 999)))

    def __call__(self, strategy):
        return self._draw(strategy)

    def among(self, *options):
        return self(st.sampled_from(options))

    def between(self, low, high):
        return self(st.integers(low, high))

    def shape(self, min_dims=0, max_dims=3, min_side=0):
        sides = st.sampled_from([side for side in (3, 2, 1, 4, 0) if side >= min_side])
        return tuple(self(st.lists(sides, min_size=min_dims, max_size=max_dims)))

    def shapes(self, count):
        base = self.shape()
        options = {"base_shape": base, "max_dims": 3, "min_side": 1 if all(base) else 0}
        return self(hnp.mutually_broadcastable_shapes(num_shapes=count, **options)).input_shapes

    def axis(self, rank):
        return self.between(-rank, rank - 1)

    def axes(self, rank):
        return self(hnp.valid_tuple_axes(rank) | st.none() if rank else st.none())

    def floats(self, shape, low=-3, high=3):
        return np.asarray(self.random.uniform(low, high, shape), self.dtype)

    def ints(self, shape, low, high):
        return np.asarray(self.random.integers(low, high, shape), self.among("int32", "int64"))

    def flags(self, shape):
        return np.asarray(self.random.random(shape) < 0.5)


class LargeDraw(Draw):
    """Its first shape has about m * n elements. Later ones stay small, as sizes may multiply."""

    def __init__(self, data, dtype, m, n):
        super().__init__(data, dtype)
        self._large = [(m, n), (m * n,), (m // 2, 2, n), (2, m // 2, n // 3, 3)]

    def shape(self, min_dims=0, max_dims=3, min_side=0):
        large, self._large = self._large, []
        fitting = [shape for shape in large if min_dims <= len(shape) <= max_dims]
        if fitting:
            return self.among(*fitting)
        return super().shape(min_dims, max_dims, max(min_side, 1))

    def shapes(self, count):
        base = self.shape(1)
        return [base, *(self.among(base, base[-1:], (*base[:-1], 1)) for _ in range(count - 1))]


def uses_of(name, call):
    """Each use of an op in a call, with the types of its inputs."""
    inputs = [placeholder(TensorType(x.shape, x.dtype)) for x in call.inputs]
    program, _ = lower(tree.leaves(call.ours(*inputs)), inputs)
    types = check(program)
    return [(op, [types[a] for a in args]) for op, args in program.instructions if op.name == name]
