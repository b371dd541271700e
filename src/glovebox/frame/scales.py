"""The mean and deviation by which `features` standardises a column."""

import functools
import hashlib
from dataclasses import dataclass
from typing import TypeAlias

from glovebox.core.graph import Constant, Node, Stored, Streamed, ancestors
from glovebox.core.op import Op
from glovebox.core.secret import Secret, node_of
from glovebox.core.types import FLOAT64
from glovebox.ops.elementwise import isfinite, sqrt, square
from glovebox.ops.encodings import Encoding
from glovebox.ops.select import where
from glovebox.rows.row_rules import operands


@dataclass(frozen=True, eq=False)
class SealedScale:
    """Row `place` of the statistics that the owner sealed with the table."""

    statistics: Secret
    place: int
    encoding: Encoding

    def moments(self) -> tuple[Secret, Secret]:
        mean, deviation = self.statistics[self.place]
        return mean, deviation


@dataclass(frozen=True, eq=False)
class KeptRowsScale:
    """Those of a column's finite values in the rows that `mask` keeps."""

    name: str
    values: Secret
    mask: Secret | None

    def moments(self) -> tuple[Secret, Secret]:
        values = self.values.astype(FLOAT64).reshape(len(self.values), -1)
        counted = isfinite(values) if self.mask is None else isfinite(values) & self.mask[:, None]
        count = counted.sum()
        mean = where(counted, values, 0).sum() / count
        return mean, sqrt(where(counted, square(values - mean), 0).sum() / count)

    @functools.cached_property
    def encoding(self) -> Encoding:
        """It matches that of a column which was computed in the same way from the same rows."""
        roots = [node_of(x) for x in (self.values, self.mask) if x is not None]
        return Encoding("derived", self.name, frozenset(), (_fingerprint(roots),))


Scale: TypeAlias = SealedScale | KeptRowsScale


def _fingerprint(roots: list[Node]) -> bytes:
    digests: dict[Node, bytes] = {}
    for node in ancestors(roots, operands):
        op, digest = node.op, hashlib.sha256(repr(node.type).encode())
        if isinstance(op, Constant):
            digest.update(op.value.tobytes())
        elif isinstance(op, Stored | Streamed) and op.source is not None:
            digest.update(repr((op.source.header.tables, op.column)).encode())
        elif isinstance(op, Op):
            digest.update(repr(op).encode())
        elif not node.inputs:
            digest.update(repr(node.serial).encode())
        digest.update(b"".join(digests[part] for part in operands(node)))
        digests[node] = digest.digest()
    return b"".join(digests[root] for root in roots)
