"""Finds the parts of an expression that can be streamed, and computes them in passes over rows.

There are two kinds: reductions (sums, maxima, minima and products such as x.T @ y, over rows), and
narrowings (row-wise parts that keep few rows or few columns). A streamed column that is needed in
any other way has to come into the enclave whole. Where memory is short, reductions over resident
rows take passes too. A pool takes passes over a large table even for columns that would fit.
"""

import operator
import weakref
from collections.abc import Callable, Iterable, Sequence

from glovebox.client.runtime import Runtime, is_streamed
from glovebox.client.session import Handle
from glovebox.core.graph import Alias, Node, ancestors
from glovebox.core.secret import Secret, node_of
from glovebox.core.types import FLOAT64
from glovebox.ops.shape import concatenate
from glovebox.primitives.families import Reduction
from glovebox.primitives.product import Matmul
from glovebox.rows.aggregate import Aggregate, aggregate
from glovebox.rows.collect import collect
from glovebox.rows.feed import Feed
from glovebox.rows.row_rules import operands
from glovebox.rows.rowwise import RowWise
from glovebox.rows.sharding.mapping import are_for_members

# Reductions that need each other's results take a pass each. The limits on passes: 4 if the
# columns would fit in memory, and otherwise 32.
_FEW_PASSES, _MAX_PASSES = 4, 32


def reduce_streams(runtime: Runtime, secrets: Sequence[Secret], low_memory: bool) -> list[Handle]:
    """Compute those parts. Programs use them for as long as the returned handles are held.

    `low_memory` says that the expression has been refused for lack of memory.
    """
    roots = [node_of(secret) for secret in secrets if low_memory or node_of(secret).streamed]
    sizes = runtime.session.sizes
    needed = _missing_bytes(everything := _reached(roots, lambda node: False, low_memory))
    fits = needed <= sizes.resident and not low_memory
    if fits and not are_for_members(runtime, _missing(everything)):
        return []
    would_fit = needed <= sizes.limit // 4 and not low_memory
    if _passes(everything) > (_FEW_PASSES if would_fit else _MAX_PASSES):
        return []
    reductions: list[Node] = []
    narrowings: list[Node] = []

    def cut(node: Node) -> bool:
        if _is_product_over_rows(node):
            reductions.append(node)
            return True
        if _is_reduction(node):
            found, rows = reductions, node.inputs[0]
        elif _is_narrowing(node) and node.type.nbytes <= sizes.limit // 4:
            found, rows = narrowings, node
        else:
            return False
        if not rows.type.size:
            return False
        if not _has_streamed_leaf(rows) and not (
            low_memory and found is reductions and _exceeds_chunk(rows, sizes.chunk)
        ):
            return False
        found.append(node)
        return True

    if 2 * _missing_bytes(_reached(roots, cut, low_memory)) > needed and not low_memory:
        return []  # Most of the columns must come in anyway.
    held: list[Handle] = []
    for nodes in _by_rows(reductions, lambda node: node.inputs[-1]):
        held += _cached(runtime, nodes, aggregate(runtime, list(map(_as_aggregate, nodes))))
    for nodes in _by_rows(narrowings, lambda node: node):
        held += _cached(runtime, nodes, collect(Feed(runtime, RowWise(list(map(Secret, nodes))))))
    return held


def _reached(roots: list[Node], cut: Callable[[Node], bool], resident_too: bool) -> list[Node]:
    def follow(node: Node) -> Iterable[Node]:
        if node.handle() is not None or not node.inputs or cut(node):
            return ()
        return [part for part in operands(node) if part.streamed or resident_too]

    return ancestors(roots, follow)


def _missing(nodes: list[Node]) -> Iterable[Node]:
    return (n for n in filter(is_streamed, nodes) if n.op.column not in n.op.source.whole)


def _missing_bytes(nodes: list[Node]) -> int:
    return sum(node.type.nbytes for node in _missing(nodes))


def _is_reduction(node: Node) -> bool:
    return isinstance(node.op, Reduction) and node.op.associative and 0 in node.op.axes


def _is_product_over_rows(node: Node) -> bool:
    """Whether this is x.T @ y, for streamed rows."""
    if not (isinstance(node.op, Matmul) and node.streamed and len(node.type.shape) == 2):
        return False
    a, b = node.inputs
    if not node.type.size or b.type.shape[0] <= max(node.type.shape):
        return False
    return _has_streamed_leaf(b) or _has_streamed_leaf(node_of(Secret(a).T))


def _passes(nodes: list[Node]) -> int:
    depths: dict[Node, int] = {}
    for node in nodes:
        own = _is_reduction(node) or _is_product_over_rows(node)
        depths[node] = own + max((depths.get(p, 0) for p in operands(node)), default=0)
    return max(depths.values())


def _is_narrowing(node: Node) -> bool:
    larger = any(part.streamed and part.type.size > node.type.size for part in node.inputs)
    return larger and bool(node.type.shape) and not isinstance(node.op, Alias)


def _has_streamed_leaf(node: Node) -> bool:
    return any(is_streamed(node_of(leaf.value)) for leaf in RowWise([Secret(node)]).leaves)


def _exceeds_chunk(node: Node, chunk: int) -> bool:
    """Whether it is computed row by row, and all its rows at once take more than a chunk."""
    plan = RowWise([Secret(node)])
    computed = all(node_of(leaf.value) is not node for leaf in plan.leaves)
    return computed and plan.rows * plan.row_bytes > chunk


def _by_rows(nodes: list[Node], rows: Callable[[Node], Node]) -> Iterable[list[Node]]:
    """Groups that one pass can serve, oldest first."""
    groups: dict[int, list[Node]] = {}
    for node in sorted(nodes, key=lambda node: node.serial):
        groups.setdefault(rows(node).type.shape[0], []).append(node)
    return groups.values()


def _cached(runtime: Runtime, nodes: list[Node], values: list[Secret]) -> list[Handle]:
    handles = runtime.handles(values)
    for node, handle in zip(nodes, handles, strict=True):
        node.cache = weakref.ref(handle)
    return handles


def _as_aggregate(node: Node) -> Aggregate[Secret]:
    """Floats are accumulated in float64, so that the number of chunks costs no precision."""

    def widened(x: Secret) -> Secret:
        return x.astype(FLOAT64) if x.dtype.kind == "f" else x

    def finish(total: Secret) -> Secret:
        return total.astype(node.type.dtype)

    if isinstance(node.op, Matmul):
        a, b = map(Secret, node.inputs)
        return Aggregate([a.T, b], lambda x, y: widened(node.op(x.T, y)), operator.add, finish)
    return Aggregate(
        [Secret(node.inputs[0])],
        partial=lambda rows: node.op(widened(rows)),
        combine=lambda a, b: node.op(concatenate([a, b])),
        finish=finish,
    )
