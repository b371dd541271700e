"""Map over rows, then combine: the one way to make a small result from any number of rows."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from glovebox.client.runtime import Runtime
from glovebox.client.workspace import working
from glovebox.core import tree
from glovebox.core.secret import Secret, node_of
from glovebox.rows.feed import Feed
from glovebox.rows.rowwise import RowWise
from glovebox.rows.sharding.reducing import sharded_partials
from glovebox.wire.codec import NoRoomError

# A partial result: a Secret, or nested lists, tuples and dicts of them.
Partial = TypeVar("Partial")


@dataclass(frozen=True)
class Aggregate(Generic[Partial]):
    """A result that can be computed for chunks of rows apart, and put together.

    `partial` is given a chunk of each of the `inputs`, and its result must have the same types for
    any number of rows. `combine` joins two partial results into one. It must be associative and
    commutative, as rows come in whatever order is cheapest to read. `finish` turns the last
    partial result into the answer: a Secret, or a nest of them. It has the labels of the inputs.

    A chunk may have lost its Meaning, so ask about names, ids and their gaps in the `inputs`.
    For a pool, `partial` and `combine` are recorded on placeholders and run by its members, so they
    may only record ops.
    """

    inputs: Sequence[Secret]
    partial: Callable[..., Partial]
    combine: Callable[[Partial, Partial], Partial]
    finish: Callable[[Partial], Any]


def aggregate(
    runtime: Runtime, aggregates: Sequence[Aggregate[Any]], scratch: int | None = None
) -> list[Any]:
    """Each one's answer, from one pass over the rows. All inputs need the same number of rows.

    Only a chunk of the inputs, and the partial results, are in the enclave at any time. `scratch`
    is about the bytes for each row that computing those takes. Where it is given, resident rows
    that have room for it are one chunk, and the pass is one round trip.
    """
    inputs = [list(one.inputs) for one in aggregates]
    plan = RowWise(tree.leaves(inputs))

    def partial(chunk: Iterable[Secret]) -> list[Any]:
        pairs = zip(aggregates, tree.rebuild(inputs, chunk), strict=True)
        return [one.partial(*own) for one, own in pairs]

    def combine(totals: list[Any], parts: list[Any]) -> list[Any]:
        return [one.combine(*own) for one, *own in zip(aggregates, totals, parts, strict=True)]

    def finish(totals: list[Any]) -> list[Any]:
        pairs = zip(aggregates, totals, strict=True)
        return _computed(runtime, [one.finish(total) for one, total in pairs])

    def reduced(partials: Iterable[list[Any]]) -> list[Any]:
        totals: list[Any] = []
        for parts in partials:
            totals = _computed(runtime, combine(totals, parts) if totals else parts)
        return finish(totals)

    with working(runtime.session):
        if from_members := sharded_partials(runtime, plan, partial, combine, scratch or 0):
            with closing(from_members):
                return reduced(from_members)
    if scratch is not None and _fits_at_once(runtime, plan, scratch):
        with suppress(NoRoomError):
            return finish(partial(plan.secrets))
    with working(runtime.session):
        feed = Feed(runtime, plan, scratch or 0)
        chunks = feed.chunks(feed.in_any_order())
        return reduced(partial(map(runtime.stored, handles)) for handles in chunks)


def _computed(runtime: Runtime, values: list[Any]) -> list[Any]:
    found: list[Any] = tree.rebuild(values, runtime.materialize(tree.leaves(values)))
    return found


def _fits_at_once(runtime: Runtime, plan: RowWise, scratch: int) -> bool:
    streams = any(node_of(secret).streamed for secret in plan.secrets)
    return not streams and plan.rows * (plan.row_bytes + scratch) <= runtime.session.sizes.resident
