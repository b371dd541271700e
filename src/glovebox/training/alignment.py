"""Warns of targets that belong to other rows than the inputs do. No visible loss would show it."""

from collections.abc import Iterable, Sequence

import numpy as np

from glovebox.core.graph import Stored, Streamed
from glovebox.core.secret import Secret, node_of
from glovebox.ops.encodings import warn
from glovebox.rows.row_rules import as_array
from glovebox.rows.rowwise import Leaf, RowWise, Selection
from glovebox.rows.source import Source
from glovebox.training.batches import Dataset


def check_alignment(data: Dataset, x: Sequence[Secret], y: Sequence[Secret]) -> None:
    """`x` and `y` are among the data. Rows that are a fixed distance apart go together."""
    if not y or all(len(found) == 1 for found in _selections(data.plan.leaves).values()):
        return
    inputs, targets = (_selections(RowWise(secrets).leaves) for secrets in (x, y))
    pairs = [(a, b) for table in inputs for a in inputs[table] for b in targets.get(table, ())]
    if pairs and not any(_in_step(*pair) for pair in pairs):
        warn(
            "x and y come from different rows of the table, so the targets may not belong to the "
            'inputs. Take both from the same part, as in train.features([...]) and train["label"].'
        )


def _selections(leaves: Iterable[Leaf]) -> dict[Source, set[Selection]]:
    """For each table, the ways in which rows of its columns are chosen."""
    found: dict[Source, set[Selection]] = {}
    for value, selection in leaves:
        if isinstance(op := node_of(value).op, Stored | Streamed) and op.source is not None:
            found.setdefault(op.source, set()).add(selection)
    return found


def _in_step(first: Selection, second: Selection) -> bool:
    return not np.ptp(as_array(first.first_rows) - as_array(second.first_rows))
