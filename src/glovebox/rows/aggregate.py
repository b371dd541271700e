"""Map over rows, then combine: the one way to make a small result from any number of rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from glovebox.client.runtime import Runtime
from glovebox.client.workspace import working
from glovebox.core import tree
from glovebox.core.secret import Secret
from glovebox.rows.feed import Feed
from glovebox.rows.rowwise import RowWise

# A partial result: a Secret, or nested lists, tuples and dicts of them.
Partial = TypeVar("Partial")


@dataclass(frozen=True)
class Aggregate(Generic[Partial]):
    """A result that can be computed for chunks of rows apart, and put together.

    `partial` is given a chunk of each of the `inputs`, and its result must have the same types for
    any number of rows. `combine` joins two partial results into one. It must be associative and
    commutative, as rows come in whatever order is cheapest to read. `finish` turns the last
    partial result into the answer, which has the labels of the inputs like any other Secret.
    """

    inputs: Sequence[Secret]
    partial: Callable[..., Partial]
    combine: Callable[[Partial, Partial], Partial]
    finish: Callable[[Partial], Secret]


def aggregate(runtime: Runtime, aggregates: Sequence[Aggregate[Any]]) -> list[Secret]:
    """Each one's answer, from one pass over the rows. All inputs need the same number of rows.

    Only a chunk of the inputs, and the partial results, are in the enclave at any time.
    """
    inputs = [list(one.inputs) for one in aggregates]
    totals: list[Any] = []
    with working(runtime.session):
        feed = Feed(runtime, RowWise(tree.leaves(inputs)))
        for handles in feed.chunks(feed.in_any_order()):
            chunks = tree.rebuild(inputs, map(runtime.stored, handles))
            parts = [one.partial(*chunk) for one, chunk in zip(aggregates, chunks, strict=True)]
            for place, total in enumerate(totals):
                parts[place] = aggregates[place].combine(total, parts[place])
            totals = tree.rebuild(parts, runtime.materialize(tree.leaves(parts)))
        pairs = zip(aggregates, totals, strict=True)
        return runtime.materialize([one.finish(total) for one, total in pairs])
