"""An Aggregate on a pool. Each member combines a shard's chunks, and the lead the shards."""

from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from typing import Any, NamedTuple, TypeAlias

from glovebox.client.runtime import Runtime
from glovebox.client.session import Handle
from glovebox.core import tree
from glovebox.core.lower import lower
from glovebox.core.program import check, total_cost
from glovebox.core.secret import Secret, placeholder, type_of
from glovebox.core.types import TensorType
from glovebox.rows.feed import chunk_rows
from glovebox.rows.rowwise import RowWise
from glovebox.rows.sharding.passes import ShardedPass, Workload, sharded_pass, sharding_team
from glovebox.rows.sharding.shipping import BoundProgram

# From a chunk of a plan's Secrets to a nest of Secrets, and from two such nests to one.
ToPartial: TypeAlias = Callable[[list[Secret]], Any]
Combine: TypeAlias = Callable[[Any, Any], Any]


class _Reduce(NamedTuple):
    """A Fold. It has a program for each number of rows that a chunk can have."""

    partials: dict[int, BoundProgram]
    combine: BoundProgram

    def __call__(
        self, runtime: Runtime, chunks: Iterator[list[Handle]], shared: list[Handle]
    ) -> list[Handle]:
        session, total = runtime.session, list[Handle]()
        for chunk in chunks:
            part = self.partials[chunk[0].type.shape[0]].run(session, chunk, shared)
            total = self.combine.run(session, [*total, *part], shared) if total else part
            del chunk  # Two are never in the enclave at once.
        return total


def sharded_partials(
    runtime: Runtime, plan: RowWise, partial: ToPartial, combine: Combine, scratch: int
) -> Generator[Any, None, None] | None:
    """Each shard's partial result, in a fixed order. None if one enclave is to take the pass."""
    if sharding_team(runtime) is None:
        return None
    rows = min(plan.rows, chunk_rows(plan, runtime.session.sizes, scratch))
    nest = partial(chunk := _chunk(plan, rows))
    if not (results := tree.leaves(nest)):
        return None
    program = lower(results, chunk).program
    work = Workload(
        "a group-by or a reduction",
        plan.rows,
        cost=total_cost(program, check(program)) / rows,
        result_bytes=sum(type_of(x).nbytes for x in results),
        scratch=scratch,
        any_order=True,
    )
    if (shards := sharded_pass(runtime, plan, work)) is None:
        return None
    partials = {}
    for (rows,) in shards.shapes:
        chunk = _chunk(plan, rows)
        partials[rows] = shards.shipper.program(tree.leaves(partial(chunk)), chunk)
    pair = [tree.map_leaves(lambda x: placeholder(type_of(x)), nest) for _ in range(2)]
    both = shards.shipper.program(tree.leaves(combine(*pair)), tree.leaves(pair))
    return _partials(runtime, shards, _Reduce(partials, both), nest)


def _partials(
    runtime: Runtime, shards: ShardedPass, fold: _Reduce, nest: Any
) -> Generator[Any, None, None]:
    with closing(shards.results(fold)) as results:
        for _, values in results:
            yield tree.rebuild(nest, map(runtime.stored, values))


def _chunk(plan: RowWise, rows: int) -> list[Secret]:
    return [placeholder(TensorType((rows, *x.shape[1:]), x.dtype)) for x in plan.secrets]
