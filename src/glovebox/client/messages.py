"""Sealed values that say what they are for, so that one message cannot pass for another.

The purpose is part of each value's name, in the header that opening a parcel authenticates.
"""

from collections.abc import Sequence

from glovebox.client import parcels
from glovebox.client.parcels import Parcel
from glovebox.client.session import Handle, Session
from glovebox.errors import IntegrityError, PolicyError

_STEP_UNDONE = "The model is as it was after an earlier whole step"


def addressed(purpose: str, values: Sequence[Handle]) -> dict[str, Handle]:
    """What to seal."""
    return {_name(purpose, place): value for place, value in enumerate(values)}


def opened(
    session: Session, purpose: str, parcel: Parcel, outcome: str = _STEP_UNDONE
) -> list[Handle]:
    """Raises IntegrityError unless the parcel is whole, and was sealed for this purpose."""
    try:
        first = parcel.header.arrays[0].name if parcel.header.kind == "checkpoint" else None
        if first != _name(purpose, 0):
            raise IntegrityError("it was sealed for another run, step or shard")
        return list(parcels.unseal(session, parcel).values())
    except (IntegrityError, PolicyError) as error:
        raise type(error)(
            f"a message between the pool's members was refused, in place of {purpose}: {error}. "
            + outcome
        ) from None


def _name(purpose: str, place: int) -> str:
    return f"{purpose}, value {place}"
