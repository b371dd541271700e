"""Means and variances that lose no precision to a large mean, and add up over chunks of rows."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from glovebox.client.runtime import Runtime
from glovebox.core.secret import Secret
from glovebox.core.types import FLOAT64
from glovebox.ops.elementwise import maximum
from glovebox.ops.select import where
from glovebox.ops.shape import stack
from glovebox.rows.aggregate import Aggregate, aggregate

# The sums of several float64 columns within each group of rows.
Sums = Callable[..., list[Secret]]


class GroupMoments(NamedTuple):
    """For each group: how many values it has, their mean or 0, and their squared deviations."""

    size: Secret
    mean: Secret
    squares: Secret

    def merged(self, other: "GroupMoments") -> "GroupMoments":
        size, shift = self.size + other.size, other.mean - self.mean
        step = shift * (other.size / maximum(size, 1))
        squares = self.squares + other.squares + self.size * step * shift
        return GroupMoments(size, self.mean + step, squares)


def moments_of(
    values: Secret, present: Secret, sums: Sums, spread: Callable[[Secret], Secret] = lambda x: x
) -> GroupMoments:
    """The moments of the `present` values. `spread` gives each row its group's value of a sum.

    The deviations' own sum corrects for the mean's rounding, so equal values have no variance.
    """
    values = values.astype(FLOAT64)
    size, total = sums(present.astype(FLOAT64), where(present, values, 0))
    rough = total / maximum(size, 1)
    deviations = where(present, values - spread(rough), 0)
    drift, squares = sums(deviations, deviations * deviations)
    error = drift / maximum(size, 1)
    # Beside an infinity the error is NaN, and the rough mean is right.
    mean = where(error == error, rough + error, rough)
    return GroupMoments(size, mean, maximum(squares - drift * error, 0))


def mean_and_variance(runtime: Runtime, x: Secret, axes: tuple[int, ...]) -> tuple[Secret, Secret]:
    """Over `axes`, in float64. A NaN is a gap, and both are NaN where there are only gaps."""

    def partial(rows: Secret) -> GroupMoments:
        return moments_of(rows, rows == rows, lambda *xs: [x.sum(axes, keepdims=True) for x in xs])

    def finish(total: GroupMoments) -> Secret:
        return stack([where(total.size > 0, total.mean, np.nan), total.squares / total.size])

    if 0 in axes:
        (both,) = aggregate(runtime, [Aggregate([x], partial, GroupMoments.merged, finish)])
    else:
        both = finish(partial(x))
    return both[0].squeeze(axes), both[1].squeeze(axes)
