"""Unrolls a recurrence from one recorded turn, such as a recurrent layer from its cell.

The result is an ordinary graph, so it has gradients of any order and runs in private training.
Turns are taken in blocks. A matrix product that needs no state, such as a cell's projection of its
input, is one product for the whole block, and so is each gradient of the weights.
"""

from collections.abc import Sequence
from typing import NamedTuple

from glovebox.core.collector import paused_collector
from glovebox.core.graph import Alias, Node, ancestors
from glovebox.core.op import Batched
from glovebox.core.secret import Secret, keeps_of, node_of, record, with_gradient
from glovebox.primitives.families import Broadcasting
from glovebox.primitives.index import Slice
from glovebox.primitives.product import Matmul, multiply_stacks
from glovebox.primitives.shape import Reshape

# A block has enough rows for efficient products, and few enough for them to stay in the cache.
_BLOCK_ROWS = 512


class Turn(NamedTuple):
    """One turn, recorded on the placeholders `state` and `items`.

    It makes the `new_state`, of the same types, and the `outputs`. All else that it uses is the
    same in every turn. A custom gradient must not depend on the placeholders.
    """

    state: Sequence[Secret]
    items: Sequence[Secret]
    new_state: Sequence[Secret]
    outputs: Sequence[Secret]

    def nodes(self) -> list[Node]:
        """All that was recorded from the first placeholder on, and is needed."""
        oldest = min(node_of(x).serial for x in (*self.state, *self.items))
        results = map(node_of, (*self.new_state, *self.outputs))
        found = ancestors(results, lambda node: node.inputs if node.serial > oldest else ())
        return [node for node in found if node.serial >= oldest]

    def has_custom_gradient(self) -> bool:
        return any(isinstance(node.op, Alias) and node.op.gradient for node in self.nodes())


@paused_collector()
def scan(
    turn: Turn, state: Sequence[Secret], sequences: Sequence[Secret], count: int
) -> tuple[list[Secret], list[list[Secret]]]:
    """The state after `count` turns, and each output of every turn.

    Each turn takes its items from the first axis of the `sequences`.
    """
    items, state = list(map(node_of, turn.items)), list(state)
    varying, body = {*map(node_of, turn.state), *items}, []
    for node in turn.nodes():
        if not varying.isdisjoint(node.inputs):
            varying.add(node)
            body.append(node)
    hoisted = _hoisted(body, items, varying)
    body = [node for node in body if node not in hoisted]
    results = list(map(node_of, (*turn.new_state, *turn.outputs)))
    keeps = [keeps_of(y) for y in (*turn.new_state, *turn.outputs) if keeps_of(y)] or None
    read = dict.fromkeys([*(x for node in body for x in node.inputs), *results])
    fixed = {
        x: Secret(x, keeps)
        for x in (*read, *(x for node in hoisted for x in node.inputs))
        if x not in varying
    }
    weights = dict.fromkeys(
        node.inputs[1]
        for node in body
        if getattr(node.op, "name", None) in ("matmul", "add") and node.inputs[1] in fixed
    )
    rows = max([1, *(x.shape[0] for x in (*turn.state, *turn.items) if x.shape)])
    blocks = -(-count // max(1, _BLOCK_ROWS // rows))

    outputs: list[list[Secret]] = [[] for _ in turn.outputs]
    for block in range(blocks):
        first, last = count * block // blocks, count * (block + 1) // blocks
        stacked = {item: x[first:last] for item, x in zip(items, sequences, strict=True)}
        for node in hoisted:
            stacked[node] = _for_all_turns(node, stacked, fixed, last - first)
        # The block's own name for the weights, so that their gradient is made as the block ends.
        values = fixed | {x: with_gradient(fixed[x], _identity, (fixed[x],)) for x in weights}
        for place in range(last - first):
            values.update(zip(map(node_of, turn.state), state, strict=True))
            values.update({node: _item(x, place) for node, x in stacked.items() if node in read})
            for node in body:
                values[node] = record(node.op, tuple([values[x] for x in node.inputs]), node.type)
            state = [values[node_of(y)] for y in turn.new_state]
            for found, y in zip(outputs, turn.outputs, strict=True):
                found.append(values[node_of(y)])
    return state, outputs


def _identity(g: Secret, x: Secret) -> list[Secret]:
    return [g]


def _hoisted(body: list[Node], items: list[Node], varying: set[Node]) -> dict[Node, None]:
    """The products of items and weights, and the elementwise ops that lead to them, in order."""
    stateless = set(items)
    for node in body:
        fits = isinstance(node.op, Broadcasting) or (
            isinstance(node.op, Matmul)
            and len(node.type.shape) == 2
            and node.inputs[1] not in varying
        )
        if fits and all(x in stateless or x not in varying for x in node.inputs):
            stateless.add(node)
    products = [node for node in stateless if isinstance(node.op, Matmul)]
    found = ancestors(products, lambda node: stateless.intersection(node.inputs))
    return dict.fromkeys(node for node in found if node.inputs)


def _for_all_turns(
    node: Node, stacked: dict[Node, Secret], fixed: dict[Node, Secret], count: int
) -> Secret:
    if isinstance(node.op, Matmul):
        # With the batch as the outer axis, `rows/` can tell that the product keeps rows apart.
        left, right = stacked[node.inputs[0]].transpose(1, 0, 2), fixed[node.inputs[1]]
        return multiply_stacks(left, right).transpose(1, 0, 2)
    inputs = [Batched(stacked[x] if x in stacked else fixed[x], x in stacked) for x in node.inputs]
    result: Secret = node.op.batch((count, *node.type.shape), *inputs)
    return result


def _item(x: Secret, place: int) -> Secret:
    """`x[place]`, without the cost of parsing an index."""
    shape = x.shape[1:]
    starts, steps = (place, *[0] * len(shape)), (1,) * x.ndim
    return Reshape(shape)(Slice(starts, steps, (1, *shape))(x))
