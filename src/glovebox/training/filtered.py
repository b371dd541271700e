"""Training on a filtered table, whose number of kept rows is secret.

The kept rows are moved to the front, so they fill batches as if they were all the rows. Every
batch is still run, and one that keeps no row changes nothing.
"""

from collections.abc import Sequence
from typing import Any

from glovebox.client.runtime import Runtime
from glovebox.core import tree
from glovebox.core.graph import Alias, Node
from glovebox.core.secret import Secret, constant, node_of
from glovebox.core.types import INT64, Array
from glovebox.errors import UnsupportedError
from glovebox.ops.elementwise import floor
from glovebox.ops.mask_rules import row_mask
from glovebox.ops.masks import common_mask, masked, unmasked
from glovebox.ops.select import where
from glovebox.ops.shape import broadcast_to
from glovebox.primitives.index import ScatterAdd, gather
from glovebox.primitives.product import Matmul
from glovebox.primitives.select import mask
from glovebox.primitives.shape import Reshape, Transpose
from glovebox.rows.segments import compact, segment_scans
from glovebox.training.sparse import is_zeros
from glovebox.training.variables import VariableTape


def kept_first(runtime: Runtime, inputs: Sequence[Secret], order: Array | None) -> list[Secret]:
    """The inputs, of which the last is the mask, with the kept rows first and in `order`."""
    if order is not None:
        rows = constant(order)
        inputs = [gather(secret, rows) for secret in inputs]
    return compact(runtime, inputs[-1], inputs)


def split_kept(runtime: Runtime, data: Any, fraction: float) -> tuple[Any, Any]:
    """Nested Secrets twice: keeping their first kept rows, and the last `fraction` of those."""
    keep = common_mask([leaf for leaf in tree.leaves(data) if leaf is not None])
    assert keep is not None
    starts = broadcast_to(False, len(keep))
    (ranks,) = segment_scans(runtime, starts, [("sum", keep.astype(INT64))])
    (cut,) = runtime.materialize([floor(keep.sum() * (1.0 - fraction))])

    def part(chosen: Secret) -> Any:
        return tree.map_leaves(lambda x: None if x is None else masked(unmasked(x), chosen), data)

    return part(keep & (ranks <= cut)), part(keep & (ranks > cut))


def skip_if_empty(tape: VariableTape, keep: Secret) -> None:
    """Make a recorded step leave every variable as it was, unless its batch keeps a row."""
    has_rows = keep.sum() > 0
    for variable, new in tape.written.items():
        if row_mask(new):
            raise UnsupportedError(
                f"this model keeps a value for each row of a batch in {variable.name}, as a "
                "stateful recurrent layer does, so it cannot skip a filtered table's dropped rows. "
                "Make it with stateful=False, or use the table before it was filtered"
            )
        tape.written[variable] = where(has_rows, new, tape.first(variable))


def row_outputs(outputs: Any, rows: int) -> Any:
    """A batch's predictions without their mask. Each must have an entry for each of its rows."""

    def bare(y: Secret | None) -> Secret | None:
        if y is not None and (y.shape[:1] != (rows,) or ((own := row_mask(y)) and own.axis)):
            raise UnsupportedError(
                f"on a filtered table, each of a model's outputs needs the batch's rows on its "
                f"first axis, but one has the shape {y.shape} for {rows} rows. Return a value for "
                "each row, and reduce the predictions afterwards"
            )
        return None if y is None else unmasked(y)

    return tree.map_leaves(bare, outputs)


def zero_unless(gradient: Secret, keep: Secret) -> Secret:
    """One row's gradient, or zeros if the scalar `keep` is false.

    A product or a lookup stays one, as a private run finds their norms from their factors.
    """
    done: dict[Node, Secret] = {}
    stack = [node_of(gradient)]
    while stack:
        node = stack[-1]
        terms = _summed(node)
        if missing := [term for term in terms if term not in done]:
            stack += missing
            continue
        inputs = [*(done[term] for term in terms), *map(Secret, node.inputs[len(terms) :])]
        if isinstance(node.op, Matmul):
            done[node] = node.op(*[mask(factor, keep) for factor in inputs])
        elif isinstance(node.op, ScatterAdd):
            done[node] = node.op(*inputs[:2], mask(inputs[2], keep))
        elif terms:
            done[node] = inputs[0] if isinstance(node.op, Alias) else node.op(*inputs)
        else:
            done[node] = Secret(node) if is_zeros(node) else mask(Secret(node), keep)
        stack.pop()
    return done[node_of(gradient)]


def _summed(node: Node) -> tuple[Node, ...]:
    """The leading inputs that a node only adds up or rearranges."""
    if isinstance(node.op, Alias | Reshape | Transpose | ScatterAdd):
        return node.inputs[:1]
    return node.inputs if getattr(node.op, "name", None) == "add" else ()
