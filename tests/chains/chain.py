"""A Table, and the DataFrame that pandas makes by the same operations.

Every choice comes from the seed and from public facts, so a seed gives one chain on any cells.
"""

import itertools
import random

import numpy as np
import pandas as pd
from chains.sources import KINDS
from tables import opened

# The kinds of column that both sides compute to the bit, so that they can be compared and sorted.
# The others are "rounded" numbers, and "other" columns, which are only carried along.
EXACT = "id", "category", "time", "number", "bool"


class Unsuited(Exception):
    """The table has no column for this operation."""


class Chain:
    """It starts at the first table, and joins the second. Without frames, nothing is checked."""

    def __init__(self, seed, owner, box, tables, frames=None):
        self.dice, self._owner, self._box = random.Random(seed), owner, box
        self.seed, (self.table, self.other) = seed, tables
        self.frame, self.other_frame = map(_categorical, frames) if frames else (None, None)
        self.kinds, self.done = dict(KINDS), []
        self._names = (f"c{number}" for number in itertools.count())

    def having(self, *kinds):
        return [name for name, kind in self.kinds.items() if kind in kinds]

    def columns(self, *kinds, most=1):
        if not (names := self.having(*kinds)):
            raise Unsuited
        return self.dice.sample(names, self.dice.randint(1, min(most, len(names))))

    def column(self, *kinds):
        return self.columns(*kinds)[0]

    def new_name(self):
        return next(self._names)

    def pick(self, *choices):
        return self.dice.choice(choices)

    def note(self, operation, *arguments):
        self.done.append((operation, *arguments))

    def apply(self, ours, theirs=None, kinds=None):
        """Without `theirs`, pandas runs the very same code."""
        self.table, self.kinds = ours(self.table), kinds or self.kinds
        if self.frame is not None:
            self.frame = (theirs or ours)(self.frame).reset_index(drop=True)
        # docs/tables.md: booleans become float64 wherever they might get a gap.
        for name in self.having("bool"):
            if self.table[name].dtype != bool:
                self.kinds[name] = "number"
                if self.frame is not None:
                    self.frame[name] = self.frame[name].astype(float)

    def assign(self, kind, ours, theirs=None):
        name = self.new_name()
        self.apply(
            lambda t: t.assign(**{name: ours}),
            lambda t: t.assign(**{name: theirs or ours}),
            self.kinds | {name: kind},
        )

    def opened(self, table):
        return opened(self._owner, self._box, table)

    def check(self):
        found = self.opened(self.table)
        if self.frame is None:
            return
        assert list(found) == list(self.frame) == list(self.kinds)
        assert len(found) == len(self.frame), "the number of rows differs from pandas's"
        for name, kind in self.kinds.items():
            _assert_same(found[name], self.frame[name], kind in EXACT)


def _categorical(frame):
    return frame.astype({name: "category" for name, kind in KINDS.items() if kind == "category"})


def _assert_same(found, expected, exact):
    said = f"column {found.name} differs from pandas's"
    if found.dtype.kind in "Mm":
        zero = np.zeros((), f"{found.dtype.kind}8[us]")[()]
        ours, theirs = ((x.astype(zero.dtype) - zero).dt.total_seconds() for x in (found, expected))
        np.testing.assert_allclose(ours, theirs, 0, 0 if exact else 1e-4, err_msg=said)
    elif found.dtype.kind in "biuf":
        assert expected.dtype.kind in "biuf" or expected.isna().all(), said
        limit = 0 if exact else 1e-9
        np.testing.assert_allclose(
            found.astype(float), expected.astype(float), limit, limit, err_msg=said
        )
    else:
        assert found.tolist() == ["" if pd.isna(cell) else cell for cell in expected], said
