"""A random sample of the rows that count, drawn without learning which those are.

Row i competes for slot i % SAMPLE_ROWS, and the row that counts and has the highest of some public
random priorities gets it. So a filter that keeps few rows loses almost none of them. Rows
with fewer rivals are likelier to be drawn, which makes bins a little less even. The sample depends
on neither the enclave's memory nor the size of its chunks.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from glovebox.client.runtime import Runtime
from glovebox.client.workspace import working
from glovebox.core.secret import Secret, constant
from glovebox.core.types import FLOAT32
from glovebox.ops.order import sort
from glovebox.ops.select import where
from glovebox.ops.shape import concatenate
from glovebox.rows.feed import Feed
from glovebox.rows.rowwise import RowWise

# A power of 3 divides into chunks of many sizes, and shares few factors with the period of a
# filter such as "every Monday" or "one row in 1,000".
SAMPLE_ROWS = 3**10
# About what the work on one sampled value takes in the enclave.
_BYTES_PER_VALUE = 32


def spread_rows(rows: int) -> Secret:
    """A random row from each of SAMPLE_ROWS equal stretches of more rows than that."""
    bounds = np.arange(SAMPLE_ROWS + 1) * rows // SAMPLE_ROWS
    return constant(np.random.default_rng(0).integers(bounds[:-1], bounds[1:]))


def sorted_samples(runtime: Runtime, parts: Sequence[Secret], keep: Secret) -> Iterator[Secret]:
    """The columns of the `parts`, each [rows, some] of floats, as [few columns, slots] at a time.

    Each column is sorted, and ends with its NaNs and those of the slots that no row took.
    """
    slots, sizes = min(len(keep), SAMPLE_ROWS), runtime.session.sizes
    few = max(1, sizes.chunk // (slots * _BYTES_PER_VALUE))
    for batch in _batches(parts, max(1, sizes.window // (slots * 8))):
        pieces = _sample(runtime, batch, keep)
        for first in range(0, len(pieces[0]), few):
            values = concatenate([piece[first : first + few] for piece in pieces], axis=1)
            yield runtime.materialize([sort(values, 1)])[0]


def _batches(parts: Sequence[Secret], width: int) -> Iterator[list[Secret]]:
    """The same columns in order, at most `width` of them at a time."""
    batch: list[Secret] = []
    room = width
    for part in parts:
        done = 0
        while done < part.shape[1]:
            batch.append(part[:, done : done + room])
            done, room = done + batch[-1].shape[1], room - batch[-1].shape[1]
            if not room:
                yield batch
                batch, room = [], width
    if batch:
        yield batch


def _sample(runtime: Runtime, parts: list[Secret], keep: Secret) -> list[Secret]:
    """[columns, slots], in pieces along the slots, from one pass over the rows."""
    random = np.random.default_rng(0)
    pieces: dict[int, list[Secret]] = {}
    with working(runtime.session):
        feed = Feed(runtime, RowWise([concatenate(parts, axis=1), keep]))
        feed.chunk_rows = step = _chunk_rows(feed.chunk_rows)
        for number, handles in enumerate(feed.chunks(feed.in_order(step))):
            values, kept = map(runtime.stored, handles)
            priorities = where(kept, constant(random.random(len(kept), FLOAT32)), -1)
            place = number % (SAMPLE_ROWS // step)
            pieces[place] = runtime.materialize(_winners(values, priorities, pieces.get(place)))
    return [values.T for values, _ in pieces.values()]


def _chunk_rows(most: int) -> int:
    rows = SAMPLE_ROWS
    while rows > most:
        rows //= 3
    return rows


def _winners(values: Secret, priorities: Secret, held: list[Secret] | None) -> list[Secret]:
    """The slots' values and priorities after a chunk, which may reach only the first slots."""
    if held is None:
        return [where((priorities >= 0)[:, None], values, np.nan), priorities]
    rows = len(values)
    wins = priorities > held[1][:rows]
    new = [where(wins[:, None], values, held[0][:rows]), where(wins, priorities, held[1][:rows])]
    if rows == len(held[1]):
        return new
    return [concatenate([own, old[rows:]]) for own, old in zip(new, held, strict=True)]
