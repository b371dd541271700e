"""Functions on Secrets whose shapes are not known yet.

A framework may trace with a size of None. Ops need real sizes, so a function that meets such a
Secret is only deferred, and `resolve` calls it once the sizes are known. Everything made from a
pending Secret is pending too.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from glovebox.core import tree
from glovebox.core.graph import Node, ancestors
from glovebox.core.secret import Secret, node_of, placeholder, record
from glovebox.core.types import TensorType
from glovebox.errors import ShapeError

# Stand-ins for None, to learn a function's output types. Many small numbers divide them.
_STAND_INS = (5040, 10080)
_SHAPED = (Secret, np.ndarray)


@dataclass(eq=False)
class _DeferredCall:
    function: Callable[..., Any]
    arguments: tuple[tuple[Any, ...], dict[str, Any]]

    def run(self, substitute: Callable[[Secret], Secret]) -> Any:
        args, kwargs = tree.map_leaves(
            lambda leaf: substitute(leaf) if isinstance(leaf, Secret) else leaf, self.arguments
        )
        return self.function(*args, **kwargs)

    def secrets(self) -> tuple[Secret, ...]:
        return tuple(leaf for leaf in tree.leaves(self.arguments) if isinstance(leaf, Secret))


@dataclass(eq=False, slots=True)
class _Result:
    call: _DeferredCall
    index: int


def defer(
    function: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    types: Sequence[TensorType] | None = None,
) -> Any:
    """Record a call for later. Without `types`, find its results' types by trying some sizes."""
    call = _DeferredCall(function, (args, kwargs))
    structure: Any = None if types is None else [None] * len(types)
    if types is None:
        structure, types = _probe(call)
    inputs = call.secrets()
    results = (record(_Result(call, index), inputs, type) for index, type in enumerate(types))
    return tree.rebuild(structure, results)


def _probe(call: _DeferredCall) -> tuple[Any, list[TensorType]]:
    def attempt(size: int) -> Any:
        def stand_in(secret: Secret) -> Any:
            if getattr(node_of(secret).op, "is_size", False):
                return size
            shape = tuple(size if known is None else known for known in secret.shape)
            return placeholder(TensorType(shape, secret.dtype))

        return call.run(stand_in)

    # The unknown size may have to equal a known one. Size 1 shows that x[:5] is not always 5 long.
    shapes = [leaf.shape for leaf in tree.leaves(call.arguments) if isinstance(leaf, _SHAPED)]
    known = {size for shape in shapes for size in shape if size}
    trials, errors = {}, []
    for size in (*_STAND_INS, 1, *sorted(known - {1})):
        try:
            trials[size] = attempt(size)
        except ShapeError as error:
            errors.append(str(error).replace(str(size), "None"))
        if size == 1 and not errors:
            break
    if not trials:
        raise ShapeError(errors[0])
    # A size counts as known if no trial changed it, and if it may not be the stand-in itself.
    doubtful = set(trials) if len(trials) == 1 else set()
    types = []
    for versions in zip(*map(tree.leaves, trials.values()), strict=False):
        found = [secret.shape for secret in versions if secret.ndim == versions[0].ndim]
        sizes = map(set, zip(*found, strict=True))
        shape: Any = tuple(s.pop() if len(s) == 1 and s != doubtful else None for s in sizes)
        types.append(TensorType(shape, versions[0].dtype))
    return next(iter(trials.values())), types


def resolve(outputs: Sequence[Secret], sources: Mapping[Node, Any]) -> list[Secret]:
    """`outputs` with real shapes, given a replacement for each pending source."""
    resolved = dict(sources)
    results: dict[_DeferredCall, list[Secret]] = {}

    def substitute(secret: Secret) -> Any:
        return resolved.get(node_of(secret), secret)

    for node in ancestors([node_of(s) for s in outputs], lambda n: n.inputs if n.pending else ()):
        if isinstance(node.op, _Result):
            call = node.op.call
            if call not in results:
                results[call] = tree.leaves(call.run(substitute))
            resolved[node] = results[call][node.op.index]
    return [substitute(secret) for secret in outputs]
