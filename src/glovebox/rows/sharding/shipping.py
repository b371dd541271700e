"""Values and programs in a form that can travel between the driver and the members."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from glovebox.client.caveats import Caveat
from glovebox.client.messages import addressed, opened
from glovebox.client.parcels import Parcel
from glovebox.client.programs import packed, unpacked
from glovebox.client.runtime import Runtime
from glovebox.client.session import Handle, Session, made_resident
from glovebox.client.team import Team
from glovebox.core.graph import Node
from glovebox.core.lower import lower
from glovebox.core.program import Program
from glovebox.core.secret import Secret, type_of
from glovebox.core.types import Array, TensorType

# A larger plain operand goes to each member's enclave once, and not with each run.
_INLINE_BYTES = 1 << 12
_OUTCOME = "The call has no result"
_unpacked = functools.lru_cache(maxsize=16)(unpacked)


class Shipment(NamedTuple):
    """Sealed values, and each one's caveats. Those have the id of their count on the driver."""

    parcel: Parcel
    caveats: list[tuple[Caveat, ...]]

    def open(self, session: Session, purpose: str) -> list[Handle]:
        """Raises IntegrityError unless the values are whole, and were sealed for this purpose."""
        values = opened(session, purpose, self.parcel, _OUTCOME)
        for value, own in zip(values, self.caveats, strict=True):
            value.caveats = own
        return values


class BoundProgram(NamedTuple):
    """A program and its last inputs. Each is an array, or a place among a pass's shared values."""

    code: bytes
    operands: list[Array | int]
    types: list[TensorType]

    @property
    def program(self) -> Program:
        return _unpacked(self.code)

    def inputs(self, first: Sequence[Handle | Array], shared: list[Handle]) -> list[Handle | Array]:
        return [*first, *(shared[x] if isinstance(x, int) else x for x in self.operands)]

    def run(
        self, session: Session, first: Sequence[Handle | Array], shared: list[Handle]
    ) -> list[Handle]:
        return session.run(self.program, self.inputs(first, shared), self.types, key=self.code)


class Shipper:
    """The driver's end of one pass. It gathers the `shared` values, which every member needs."""

    def __init__(self, runtime: Runtime, team: Team) -> None:
        self._runtime, self._team = runtime, team
        self.shared: dict[Handle, int] = {}
        self._counts: dict[int, Handle] = {}

    def program(self, outputs: Sequence[Secret], inputs: Sequence[Secret]) -> BoundProgram:
        """The program for `outputs`, from these placeholders."""
        program, sources = lower(outputs, inputs)
        return self.bind(program, sources[len(inputs) :], list(map(type_of, outputs)))

    def bind(
        self, program: Program, sources: Sequence[Any], types: list[TensorType]
    ) -> BoundProgram:
        return BoundProgram(
            packed(program), list(map(self._operand, made_resident(sources))), types
        )

    def send(self, purpose: str, values: Sequence[Handle]) -> Shipment:
        self._counts.update((own.count.id, own.count) for x in values for own in x.caveats)
        numbered = [tuple(Caveat(subject, n.id) for subject, n in x.caveats) for x in values]
        parcel = self._team.seal(self._runtime, addressed(purpose, values))
        if 0 < parcel.nbytes <= self._runtime.session.sizes.piece:
            # Each piece would take a request to open.
            parcel = parcel._replace(pieces=[np.concatenate(parcel.pieces)])
        return Shipment(parcel, numbered)

    def receive(self, purpose: str, shipment: Shipment) -> list[Handle]:
        values = shipment.open(self._runtime.session, purpose)
        for x in values:
            x.caveats = tuple(Caveat(subject, self._counts[id]) for subject, id in x.caveats)
        return values

    def _operand(self, source: Handle | Array | Node) -> Array | int:
        if isinstance(source, Node):
            (source,) = self._runtime.handles([Secret(source)])
        elif isinstance(source, np.ndarray):
            if source.nbytes <= _INLINE_BYTES:
                return source
            (source,) = self._runtime.session.upload([source])
        return self.shared.setdefault(source, len(self.shared))
