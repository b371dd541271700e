"""One column of a model's input, labels or weights, whether it is a Secret or plain."""

from typing import Any

import numpy as np

from glovebox.core.graph import Alias, Constant
from glovebox.core.secret import Secret, as_secret, constant, is_lazy, node_of
from glovebox.core.types import INT32, Array, require
from glovebox.errors import ShapeError, TableError
from glovebox.frame.columns import plain_column
from glovebox.frame.table import Table
from glovebox.ops.categories import as_name, codes_in, from_names, names_of
from glovebox.ops.deferred import once
from glovebox.ops.masks import mask_of, masked, unmasked
from glovebox.ops.meaning import takes_last_axis
from glovebox.ops.names import ABSENT, CategorySet, NamesUnion
from glovebox.ops.select import where
from glovebox.primitives.index import gather
from glovebox.primitives.shape import Broadcast, Reshape


def read_column(name: str, value: Any) -> Secret:
    """A Secret as it is, or plain cells as one. Texts and pandas's categories are categories."""
    if is_lazy(value):
        return as_secret(value)
    try:
        if str(getattr(value, "dtype", "")) == "category":
            return _by_name(np.asarray(value, object), name)
        return plain_column(name, value)
    except (ShapeError, TypeError, ValueError) as error:
        raise TableError(f"{name} cannot be read as numbers, times or names: {error}") from None


def read_vector(name: str, value: Any) -> Secret:
    """[rows]: the labels or the weights, with their mask."""
    require(value is not None, f'{name} is needed: give one value for each row, as table["label"]')
    if isinstance(value, Table):
        require(len(value.columns) == 1, f'{name} is one column, as in table["label"], not a table')
        value = value[value.columns[0]]
    require(
        not isinstance(value, str),
        f"{name} is a column and not its name. Write table[{value!r}], and drop it from X",
    )
    column = read_column(name, value)
    require(not takes_last_axis(column), f"{name} holds ids or text, and trees can learn neither")
    remedy = ". For one-hot labels, give gb.argmax(y, 1). For several targets, fit a model for each"
    require(
        column.ndim > 0 and column.shape[1:] in ((), (1,)),
        f"{name} needs one value for each row, and has the shape {column.shape}"
        + remedy * (name == "y" and column.ndim > 1),
    )
    return masked(unmasked(column).reshape(len(column)), mask_of(column))


def plain_values(column: Secret) -> Array | None:
    """The numbers of a column that the host gave as they are."""
    node = node_of(column)
    if node.meaning is not None:
        return None
    if isinstance(node.op, Constant):
        return node.op.value
    if not isinstance(node.op, Alias | Broadcast | Reshape):
        return None
    if (values := plain_values(Secret(node.inputs[0]))) is None:
        return None
    if isinstance(node.op, Broadcast):
        return np.broadcast_to(values, column.shape)
    return values.reshape(column.shape)


def numbers_as_names(column: Secret, name: str) -> Secret | None:
    """Plain numbers as the categories that they would be sealed as. None for a secret column."""
    values = plain_values(column)
    return None if values is None else _by_name(values, name)


def _by_name(cells: Array, column: str) -> Secret:
    names, codes = np.unique([*map(as_name, cells.flat)], return_inverse=True)
    return from_names(constant(codes.reshape(cells.shape), INT32), names.tolist(), column)


def looked_up(table: Secret, names: CategorySet, column: Secret) -> Secret:
    """Each row's entry of `table`, which has one for each of `names`, or 0 if it has none.

    The column's categories are matched to `names` by name. The result is row by row.
    """
    own = names_of(column)
    if not own.encoding.matches(names.encoding):
        table = once(gather(table, _codes_among(names, own)))
    return gather(table, codes_in(column))


def _codes_among(names: CategorySet, others: CategorySet) -> Secret:
    """int32 [others.count]: the code that each of `others` has in `names`, or ABSENT."""
    if others.public is not None and names.public is not None:
        return names.codes_of(others.public)
    codes = NamesUnion([names, others]).renumbering(1)
    return where(codes < names.count, codes, ABSENT)
