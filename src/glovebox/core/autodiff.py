"""Reverse-mode differentiation. Gradients are Secrets, so they differentiate again."""

from collections.abc import Iterator, Sequence
from typing import Any

from glovebox.core import tree
from glovebox.core.collector import paused_collector
from glovebox.core.cotangents import Cotangent, Use
from glovebox.core.cotangents import full as full
from glovebox.core.graph import Alias, Node, ancestors
from glovebox.core.pending import defer
from glovebox.core.registry import opaque
from glovebox.core.secret import Secret, keeps_of, node_of, type_of
from glovebox.errors import ShapeError


@opaque
def grad(y: Secret, xs: Any) -> Any:
    """The gradient of the float scalar `y` for each Secret in `xs`, in the structure of `xs`.

    A Secret that `y` does not depend on gets zeros.
    """
    sources = tree.leaves(xs)
    for secret in (y, *sources):
        if not isinstance(secret, Secret):
            raise ShapeError(
                f"grad: expected a Secret, got {type(secret).__name__}. Pass the value through "
                "box.encrypt first, and compute with the Secret that it returns"
            )
        if secret.dtype.kind != "f":
            raise ShapeError(f"grad: only floats have gradients, got {type_of(secret)}")
    if y.shape:
        raise ShapeError(f"grad: y must be a scalar, got shape {y.shape}; reduce it with gb.sum")
    if any(node_of(secret).pending for secret in (y, *sources)):
        found = defer(grad, (y, sources), {}, [type_of(secret) for secret in sources])
        return tree.rebuild(xs, found)
    grads = vjp([y], sources, [full(type_of(y), 1)])
    return tree.rebuild(
        xs,
        (full(type_of(x), 0) if g is None else g for x, g in zip(sources, grads, strict=True)),
    )


@paused_collector()
def vjp(
    outputs: Sequence[Secret], sources: Sequence[Secret], cotangents: Sequence[Secret]
) -> list[Secret | None]:
    """Pull `cotangents` back from `outputs` to `sources`. None where no gradient arrives."""
    wanted = {node_of(source) for source in sources}
    nodes = on_paths([node_of(secret) for secret in outputs], wanted)
    keeps = [keeps_of(secret) for secret in (*outputs, *sources)]
    totals = {node: Cotangent(node.type) for node in nodes}
    # For each node that a gradient has reached: the row mask that all of its parts had, if any.
    # The totals carry none. They hold zeros in rows that a part has dropped and their node has not.
    arrived: dict[Node, Any] = {}

    def arrivals(nodes: Sequence[Node], parts: Sequence[Any]) -> Iterator[tuple[int, Node, Any]]:
        """Each of `parts` is an `InputGrad`."""
        for position, (node, part) in enumerate(zip(nodes, parts, strict=True)):
            if part is not None and node in totals:
                mask = node_of(part).row_mask if isinstance(part, Secret) else None
                earlier = arrived.setdefault(node, mask)
                if earlier and not (mask and mask.matches(earlier)):
                    arrived[node] = None
                if mask and node.row_mask and mask.matches(node.row_mask):
                    yield position, node, mask.taken_off(part)  # The total gets it again.
                else:
                    yield position, node, mask.filled(part) if mask else part

    for _, node, part in arrivals([node_of(secret) for secret in outputs], cotangents):
        totals[node].add(part)
    for node in reversed(nodes):
        inputs = differentiable_inputs(node)
        if node not in arrived or totals.keys().isdisjoint(inputs):
            continue
        g, operands = totals[node].total(), [Secret(x, keeps) for x in inputs]
        if mask := node.row_mask or _passable(arrived[node], node):
            g = mask.put_on(g)  # Or zero times a dropped row's NaN would reach the weights.
        if isinstance(node.op, Alias):
            assert node.op.gradient is not None
            for _, x, part in arrivals(inputs, node.op.gradient(g, *operands)):
                totals[x].add(_bare(part))
        else:
            parts = node.op.gradient(g, Secret(node, keeps), *operands)
            for position, x, part in arrivals(inputs, parts):
                if mask:
                    totals[x].add(_bare(part))
                else:
                    totals[x].add_use(Use(node, g, operands, part), position)

    def gradient_of(node: Node) -> Secret:
        total = totals[node].total()
        return node.row_mask.put_on(total) if node.row_mask else total

    return [gradient_of(node) if node in arrived else None for node in map(node_of, sources)]


def _bare(part: Any) -> Any:
    """A part that adds to a total adds nothing for dropped rows, so the sum needs no mask."""

    def add_to(total: Secret) -> Secret:
        mask = node_of(added := part(total)).row_mask
        bare: Secret = mask.taken_off(added) if mask else added
        return bare

    return part if isinstance(part, Secret) else add_to


def _passable(mask: Any, node: Node) -> Any:
    """The row mask of a node's gradient, if it has one and the node treats those rows apart."""
    if mask is None:
        return None
    if isinstance(node.op, Alias):
        return mask if node.inputs[1:] == node.inputs[:1] else None
    shapes = [x.type.shape for x in node.inputs]
    return mask if node.op.row_axes(mask.axis, len(mask.keep), node.type.shape, *shapes) else None


def differentiable_inputs(node: Node) -> tuple[Node, ...]:
    if node.type.dtype.kind != "f":
        return ()
    return node.inputs[1:] if isinstance(node.op, Alias) else node.inputs


def on_paths(outputs: Sequence[Node], wanted: set[Node]) -> list[Node]:
    """The float nodes that carry a gradient from `outputs` to one of `wanted`, oldest first."""
    # Nothing older than every source can depend on one, so a long history is not walked.
    oldest = min((node.serial for node in wanted), default=0)
    found: dict[Node, None] = {}
    for node in ancestors(outputs, lambda n: differentiable_inputs(n) if n.serial > oldest else ()):
        if node.type.dtype.kind == "f" and (
            node in wanted or any(arg in found for arg in differentiable_inputs(node))
        ):
            found[node] = None
    return list(found)
