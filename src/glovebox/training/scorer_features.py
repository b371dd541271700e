"""A model's input as a function of one row's cells, which holds no row of the table itself."""

from collections.abc import Sequence

import numpy as np

from glovebox.client.runtime import Runtime
from glovebox.client.session import Handle
from glovebox.core.graph import Constant, Node, Stored, Streamed, ancestors
from glovebox.core.secret import Secret, constant, node_of, placeholder
from glovebox.errors import UnsupportedError
from glovebox.ops.shape import moveaxis
from glovebox.primitives.families import Reduction
from glovebox.primitives.index import ScatterAdd
from glovebox.primitives.order import Argmax, Argsort, Sort
from glovebox.primitives.product import Matmul
from glovebox.primitives.random import Uniform
from glovebox.rows.row_rules import as_array, operands
from glovebox.rows.rowwise import Leaf, RowWise
from glovebox.rows.source import Source

ONE_ROW = "a scorer computes each row's scores from that row's cells"


class RowFeatures:
    """`values` are the Secrets for one row, as functions of the placeholders in `cells`.

    `cells` has one placeholder for each column of `source` that they read, by the column's index.
    What all rows share, such as a column's mean, keeps the value that it has now.
    """

    def __init__(self, runtime: Runtime, secrets: Sequence[Secret]) -> None:
        plan = RowWise(secrets, through_computed=True)
        own = [leaf for leaf in plan.leaves if _is_column(node_of(leaf.value))]
        others = {node_of(leaf.value): leaf.value for leaf in plan.leaves}
        self._columns = {node_of(leaf.value).op.column: node_of(leaf.value) for leaf in own}
        stand_ins = {n: _same_row(x) for n, x in others.items() if not _is_column(n)}
        self.source = _one_table(own)
        if self.source.names is None:
            raise UnsupportedError(
                f"{ONE_ROW}, but x holds rows that were sorted, joined or stored on the way. "
                "Compute x from the columns of one sealed table, as in table.features([...])"
            )
        self.record = self.source.names
        if any(map(_holds_rows, plan.shared)):
            raise UnsupportedError(
                f"{ONE_ROW}, and holds no rows of the table, but x compares each row with "
                "others, or looks it up among them. Reduce those rows to a statistic, such as a "
                "mean, or ask the owner to seal what each row needs as a column"
            )
        self.cells = {place: placeholder(self.source.type(place, 1)) for place in self._columns}
        nodes = [node_of(leaf.value) for leaf in plan.leaves]
        leaves = [stand_ins[n] if n in stand_ins else self.cells[n.op.column] for n in nodes]
        ahead = [value for value in plan.shared if _is_computed_ahead(value)]
        known = dict(zip(map(node_of, ahead), runtime.materialize(ahead), strict=True))
        self.values = plan.record(1, leaves, [known.get(node_of(x), x) for x in plan.shared])

    @property
    def label(self) -> Handle:
        """Something in the enclave that has the table's label. Private weights have none."""
        op = next(iter(self._columns.values())).op
        handle: Handle = op.handle if isinstance(op, Stored) else self.source.handle
        return handle

    def column(self, place: int) -> Secret:
        return Secret(self._columns[place])


def _is_column(node: Node) -> bool:
    op = node.op
    return isinstance(op, Stored | Streamed) and op.source is not None and op.column is not None


def _one_table(columns: Sequence[Leaf]) -> Source:
    sources: set[Source] = {node_of(leaf.value).op.source for leaf in columns}
    if len(sources) != 1:
        raise UnsupportedError(
            f"a scorer reads the columns of one sealed table, but x comes from {len(sources)}. "
            "Compute x from one table, as in table.features([...])"
        )
    first, *rest = dict.fromkeys(leaf.selection for leaf in columns)
    if not all(np.array_equal(as_array(first.rows), as_array(other.rows)) for other in rest):
        raise UnsupportedError(
            f"{ONE_ROW}, but each row of x depends on several rows of the table. Slice all "
            "columns alike, or ask the owner to seal each window or lag as a column"
        )
    return sources.pop()


def _same_row(value: Secret) -> Secret:
    """The one row of a plain array whose rows are all alike, such as a column of ones."""
    node = node_of(value)
    if isinstance(node.op, Constant) and (node.op.value == node.op.value[:1]).all():
        return constant(node.op.value[:1].copy())
    if any(map(_is_column, ancestors([node], operands))):
        raise UnsupportedError(
            f"{ONE_ROW}, but x mixes the table's rows, as a sort, a running sum, a window or a "
            "join of two parts does, or holds another model's predictions. Compute x from each "
            "row's own columns and from statistics, or ask the owner to seal the result as a column"
        )
    raise UnsupportedError(
        f"{ONE_ROW}, but x takes an array with an entry for each row, which new rows would lack, "
        "such as a column that a merge brought in. Compute x from the columns of one sealed table, "
        "as in table.features([...]), or ask the owner to seal that array as a column"
    )


def _holds_rows(value: Secret) -> bool:
    """Whether a value has rows of a table, or an entry for each, rather than statistics of them."""

    def unless_summarised(node: Node) -> tuple[Node, ...]:
        ranks = isinstance(node.op, Sort | Argsort) and value.size < node.type.size
        combines = isinstance(node.op, Reduction | Argmax | Matmul | ScatterAdd)
        return () if ranks or combines else operands(node)

    if not any(map(_is_column, ancestors([node_of(value)], operands))):
        return False
    if any(map(_is_column, ancestors([node_of(value)], unless_summarised))):
        return True
    axes = [axis for axis, size in enumerate(value.shape) if size > 1]
    plans = (RowWise([moveaxis(value, axis, 0)], through_computed=True) for axis in axes)
    return any(_is_column(node_of(leaf.value)) for plan in plans for leaf in plan.leaves)


def _is_computed_ahead(value: Secret) -> bool:
    """Whether the owner could not compute it: it needs the table, a framework or one fixed draw."""
    return any(
        _is_column(node) or node.foreign or isinstance(node.op, Uniform)
        for node in ancestors([node_of(value)], operands)
    )
