"""The host's end of private measurements: noisy sums over a table's rows, by public keys.

The enclave checks all of this again, and trusts none of it.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

import numpy as np

from glovebox.client.runtime import Runtime
from glovebox.client.session import Handle
from glovebox.core import gaussian_dp
from glovebox.core.lower import encode, lower
from glovebox.core.program import Program, check
from glovebox.core.secret import Secret, constant
from glovebox.core.types import FLOAT64, INT32, Array, require
from glovebox.errors import EnclaveError, PolicyError
from glovebox.ops.masks import common_mask, unmasked
from glovebox.primitives.index import scatter_add
from glovebox.primitives.select import Where
from glovebox.primitives.shape import Broadcast
from glovebox.rows.source import Source
from glovebox.rows.stored_chunks import StoredChunks
from glovebox.training.private import Privacy, shortest_decimal
from glovebox.wire.codec import NoRoomError
from glovebox.wire.requests import MeasureRequest, MeasureRowsRequest

# Rows are clipped to a norm this much larger, so that rounding shrinks none that is at the bound.
_SLACK = 1 + 2.0**-20
# Larger microbatches are no faster.
_MAX_MICROBATCH, _MAX_WORKING_BYTES = 1 << 15, 64 << 20


class KeyedSum(NamedTuple):
    """For each key in [0, size), the sum of `values` over the rows that have it.

    `values` is [rows] or [rows, width], and `keys` integers [rows], both row-by-row functions of
    one table. Without keys there is one sum. A filter's dropped rows and other keys add nothing.
    Up to a width of about four, one for each column is faster than one of their stack.
    """

    values: Secret
    keys: Secret | None = None
    size: int = 1


class Noisy(NamedTuple):
    values: Array  # float64 [size] or [size, width]
    deviation: float  # Of the noise in each element.


def deviation(privacy: Privacy, share: float = 1, norm: float = 1, rows_per_unit: int = 1) -> float:
    """What a measurement's would be. Past some 100 million rows, the enclave adds a little."""
    _check_part(share, norm)
    noise = gaussian_dp.noise_for(*_budget(privacy)) / math.sqrt(share)
    return float(norm) * _SLACK * (1 + gaussian_dp.ROUNDING) * rows_per_unit * noise


class PrivateCall:
    """Spends `privacy` once, on measurements of one table whose shares add up to at most 1.

    The first measurement is checked, planned and given its memory, and only then is the budget
    debited. A later one that is refused or interrupted does not use up its share.
    """

    def __init__(self, runtime: Runtime, privacy: Privacy) -> None:
        require(isinstance(privacy, Privacy), "privacy must be a gb.Privacy(epsilon, delta)")
        self._runtime, self._session, self._privacy = runtime, runtime.session, privacy
        self._handle: Handle | None = Handle(runtime.session)
        # The table, once the call is paid for.
        self._source: Source | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._handle = None
        self._session.flush()

    def measure(self, sums: Sequence[KeyedSum], share: float = 1, norm: float = 1) -> list[Noisy]:
        """A row's values in all `sums` are clipped together to the L2 norm `norm`.

        A row adds nothing to any sum if a value of it that counts is NaN or infinite.
        """
        if self._handle is None:
            raise EnclaveError("this private call has ended; start another")
        _check_part(share, norm)
        require(sums, "a measurement needs a sum")
        parts = list(map(_operands, sums))
        secrets = [x for own in parts for x in own if x is not None]
        require(len(set(map(len, secrets))) == 1, "a measurement's sums need the same rows")
        chunks = StoredChunks(self._runtime, secrets)
        if self._source not in (None, chunks.source):
            raise PolicyError("a private call is about one table. Make another for this one")
        found = iter(chunks.values)
        vector = [
            _row_term(one.size, chunks.wanted, *(None if x is None else next(found) for x in own))
            for one, own in zip(sums, parts, strict=True)
        ]
        id = self._handle.id
        self._begin(id, chunks, vector, float(share), float(norm) * _SLACK)
        starts = chunks.starts
        for start in starts:
            columns = chunks.chunk(start)
            reply = self._session.call(MeasureRowsRequest(id, _ids(columns), start == starts[-1]))
            del columns  # Two chunks are never in the enclave at once.
        flat = np.split(np.array(reply.sums), np.cumsum([term.size for term in vector])[:-1])
        return [
            Noisy(own.reshape(one.size, *one.values.shape[1:]), reply.deviation)
            for own, one in zip(flat, sums, strict=True)
        ]

    def _begin(
        self, id: int, chunks: StoredChunks, vector: list[Secret], share: float, norm: float
    ) -> None:
        program, sources = lower(vector, chunks.inputs)
        assert chunks.source.names is not None
        room = min(_MAX_WORKING_BYTES, self._session.sizes.limit // 8)
        for rows in _microbatches(chunks.rows, room // _row_bytes(program, len(chunks.inputs))):
            request = MeasureRequest(
                id=id,
                table=chunks.source.names.label.id,
                privacy=None if self._source else _budget(self._privacy),
                define=encode(program),
                columns=len(chunks.inputs) - 1,
                constants=_ids(sources[len(chunks.inputs) :]),
                rows=rows,
                share=share,
                norm=norm,
                spare=chunks.bytes,
            )
            try:
                self._session.call(request)
                break
            except NoRoomError:
                if rows == 1:
                    raise
        self._source = chunks.source


def _budget(privacy: Privacy) -> tuple[float, float]:
    return shortest_decimal(privacy.epsilon), shortest_decimal(privacy.delta)


def _check_part(share: float, norm: float) -> None:
    require(0 < share <= 1, f"a measurement's share must be above 0 and at most 1, not {share}")
    require(0 < norm < math.inf, f"a measurement's norm must be above 0 and finite, not {norm}")


def _operands(one: KeyedSum) -> tuple[Secret, Secret | None, Secret | None]:
    """Its values, its keys and its filter's mask, none of which carries a mask."""
    values, keys, size = one
    require(
        values.ndim in (1, 2) and all(values.shape[1:]),
        f"a sum's values must be [rows] or [rows, width], not {values.shape}",
    )
    require(size > 0 and (keys is not None or size == 1), f"a sum of size {size} needs keys")
    if keys is None:
        return unmasked(values), None, common_mask([values])
    require(
        keys.dtype.kind == "i" and keys.shape == values.shape[:1],
        f"a sum's keys must be an integer for each row, not {keys.dtype} {keys.shape}",
    )
    return unmasked(values), unmasked(keys), common_mask([values, keys])


def _row_term(size: int, wanted: Secret | None, *parts: Secret | None) -> Secret:
    """[size, width]: zeros but for the row's values at its key. The enclave never builds it."""
    values, key, kept = parts
    assert values is not None
    ids = constant([0], INT32) if key is None else key
    for keep in (kept, wanted):
        if keep is not None:
            ids = Where()(keep, ids, constant(-1, ids.dtype))
    zeros = Broadcast((int(size), values.size))(constant(0, FLOAT64))
    return scatter_add(zeros, ids, values.astype(FLOAT64).reshape(1, values.size))


def _row_bytes(program: Program, cells: int) -> int:
    """About what a microbatch takes for each row. Most values are fused, and take nothing."""
    types, first = check(program), len(program.inputs)
    sums = [program.instructions[y - first].args for y in program.outputs]
    by_row = set(range(cells))
    for value, (_, args) in enumerate(program.instructions, first):
        if not by_row.isdisjoint(args) and value not in program.outputs:
            by_row.add(value)
    held = sum(type.nbytes for type in types[:cells])
    held += sum(types[updates].nbytes + 8 for _, _, updates in sums)
    return 64 + held + 3 * max(types[value].nbytes for value in by_row)


def _microbatches(rows: int, most: int) -> Iterator[int]:
    """Sizes that divide a chunk about evenly: the best, and then smaller ones."""
    rows, most = max(1, rows), max(1, min(most, _MAX_MICROBATCH))
    size = math.ceil(rows / math.ceil(rows / most))
    while size > 1:
        yield size
        size //= 8
    yield 1


def _ids(items: Sequence[Handle | Array]) -> list[int | Array]:
    return [item.id if isinstance(item, Handle) else item for item in items]
