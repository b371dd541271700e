"""Counts that a result's owners must see, since an error would show them to the host.

A join's count of duplicate keys is one. It follows the join's values through every run and spool,
and goes into each result that depends on them. The host alone tracks this, so it guards against
mistakes and not against the host.
"""

import warnings
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from glovebox.core.graph import Streamed
from glovebox.core.program import Program
from glovebox.core.secret import Secret, node_of
from glovebox.sealed.description import describe_duplicates


class Caveat(NamedTuple):
    """`count` is the Handle of an int64 scalar. `subject` is "left" or "right", and the keys."""

    subject: str
    count: Any


def add_caveat(runtime: Any, values: Sequence[Secret], count: Secret, subject: str) -> None:
    """The values must be stored or spooled, and have all the labels of `count`.

    If the grants let the host see the count, it is warned now.
    """
    (handle,) = runtime.handles([count])
    for node in map(node_of, values):
        own = node.op.source.handle if isinstance(node.op, Streamed) else node.op.handle
        own.caveats = union([own.caveats, (Caveat(subject, handle),)])
    if handle.free and (rows := int(runtime.session.download([handle])[0])):
        warnings.warn(describe_duplicates(subject, rows), stacklevel=4)


def union(groups: Iterable[tuple[Caveat, ...]]) -> tuple[Caveat, ...]:
    return tuple(dict.fromkeys(caveat for group in groups for caveat in group))


def propagate(program: Program, inputs: Sequence[Any], carried: int) -> list[tuple[Caveat, ...]]:
    """The caveats of each output, which pass as labels do, also around a loop."""
    given = [getattr(item, "caveats", ()) for item in inputs]
    while any(given):
        found = given.copy()
        for _, args in program.instructions:
            found.append(union(found[arg] for arg in args))
        outputs = [found[output] for output in program.outputs]
        again = [union(pair) for pair in zip(given[:carried], outputs, strict=False)]
        if again == given[:carried]:
            return outputs
        given[:carried] = again
    return [()] * len(program.outputs)
