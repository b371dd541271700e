"""Lets values of filtered tables out of the enclave with nothing of their dropped rows."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from glovebox.client.runtime import Runtime
from glovebox.core.secret import Secret, node_of
from glovebox.core.types import Array
from glovebox.ops.gaps import with_gaps
from glovebox.ops.mask_rules import RowMask, row_mask
from glovebox.ops.masks import mask_of, unmasked
from glovebox.ops.meaning import Meaning, has_kind, meaning_of, with_meaning
from glovebox.ops.shape import stop_gradient
from glovebox.sealed.description import MASK, NO_CODE


def kept_values(runtime: Runtime, secrets: Sequence[Secret]) -> list[Array]:
    """As `Runtime.values`, but each array has only its kept rows."""
    masks = list(map(row_mask, secrets))
    distinct = {node_of(mask.keep): mask.keep for mask in masks if mask}
    blanked = [mask.filled(x) if mask else x for x, mask in zip(secrets, masks, strict=True)]
    plain = runtime.values([*blanked, *distinct.values()])
    kept = dict(zip(distinct, plain[len(secrets) :], strict=True))

    def cut(array: Array, mask: RowMask) -> Array:
        rows = kept[node_of(mask.keep)]
        return np.compress(rows.repeat(array.shape[mask.axis] // len(rows)), array, mask.axis)

    return [cut(x, mask) if mask else x for x, mask in zip(plain, masks, strict=False)]


def with_stored_masks(values: Mapping[str, Secret]) -> dict[str, Secret]:
    """A result's arrays: the values with their dropped rows blanked, and then the masks.

    Values of one length are rows of one table. As in a DataFrame of them, a row stays if any value
    keeps it, and the values that dropped it have a gap there.
    """
    arrays, by_length = dict(values), dict[int, list[str]]()
    for name, value in values.items():
        if value.ndim:
            by_length.setdefault(len(value), []).append(name)
    for length, names in by_length.items():
        masks = {name: mask_of(values[name]) for name in names}
        shared = _union(list(masks.values()))
        for name, own in masks.items():
            if own is None:
                continue
            value = unmasked(values[name])
            if shared is not None and shared.matches(RowMask(own)):
                arrays[name] = _blanked(value, shared)
            else:
                arrays[name] = with_gaps(value, own)
        if shared is not None:
            name = f"kept of {length} rows"
            while name in arrays:
                name += "_"
            arrays[name] = with_meaning(stop_gradient(shared.keep), Meaning(MASK))
    return arrays


def _blanked(value: Secret, mask: RowMask) -> Secret:
    if (meaning := meaning_of(value)) and meaning.found:
        meaning = replace(meaning, found=node_of(mask.filled(Secret(meaning.found), True)))
    return with_meaning(mask.filled(value, NO_CODE if has_kind(value, "category") else 0), meaning)


def _union(masks: list[Secret | None]) -> RowMask | None:
    distinct: list[RowMask] = []
    for keep in masks:
        if keep is None:
            return None
        if not any(RowMask(keep).matches(other) for other in distinct):
            distinct.append(RowMask(keep))
    union = distinct[0].keep
    for other in distinct[1:]:
        union |= other.keep
    return RowMask(union)
