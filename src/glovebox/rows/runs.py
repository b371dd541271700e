"""Groups rows by any keys, by sorting them. A group's results are in the last row of its run."""

from collections.abc import Collection, Mapping, Sequence

from glovebox.client.runtime import Runtime
from glovebox.core.secret import Secret
from glovebox.core.types import BOOL, INT32, INT64
from glovebox.ops.gaps import isna
from glovebox.ops.meaning import has_kind
from glovebox.ops.select import where
from glovebox.ops.shape import broadcast_to
from glovebox.rows.grouping import SIZE, Ranks, Term, bare, operand_of
from glovebox.rows.moments import moments_of
from glovebox.rows.segments import segment_scans, segment_starts
from glovebox.rows.sorting import sort_rows


class Runs:
    """Each result has as many rows as the keys. Those that `mask` drops may hold anything.

    `labels` are the columns that name a group, and `keys` order the groups. Both must be equal in
    the same rows. `keep` says which rows are in a group at all. After `reduce`, the labels are in
    the order of the results, and `mask` is known.
    """

    mask: Secret

    def __init__(
        self,
        runtime: Runtime,
        labels: Sequence[Secret],
        keys: Sequence[Secret],
        keep: Secret | None,
    ) -> None:
        self.runtime, self.labels = runtime, list(labels)
        self._dropped = [] if keep is None else [~keep]
        self._keys = [*self._dropped, *keys]

    def reduce(self, columns: Mapping[str, Secret], terms: Collection[Term]) -> dict[Term, Secret]:
        """In one sort."""
        names = list(dict.fromkeys(term.column for term in terms if term != SIZE))
        carried = [*self._dropped, *self.labels, *(columns[name] for name in names)]
        moved = iter(sort_rows(self.runtime, self._keys, carried))
        dropped, self.labels = (
            [next(moved) for _ in part] for part in (self._dropped, self.labels)
        )
        own = dict(zip(names, moved, strict=True))
        keys = [*dropped, *(x if has_kind(x, "id") else bare(x) for x in self.labels)]
        self._starts = segment_starts(self.runtime, keys)
        self._ends = segment_starts(self.runtime, keys, reverse=True)
        self.mask = self._ends & ~dropped[0] if dropped else self._ends

        ones, scans = broadcast_to(True, self._starts.shape), {}
        for kind, name in (term for term in terms if term.kind != "squares"):
            values = ones if (kind, name) == SIZE else operand_of(kind, own[name])
            scans[Term(kind, name)] = (
                kind if kind in ("min", "max") else "sum",
                values.astype(INT64) if kind == "count" else values,
            )
        scanned = segment_scans(self.runtime, self._starts, list(scans.values())) if scans else []
        squares = {t: self._squares(own[t.column]) for t in terms if t.kind == "squares"}
        return {**dict(zip(scans, scanned, strict=True)), **squares}

    def pick(self, column: Secret, key: Secret | None, ranks: Ranks) -> list[Secret]:
        gaps = isna(column)
        keys = [*self._keys, gaps, *([] if key is None else [key])]
        gaps, values = sort_rows(self.runtime, keys, [gaps, bare(column)])
        (reached,) = self._sums((~gaps).astype(INT64))
        numbers, picked = values.astype(INT32) if values.dtype == BOOL else values, []
        for rank in ranks(self._spread(reached)):
            here = ~gaps & (reached == rank + 1)
            picked.append(where(here.reshape(-1, *[1] * (values.ndim - 1)), numbers, 0))
        return [found.astype(values.dtype) for found in self._sums(*picked)]

    def distinct(self, key: Secret, counted: Secret) -> Secret:
        key, counted = sort_rows(self.runtime, [*self._keys, key], [key, counted])
        firsts = (self._starts | segment_starts(self.runtime, [key])) & counted
        return self._sums(firsts.astype(INT64))[0]

    def _sums(self, *columns: Secret) -> list[Secret]:
        return segment_scans(self.runtime, self._starts, [("sum", x) for x in columns])

    def _spread(self, column: Secret) -> Secret:
        """In each row, the value at the end of its run."""
        return segment_scans(self.runtime, self._ends, [("first", column)], reverse=True)[0]

    def _squares(self, column: Secret) -> Secret:
        values = operand_of("squares", column)
        return moments_of(values, values == values, self._sums, self._spread).squares
