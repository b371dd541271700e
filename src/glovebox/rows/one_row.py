"""Secrets as a function of one row of a table: the start of every per-example program."""

import functools
from collections.abc import Sequence

from glovebox.client.runtime import Runtime, is_streamed
from glovebox.client.session import Handle, Sizes
from glovebox.core.graph import Stored, Streamed, ancestors
from glovebox.core.secret import Secret, constant, node_of, placeholder
from glovebox.core.types import INT64, TensorType
from glovebox.errors import PolicyError, UnsupportedError
from glovebox.primitives.index import gather
from glovebox.rows.row_rules import as_array, operands
from glovebox.rows.rowwise import RowWise, TableRows
from glovebox.wire.codec import NoRoomError


class OneRow:
    """`values` are the Secrets for one row, as functions of the placeholders in `inputs`.

    The inputs are the row's position, and then its cell of each column. Raises PolicyError unless
    each row of the Secrets comes from one stored row of one table.
    """

    def __init__(self, runtime: Runtime, secrets: Sequence[Secret]) -> None:
        plan = RowWise(secrets, through_computed=True)
        self.table = stored_rows_of(plan, "a private run")
        self.rows, place = plan.rows, placeholder(TensorType((1,), INT64))
        self.inputs, leaves = [place], []
        for (value, selection), column in zip(plan.leaves, self.table.columns, strict=True):
            if column is None:
                own = gather(constant(as_array(selection.rows)), place)
                leaves.append(gather(without_foreign(runtime, value), own))
            else:
                type = self.table.source.type(column, 1)
                leaves.append(placeholder(type, node_of(value).op.categories))
                self.inputs.append(leaves[-1])
        self.values = plan.record(
            1, leaves, [without_foreign(runtime, value) for value in plan.shared]
        )

    @functools.cached_property
    def columns(self) -> list[Handle]:
        """The whole columns in the enclave."""
        try:
            found: list[Handle] = self.table.source.resident(
                [column for column in self.table.columns if column is not None]
            )
        except NoRoomError as error:
            raise NoRoomError(
                "a private run needs its columns whole in the enclave, as the host would see which "
                f"rows it fetched. Use fewer columns, or raise `serve --memory`. In detail: {error}"
            ) from None
        return found


def stored_rows_of(plan: RowWise, work: str) -> TableRows:
    """Raises a PolicyError about `work` unless each row comes from one stored row of one table."""
    try:
        _require_stored_rows(plan)
        return plan.of_one_table()
    except UnsupportedError as error:
        raise PolicyError(f"{work} takes one row at a time, but {error}") from None


def _require_stored_rows(plan: RowWise) -> None:
    """Sorts, joins and predictions give values that no longer say which rows they came from."""
    for node in ancestors([node_of(leaf.value) for leaf in plan.leaves], operands):
        op = node.op
        if (isinstance(op, Streamed) and op.source.is_spool) or (
            isinstance(op, Stored) and op.source is None and not op.handle.free
        ):
            raise UnsupportedError(
                "these rows or their filter were computed ahead, by an op that mixes the rows, "
                "such as a join, a sort, a split with stratify or groups, or by predict. Use "
                "one sealed table, filtered by conditions on each row and cut by a plain split. "
                "For a join, ask the owner to seal the joined table"
            )


def whole_column_bytes(plan: RowWise, sizes: Sizes) -> int:
    """About what a private run on `plan` takes beside its model: whole columns, and batches."""
    leaves = [node_of(leaf.value) for leaf in plan.leaves]
    missing = sum(node.type.nbytes for node in leaves if is_streamed(node))
    return (
        missing
        + min(2 * sizes.piece, missing)
        + min(sizes.resident, 4 * plan.rows * plan.row_bytes)
    )


def without_foreign(runtime: Runtime, value: Secret) -> Secret:
    """A framework's tensor cannot be an input of the per-example program, so it is sent first."""
    return runtime.materialize([value])[0] if node_of(value).foreign else value
