"""Divides a table's rows in two, as for training and testing."""

from numbers import Real

import numpy as np

from glovebox.core.secret import constant, node_of
from glovebox.core.types import Array
from glovebox.errors import TableError
from glovebox.frame.relation import Relation
from glovebox.primitives.index import gather


def shuffled(relation: Relation, fraction: float, seed: int | None) -> tuple[Relation, Relation]:
    """Parts whose rows the host knows."""
    cut = _cut(relation.rows, fraction)
    # RandomState, because NumPy never changes its stream.
    order = np.random.RandomState(seed).permutation(relation.rows)
    return _taken(relation, order[:cut]), _taken(relation, order[cut:])


def _cut(rows: int, fraction: float) -> int:
    if not isinstance(fraction, Real) or not 0 < fraction < 1:
        raise TableError(f"the fraction must lie between 0 and 1, not {fraction!r}")
    cut = round(rows * fraction)
    if cut in (0, rows):
        raise TableError(f"splitting {rows} rows at {fraction} leaves one part empty")
    return cut


def _taken(relation: Relation, rows: Array) -> Relation:
    streamed = any(node_of(secret).streamed for secret in relation.secrets)
    chosen = constant(rows) if streamed else relation.runtime.upload(rows)
    return relation.with_secrets([gather(secret, chosen) for secret in relation.secrets])
