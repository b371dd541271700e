"""The figures of every round of training, kept in the enclave as columns."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from glovebox.client.runtime import Runtime
from glovebox.core.secret import Secret, constant
from glovebox.ops.shape import concatenate

# So many blocks of one length are joined into one, so that a long run holds few values.
_MERGED = 8
# About what the enclave counts for a small value, and how many of them a column holds at most.
_BYTES_PER_VALUE, _VALUES = 1024, 3 * _MERGED


class _Block(NamedTuple):
    rows: int
    columns: dict[str, Secret]


class SecretHistory:
    """One row for each round. A figure that a round lacks is NaN."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._blocks: list[_Block] = []

    def __len__(self) -> int:
        return sum(block.rows for block in self._blocks)

    @staticmethod
    def bytes_for(rounds: int, figures: int) -> int:
        """About what a history takes in the enclave, while it is of an ordinary length."""
        return figures * min(rounds, _VALUES) * _BYTES_PER_VALUE

    def add(self, figures: Mapping[str, Secret]) -> None:
        self._blocks.append(_Block(1, {name: figure[None] for name, figure in figures.items()}))

    def compact(self) -> None:
        """Call between rounds. It makes a request once in several."""
        blocks = self._blocks
        while len(blocks) >= _MERGED and blocks[-_MERGED].rows == blocks[-1].rows:
            columns = _joined(blocks[-_MERGED:])
            values = self._runtime.materialize(list(columns.values()))
            rows = sum(block.rows for block in blocks[-_MERGED:])
            blocks[-_MERGED:] = [_Block(rows, dict(zip(columns, values, strict=True)))]

    def columns(self) -> dict[str, Secret]:
        return _joined(self._blocks)


def _joined(blocks: Sequence[_Block]) -> dict[str, Secret]:
    def part(block: _Block, name: str, like: Secret) -> Secret:
        if name in block.columns:
            return block.columns[name]
        dtype = like.dtype if like.dtype.kind == "f" else np.dtype(np.float64)
        return constant(np.full((block.rows, *like.shape[1:]), np.nan, dtype))

    samples = {name: column for block in blocks for name, column in block.columns.items()}
    return {
        name: concatenate([part(block, name, like) for block in blocks])
        for name, like in samples.items()
    }
