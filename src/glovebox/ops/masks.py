"""Secrets that carry a filtered table's row mask. `mask_rules.py` says how ops treat it."""

from collections.abc import Sequence

from glovebox.core.secret import Secret
from glovebox.core.types import BOOL, require
from glovebox.errors import UnsupportedError
from glovebox.ops.mask_rules import RowMask, narrowest, row_mask, without_mask


def masked(secret: Secret, mask: Secret | None) -> Secret:
    """`secret`, of whose rows only those count that bool [rows] `mask` keeps.

    A row that either of the two has dropped already stays dropped.
    """
    if mask is None:
        return secret
    require(
        mask.dtype == BOOL and mask.ndim == 1 and secret.shape[:1] == mask.shape,
        f"a mask needs one boolean for each row of {secret.shape}, not {mask.dtype} {mask.shape}",
    )
    keep = unmasked(mask)
    for earlier in map(mask_of, (mask, secret)):
        keep = keep if earlier is None else earlier & keep
    return RowMask(keep).put_on(secret) if len(keep) else secret


def mask_of(secret: Secret) -> Secret | None:
    """bool [rows]: which of its rows count. None if all do."""
    if (mask := row_mask(secret)) is None:
        return None
    if mask.axis:
        raise UnsupportedError(
            f"this value has a filtered table's rows on axis {mask.axis}, and they are needed on "
            "the first. Move them there with gb.transpose"
        )
    return mask.entries(len(secret))


def unmasked(secret: Secret) -> Secret:
    """All rows of `secret`. Those that were dropped may hold anything."""
    return without_mask(secret)


def common_mask(secrets: Sequence[Secret]) -> Secret | None:
    """The mask of Secrets whose rows pair up. Refuses those that were filtered differently."""
    masks = [RowMask(mask) for mask in map(mask_of, secrets) if mask is not None]
    return narrowest(masks).keep if masks else None
