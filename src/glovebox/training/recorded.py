"""A step that was recorded from a real call of the user's function, written over placeholders."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from glovebox.client.session import Session
from glovebox.core.graph import Node, ancestors
from glovebox.core.secret import Secret, node_of, record
from glovebox.training.loop import Loop


@dataclass(frozen=True)
class StepGraph:
    """All that one enclave, or each of several, needs to repeat a step.

    Each step gets its own `batch` of rows, and its own `settings`, which the host works out:
    hyperparameters and seeds. `carried` pairs each piece of state with its next value, and `fixed`
    is the state that it only reads. `gradients` has each weight's placeholder, with its gradient
    as a backward pass left it, before any clipping.
    """

    batch: Sequence[Secret]
    settings: Sequence[Secret]
    carried: Sequence[tuple[Secret, Secret]]
    fixed: Sequence[Secret]
    gradients: Sequence[tuple[Secret, Secret]]
    outputs: Sequence[Secret]

    def loop(self, session: Session) -> Loop:
        return Loop(session, self.carried, [*self.batch, *self.settings], self.fixed, self.outputs)


def substitute(secrets: Sequence[Secret], replacements: Mapping[Node, Secret]) -> list[Secret]:
    """The same expressions, with other Secrets of the same types in place of some nodes."""
    new = dict(replacements)
    for node in ancestors(map(node_of, secrets), lambda node: node.inputs):
        if node not in new and any(x in new for x in node.inputs):
            inputs = tuple(new[x] if x in new else Secret(x) for x in node.inputs)
            new[node] = record(node.op, inputs, node.type)
    return [new.get(node_of(secret), secret) for secret in secrets]
