"""Evaluates the parts of an expression that make little out of streamed columns, in passes.

Those are sums, maxima and minima over rows, and row-wise parts that keep few rows or few columns.
Any streamed column that is left over has to come into the enclave whole. Where memory is short,
reductions over resident rows take passes too.
"""

import weakref
from collections.abc import Callable, Iterable, Sequence

from glovebox.client.runtime import Runtime, is_streamed
from glovebox.client.session import Handle
from glovebox.core.graph import Alias, Node, ancestors
from glovebox.core.secret import Secret, node_of
from glovebox.core.types import FLOAT64
from glovebox.ops.reduce import Max, Sum
from glovebox.ops.shape import concatenate
from glovebox.rows.collect import collect
from glovebox.rows.feed import Feed
from glovebox.rows.row_rules import operands
from glovebox.rows.rowwise import RowWise

# Reductions that need each other's results take a pass each. So many are worth it if the columns
# would fit, and so many are tried if not.
_FEW_PASSES, _MAX_PASSES = 4, 32


def reduce_streams(runtime: Runtime, secrets: Sequence[Secret], crowded: bool) -> list[Handle]:
    """Compute those parts. Programs use them for as long as the returned handles are held.

    `crowded` says that the expression has been refused for lack of memory.
    """
    roots = [node_of(secret) for secret in secrets if crowded or node_of(secret).streamed]
    sizes = runtime.session.sizes
    needed = _missing_bytes(everything := _reached(roots, lambda node: False, crowded))
    if needed <= sizes.resident and not crowded:
        return []
    would_fit = needed <= sizes.limit // 4 and not crowded
    if _passes(everything) > (_FEW_PASSES if would_fit else _MAX_PASSES):
        return []
    folds: list[Node] = []
    narrow: list[Node] = []

    def cut(node: Node) -> bool:
        if _is_fold(node):
            found, rows = folds, node.inputs[0]
        elif _shrinks(node) and node.type.nbytes <= sizes.limit // 4:
            found, rows = narrow, node
        else:
            return False
        if not rows.type.size:
            return False
        if not _streams(rows) and not (crowded and found is folds and _swells(rows, sizes.chunk)):
            return False
        found.append(node)
        return True

    if 2 * _missing_bytes(_reached(roots, cut, crowded)) > needed and not crowded:
        return []  # Most of the columns must come in anyway.
    held: list[Handle] = []
    for nodes in _by_rows(folds, lambda node: node.inputs[0]):
        held += _cached(nodes, _fold(runtime, nodes))
    for nodes in _by_rows(narrow, lambda node: node):
        held += _cached(nodes, collect(runtime, Feed(runtime, RowWise(list(map(Secret, nodes))))))
    return held


def _reached(roots: list[Node], cut: Callable[[Node], bool], resident_too: bool) -> list[Node]:
    def follow(node: Node) -> Iterable[Node]:
        if node.handle() is not None or not node.inputs or cut(node):
            return ()
        return [part for part in operands(node) if part.streamed or resident_too]

    return ancestors(roots, follow)


def _missing_bytes(nodes: list[Node]) -> int:
    absent = (n for n in filter(is_streamed, nodes) if n.op.column not in n.op.source.whole)
    return sum(node.type.nbytes for node in absent)


def _is_fold(node: Node) -> bool:
    return isinstance(node.op, Max | Sum) and 0 in node.op.axes


def _passes(nodes: list[Node]) -> int:
    depths: dict[Node, int] = {}
    for node in nodes:
        depths[node] = _is_fold(node) + max((depths.get(p, 0) for p in operands(node)), default=0)
    return max(depths.values())


def _shrinks(node: Node) -> bool:
    larger = any(part.streamed and part.type.size > node.type.size for part in node.inputs)
    return larger and bool(node.type.shape) and not isinstance(node.op, Alias)


def _streams(node: Node) -> bool:
    return any(is_streamed(node_of(leaf.value)) for leaf in RowWise([Secret(node)]).leaves)


def _swells(node: Node, chunk: int) -> bool:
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


def _cached(nodes: list[Node], handles: list[Handle]) -> list[Handle]:
    for node, handle in zip(nodes, handles, strict=True):
        node.cache = weakref.ref(handle)
    return handles


def _fold(runtime: Runtime, nodes: list[Node]) -> list[Handle]:
    feed = Feed(runtime, RowWise([Secret(node.inputs[0]) for node in nodes]))
    totals: list[Secret] = []
    for chunk in feed.chunks(feed.in_any_order()):
        parts = [
            node.op(rows.astype(FLOAT64) if rows.dtype.kind == "f" else rows)
            for node, rows in zip(nodes, map(runtime.stored, chunk), strict=True)
        ]
        for place, total in enumerate(totals):
            parts[place] = nodes[place].op(concatenate([total, parts[place]]))
        totals = list(map(runtime.stored, runtime.handles(parts)))
    pairs = zip(totals, nodes, strict=True)
    handles: list[Handle] = runtime.handles(
        [total.astype(node.type.dtype) for total, node in pairs]
    )
    return handles
