"""Groups rows by a small number that each has. Every possible number has a slot in the result."""

import functools
import operator
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from glovebox.client.runtime import Runtime
from glovebox.core.secret import Secret, constant
from glovebox.core.types import BOOL, FLOAT64, INT32, INT64
from glovebox.ops.elementwise import maximum, minimum
from glovebox.ops.gaps import isna
from glovebox.ops.reduce import cumsum
from glovebox.ops.select import where
from glovebox.ops.shape import broadcast_to, stack
from glovebox.primitives.index import gather, scatter_add
from glovebox.primitives.order import Sort
from glovebox.rows.aggregate import Aggregate, aggregate
from glovebox.rows.grouping import SIZE, Ranks, Term, bare, operand_of, worst
from glovebox.rows.moments import GroupMoments, moments_of
from glovebox.rows.quantiles import rows_at
from glovebox.rows.segments import scan, segment_starts, starts_of
from glovebox.rows.sorting import sort_rows

# Up to so many slots, every row is compared with every slot. With more, a chunk is sorted.
_FEW, _FEW_FOR_EXTREMES = 48, 24
# The columns that one scatter takes at its best speed: see native/oblivious/tally.h.
_ABREAST = 4
# About the bytes for each row that a term takes.
_SCRATCH = {"count": 8, "sum": 16, "float sum": 16, "squares": 48, "min": 32, "max": 32}


@dataclass(frozen=True, eq=False)
class Slots:
    """`ids` is int32 [rows]. A row whose id is outside [0, count) is in no group."""

    runtime: Runtime
    ids: Secret
    count: int

    def reduce(self, columns: Mapping[str, Secret], terms: Collection[Term]) -> dict[Term, Secret]:
        """In one pass over the rows."""
        terms = list(dict.fromkeys(terms))
        sums = [term for term in terms if term.kind in ("count", "sum", "float sum")]
        others = [term for term in terms if term not in sums]
        # A chunk is only numbers, so gaps are found first, while a column still has its Meaning.
        operands = {t: operand_of(t.kind, columns[t.column]) for t in sums if t != SIZE}

        def partial(ids: Secret, *chunks: Secret) -> list[Secret]:
            own, ones = dict(zip(operands, chunks, strict=True)), broadcast_to(True, ids.shape)
            return self._sums(ids, *(own.get(term, ones) for term in sums))

        def combine(a: list[Secret], b: list[Secret]) -> list[Secret]:
            return list(map(operator.add, a, b))

        inputs = [self.ids, *operands.values()]
        aggregates = [
            Aggregate(inputs, partial, combine, lambda totals: totals),
            *(self._other(term.kind, columns[term.column]) for term in others),
        ]
        totals, *rest = aggregate(self.runtime, aggregates, sum(_SCRATCH[t.kind] for t in terms))
        return dict(zip([*sums, *others], [*totals, *rest], strict=True))

    def pick(self, column: Secret, key: Secret | None, ranks: Ranks) -> list[Secret]:
        own = self._only(~isna(column))
        sizes = own.reduce({}, [SIZE])[SIZE]
        keys = [own.ids] if key is None else [own.ids, key]
        (ordered,) = sort_rows(self.runtime, keys, [bare(column)])
        places = cumsum(sizes) - sizes + stack(ranks(sizes))
        return list(rows_at(self.runtime, ordered, places))

    def distinct(self, key: Secret, counted: Secret) -> Secret:
        keys = [self._only(counted).ids, key]
        keys = sort_rows(self.runtime, keys, keys)
        firsts = Slots(self.runtime, keys[0], self.count)._only(segment_starts(self.runtime, keys))
        return firsts.reduce({}, [SIZE])[SIZE]

    def _only(self, keep: Secret) -> "Slots":
        """The rows that are then in no group have the id `count`, so that they sort last."""
        inside = keep & (self.ids >= 0) & (self.ids < self.count)
        return Slots(self.runtime, where(inside, self.ids, self.count), self.count)

    def _other(self, kind: str, column: Secret) -> Aggregate[Secret] | Aggregate[GroupMoments]:
        inputs = [self.ids, operand_of(kind, column)]
        if kind == "squares":
            return Aggregate(
                inputs, self._moments, GroupMoments.merged, lambda total: total.squares
            )
        partial = functools.partial(self._extreme, kind)
        return Aggregate(inputs, partial, minimum if kind == "min" else maximum, lambda x: x)

    def _sums(self, ids: Secret, *columns: Secret) -> list[Secret]:
        """Of one chunk's float64, int64 or boolean columns. The last add up as int64."""
        if self.count == 1:
            return [where(ids == 0, x, x.dtype.type(0)).sum(keepdims=True) for x in columns]
        if self.count <= _FEW:
            batches = [[place] for place in range(len(columns))]
            dtypes = [INT32 if x.dtype == BOOL else x.dtype for x in columns]
        else:  # Columns of one dtype share a sort of the ids, so counts join the others.
            wide = next((x.dtype for x in columns if x.dtype != BOOL), INT32)
            dtypes = [wide if x.dtype == BOOL else x.dtype for x in columns]
            alike = [
                [at for at, d in enumerate(dtypes) if d == one] for one in (FLOAT64, INT64, INT32)
            ]
            batches = [own[i : i + _ABREAST] for own in alike for i in range(0, len(own), _ABREAST)]
        totals: dict[int, Secret] = {}
        for batch in batches:
            dtype = dtypes[batch[0]]
            updates = stack([columns[place].astype(dtype) for place in batch]).T
            zeros = broadcast_to(constant(0, dtype), (self.count, len(batch)))
            totals.update(zip(batch, scatter_add(zeros, ids, updates).T, strict=True))
        return [
            totals[place].astype(INT64) if x.dtype == BOOL else totals[place]
            for place, x in enumerate(columns)
        ]

    def _moments(self, ids: Secret, values: Secret) -> GroupMoments:
        sums = functools.partial(self._sums, ids)
        if self.count == 1:
            return moments_of(values, values == values, sums)
        return moments_of(values, values == values, sums, lambda means: gather(means, ids))

    def _extreme(self, kind: str, ids: Secret, values: Secret) -> Secret:
        neutral = worst(kind, values)
        if self.count <= _FEW_FOR_EXTREMES:
            each = (where(ids == slot, values, neutral) for slot in range(self.count))
            return stack([own.min() if kind == "min" else own.max() for own in each])
        ordered = Sort(0)(ids, ids)
        running = scan(kind, Sort(0)(values, ids), starts_of([ordered]))
        ends = starts_of([ordered[::-1]])[::-1]
        wide = FLOAT64 if values.dtype.kind == "f" else INT64
        found, sizes = self._sums(where(ends, ordered, -1), running.astype(wide), ends)
        return where(sizes > 0, found, neutral).astype(values.dtype)
