"""Finds what Secrets are a row-by-row function of, so that they can be computed for any batch.

This runs on the host and asks the enclave nothing. No privacy rests on it: the programs that come
of it are checked and labelled like any other.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeGuard

import numpy as np

from glovebox.core.graph import Node, Stored, Streamed, ancestors
from glovebox.core.op import Op
from glovebox.core.secret import Secret, node_of
from glovebox.core.types import Array, require
from glovebox.errors import UnsupportedError
from glovebox.ops.deferred import Deferred
from glovebox.ops.shape import moveaxis
from glovebox.rows import row_rules
from glovebox.rows.row_rules import Rows, as_array, operands, pick

# Past this many ways of choosing rows, an expression is evaluated whole.
_MAX_SELECTIONS = 256
_NEEDS_RANGES = (
    "table.features scales numbers by statistics of all rows. Give it public `ranges` for every "
    'column of numbers, or ranges="schema" for those that the owner declared'
)


@dataclass(eq=False)
class Selection:
    """Row i of the Secrets comes from row `rows[i]` of a value that has `count` rows.

    Behind sliding windows it comes from several: `rows[i]` is then looked up in each of `lookups`
    in turn, and one with two axes gives a whole window for it. They are not composed ahead, as
    that would take memory for every entry of every window.
    """

    count: int
    rows: Rows
    lookups: tuple[Rows, ...] = ()
    # Whether each row of the Secrets takes the rows of the one before, all shifted by one amount.
    even: bool = True

    @property
    def span(self) -> int:
        """How many rows of the value each row of the Secrets takes."""
        return math.prod(x.shape[1] for x in self.lookups if _has_windows(x))

    @functools.cached_property
    def first_rows(self) -> Rows:
        """The first of them, for each row of the Secrets."""
        rows = self.rows
        for lookup in self.lookups:
            rows = pick(lookup[:, 0] if _has_windows(lookup) else lookup, rows)
        return rows

    def at(self, positions: Array) -> Array:
        """All of them for these rows of the Secrets, end to end."""
        rows = as_array(pick(self.rows, positions))
        for lookup in self.lookups:
            rows = as_array(pick(lookup, rows)).ravel()
        return rows


def _has_windows(lookup: Rows) -> TypeGuard[Array]:
    return not isinstance(lookup, range) and lookup.ndim == 2


def _is_even(chosen: Rows) -> bool:
    if isinstance(chosen, range):
        return True
    shifts = np.diff(chosen, axis=0)
    return bool((shifts == shifts.flat[:1]).all())


class _RowAxis(NamedTuple):
    """A value, the axis that holds its rows, and which of those rows are wanted."""

    node: Node
    axis: int
    selection: Selection


class Leaf(NamedTuple):
    """A value with its rows on the first axis, of which each row of the Secrets needs a few.

    It is a column, a plain array, a value in the enclave, or the result of an op that mixes rows.
    """

    value: Secret
    selection: Selection


class TableRows(NamedTuple):
    """One table's `Source`, each leaf's column if it is one, and the stored row behind each row."""

    source: Any
    columns: list[int | None]
    rows: Rows


class RowWise:
    """Secrets with one number of rows, as a function of `leaves` and of `shared` values.

    Row i depends on one row of each leaf, or one window of its rows, and on all of every shared
    value, such as weights or `mean(x)`. That always holds: at worst, a Secret is its own leaf. What
    `box.compute` keeps in the enclave is a leaf too, unless `through_computed` asks how it was
    made. That is for a function of one stored row, so windows are then leaves themselves.
    """

    def __init__(self, secrets: Sequence[Secret], through_computed: bool = False) -> None:
        lengths = {secret.shape[:1] for secret in secrets}
        require(len(lengths) == 1 and lengths.isdisjoint([(), (0,)]), "they need the same rows")
        self.secrets, self.rows = list(secrets), len(secrets[0])
        self._through_computed = through_computed
        everything = Selection(self.rows, range(self.rows))
        self._selections: dict[object, Selection] = {(self.rows, everything.rows): everything}
        self._roots = [_RowAxis(node_of(secret), 0, everything) for secret in secrets]
        inputs: dict[_RowAxis, list[_RowAxis | Node] | None] = {}
        stack = self._roots.copy()
        while stack:
            if (place := stack.pop()) not in inputs:
                inputs[place] = found = self._inputs(place)
                stack += [part for part in found or () if isinstance(part, _RowAxis)]
        ordered = sorted(inputs.items(), key=lambda item: item[0].node.serial)
        self._interior = [(place, found) for place, found in ordered if found is not None]
        self._leaf_axes = [place for place, found in ordered if found is None]
        whole = (part for _, found in self._interior for part in found if isinstance(part, Node))
        self.shared = list(map(Secret, dict.fromkeys(whole)))
        self.leaves = [Leaf(_rows_first(place), place.selection) for place in self._leaf_axes]

    def record(
        self, rows: int, leaves: Sequence[Secret], shared: Sequence[Secret] | None = None
    ) -> list[Secret]:
        """The Secrets for a batch of `rows`, given a stand-in [rows * span, ...] for each leaf.

        The shared values stay as they are, unless stand-ins are given for them too.
        """
        values: dict[_RowAxis | Node, Secret] = {}
        for old, new in zip(self.shared, self.shared if shared is None else shared, strict=True):
            values[node_of(old)] = new
        for place, leaf in zip(self._leaf_axes, leaves, strict=True):
            values[place] = _rows_back(place, leaf)
        for place, inputs in self._interior:
            node, axis, selection = place
            size = node.type.shape[axis] // selection.count * selection.span * rows
            values[place] = row_rules.apply(node, axis, size, [values[part] for part in inputs])
        return [values[root] for root in self._roots]

    @property
    def row_bytes(self) -> int:
        """About the memory that computing one row takes."""
        held = sum(map(_row_bytes, {*self._leaf_axes, *self._roots}))
        return max(1, held + max((_row_bytes(place) for place, _ in self._interior), default=0))

    @property
    def row_cost(self) -> float:
        """The work for one row, in the units of `Op.cost`."""
        return sum(
            node.op.cost(node.type, *[part.type for part in node.inputs])
            * (selection.span / selection.count)
            for (node, _, selection), _ in self._interior
            if isinstance(node.op, Op)
        )

    def of_one_table(self) -> TableRows:
        """The table and the stored rows, if each row depends on one stored row and on no other.

        Otherwise raises UnsupportedError, which says why. Shared values, and leaves that are not
        columns, may still have labels.
        """
        pairs = zip(self._leaf_axes, self.leaves, strict=True)
        others = [place.node for place, leaf in pairs if not _is_column(node_of(leaf.value))]
        whole = ancestors([*others, *(node_of(value) for value in self.shared)], operands)
        columns_in_windows = (
            x.selection.lookups for x in self.leaves if _is_column(node_of(x.value))
        )
        if any(map(_is_column, whole)) or any(columns_in_windows):
            everything = ancestors([root.node for root in self._roots], operands)
            if _has_windows_of_rows(everything):
                raise UnsupportedError(
                    "a sliding window mixes the rows of a table, and a row is in many windows. "
                    "Ask the owner to seal each whole series, or each window, as one row"
                )
            if any(map(_is_scaled_by_rows, everything)):
                raise UnsupportedError(_NEEDS_RANGES)
            name = _first_to_mix(whole) or _first_to_mix(everything)
            raise UnsupportedError(
                f"{f'the op {name}' if name else 'this expression'} mixes the rows of a table. "
                "Compute each row from its own columns, and from public numbers alone"
            )
        if any(isinstance(node.op, Stored) and node.op.column is None for node in whole):
            raise UnsupportedError(_NEEDS_RANGES)
        if any(isinstance(node.op, Deferred) for node in whole):
            raise UnsupportedError(
                "this reads secret category names, which depend on all rows. Ask the owner to "
                "declare the categories with --schema"
            )
        own = [leaf for leaf in self.leaves if _is_column(node_of(leaf.value))]
        if len({node_of(leaf.value).op.source for leaf in own}) != 1:
            raise UnsupportedError(
                "these rows do not come from one sealed table. Seal the columns together"
            )
        first, *rest = dict.fromkeys(leaf.selection for leaf in own)
        if not all(np.array_equal(as_array(first.rows), as_array(s.rows)) for s in rest):
            raise UnsupportedError(
                "each row depends on several stored rows. Take all columns from the same part of "
                "the table, and slice them alike"
            )
        nodes = [node_of(leaf.value) for leaf in self.leaves]
        columns = [node.op.column if _is_column(node) else None for node in nodes]
        return TableRows(node_of(own[0].value).op.source, columns, first.rows)

    def _inputs(self, place: _RowAxis) -> list[_RowAxis | Node] | None:
        node, axis, selection = place
        if not node.inputs or (node.handle() is not None and not self._through_computed):
            return None
        chosen = row_rules.selection(node, axis, selection.count)
        if chosen is None and not self._through_computed:
            chosen = row_rules.windows(node, axis, selection.count)
        if chosen is not None:
            narrowed = self._select(place, chosen)
            return [_RowAxis(node.inputs[0], axis, narrowed)] if narrowed else None
        if (axes := row_rules.input_axes(node, axis, selection.count)) is None:
            return None
        pairs = zip(operands(node), axes, strict=True)
        return [part if at is None else _RowAxis(part, at, selection) for part, at in pairs]

    def _select(self, place: _RowAxis, chosen: Rows) -> Selection | None:
        """The wanted rows of a node's first input, of which the node takes those `chosen`."""
        node, axis, selection = place
        count = node.inputs[0].type.shape[axis]
        windowed = bool(selection.lookups) or _has_windows(chosen)
        # Columns that are chosen alike share one Selection, and so are read together.
        key: object
        if not isinstance(chosen, range):
            key = (count, selection, node.op, node.inputs[1:])
        elif isinstance(selection.rows, range) and not windowed:
            key = (count, pick(chosen, selection.rows))
        elif chosen == range(count):
            return selection
        else:
            key = (count, selection, chosen)
        if key not in self._selections and len(self._selections) < _MAX_SELECTIONS:
            even = selection.even and (row_rules.slides(node, axis) or _is_even(chosen))
            self._selections[key] = (
                Selection(count, selection.rows, (*selection.lookups, chosen), even)
                if windowed
                else Selection(count, pick(chosen, selection.rows), even=even)
            )
        return self._selections.get(key)


def _row_bytes(place: _RowAxis) -> int:
    return place.node.type.nbytes // place.selection.count * place.selection.span


def _rows_first(place: _RowAxis) -> Secret:
    value, count = Secret(place.node), place.selection.count
    if place.axis == 0 and len(value) == count:
        return value
    moved = moveaxis(value, place.axis, 0)
    return moved.reshape(count, len(moved) // count, *moved.shape[1:])


def _rows_back(place: _RowAxis, batch: Secret) -> Secret:
    if batch.ndim == len(place.node.type.shape):
        return batch
    rows, each, *rest = batch.shape
    return moveaxis(batch.reshape(rows * each, *rest), 0, place.axis)


def _is_column(node: Node) -> bool:
    op = node.op
    return isinstance(op, Stored | Streamed) and op.source is not None and op.column is not None


def _is_scaled_by_rows(node: Node) -> bool:
    return bool(node.meaning) and any(e.kind == "derived" for e in node.meaning.encodings)


def _has_windows_of_rows(nodes: list[Node]) -> bool:
    """Whether one of the nodes slides a window down all that it is given of a table."""
    return any(
        row_rules.slides(node, 1)
        and node.type.shape[0] == 1
        and any(map(_is_column, ancestors([node], operands)))
        for node in nodes
    )


def _first_to_mix(nodes: list[Node]) -> str | None:
    """The name of the oldest op that takes a table's rows off the first axis."""
    derived: set[Node] = set()
    for node in nodes:
        sources = [part for part in operands(node) if part in derived]
        if sources and isinstance(node.op, Op) and not _keeps_rows(node, sources):
            return node.op.name
        if sources or _is_column(node):
            derived.add(node)
    return None


def _keeps_rows(node: Node, sources: list[Node]) -> bool:
    """Whether the first axis of a node is that of `sources`, or a choice of several of its rows."""
    if not node.type.shape or not (count := node.type.shape[0]):
        return False
    if row_rules.selection(node, 0, count) is not None:
        return count > 1
    axes = row_rules.input_axes(node, 0, count) or [None] * len(operands(node))
    return all(at == 0 for part, at in zip(operands(node), axes, strict=True) if part in sources)
