"""Plays the chain of one seed."""

import contextlib
import os

from chains import row_steps as rows
from chains import table_steps as tables
from chains.chain import Unsuited

_STEPS = [
    *[rows.filter_rows] * 4,
    *(rows.assign, rows.drop, rows.rename, rows.dropna, rows.fillna, rows.date_field),
    *(rows.cut, rows.qcut, rows.sort_values, rows.head, rows.drop_duplicates),
    *(rows.split, rows.stratified_split, rows.grouped_split),
    *[tables.inner_merge, tables.left_merge, tables.concat] * 2,
]
_GROUPINGS = [tables.group_by_categories, tables.group_by_ids] * 3
_GROUPINGS += [tables.group_quantile, tables.value_counts]
_SUMMARIES = [tables.describe, tables.corr, tables.quantile]

OPERATIONS = {
    *("compare", "name", "two columns", "isin", "isin of a column", "between", "isna", "filter"),
    *("assign", "drop", "rename", "dropna", "fillna", "dt", "cut", "qcut"),
    *("sort_values", "head", "drop_duplicates", "concat"),
    *(f"split by {how}" for how in ("chance", "stratify", "groups")),
    *(f"{how} by {keys}" for how in tables.STATISTICS for keys in ("categories", "ids")),
    *("quantile by group", "value_counts", "describe", "corr", "quantile"),
    *(f"{how} merge on {on}" for how in ("inner", "left") for on in ("one key", "several keys")),
}


# A few whose chains have every operation between them. Choose anew if a step is added.
SEEDS = [1, 8, 9, 26, 39, 104, 105, 117, 140, 154]
if chosen := os.environ.get("GLOVEBOX_CHAINS"):
    SEEDS = range(*map(int, chosen.split(":")))


def play(chain):
    """Work on rows, a grouping, more work on its result, and maybe a summary.

    The owner opens the table after each step. Gives the operations that ran.
    """
    dice = chain.dice
    steps = [*dice.choices(_STEPS, k=dice.randint(2, 5)), dice.choice(_GROUPINGS)]
    steps += [
        *dice.choices(_STEPS, k=dice.randint(0, 2)),
        *dice.sample(_SUMMARIES, dice.randint(0, 1)),
    ]
    try:
        for step in steps:
            with contextlib.suppress(Unsuited):
                step(chain)
                chain.check()
    except Exception as error:
        error.add_note(
            "\n".join([f"The chain of seed {chain.seed}, so far:", *map(repr, chain.done)])
        )
        raise
    return {operation for operation, *_ in chain.done}
