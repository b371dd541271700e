"""Cuts one shard's step into stages: the programs that it runs between two rounds of messages."""

from collections.abc import Sequence
from typing import NamedTuple

from glovebox.core.graph import Constant, Node, ancestors
from glovebox.core.op import View
from glovebox.core.program import Instruction, Program
from glovebox.core.secret import Secret, node_of
from glovebox.core.types import Array, TensorType
from glovebox.training.parallel.exchanges import Exchange, Round
from glovebox.training.parallel.partition import Collective, Partition
from glovebox.training.recorded import substitute


class Stage(NamedTuple):
    """Values are known by numbers. The last stage's `results` are the step's outputs.

    Any other's are its message. After it, the shard has the values `received` from each sender.
    """

    program: Program
    reads: list[int]
    makes: dict[int, TensorType]
    results: list[int]
    received: dict[int, list[int]]
    # What the later stages need of all that the shard has after this one.
    keeps: set[int]


class ShardStep(NamedTuple):
    inputs: list[int]
    constants: dict[int, Array]
    stages: list[Stage]


def needed_nodes(partition: Partition) -> list[Node]:
    """All that the outputs depend on, also through collectives."""
    operands = {node_of(own.result): (node_of(own.operand),) for own in partition.collectives}
    return ancestors(map(node_of, partition.outputs), lambda n: operands.get(n, n.inputs))


def levels(partition: Partition) -> list[list[Collective]]:
    """The collectives that are needed. Each depends only on those of earlier levels."""
    collectives = {node_of(own.result): own for own in partition.collectives}
    depths: dict[Node, int] = {}
    found: dict[int, list[Collective]] = {}
    for node in needed_nodes(partition):
        if (own := collectives.get(node)) is not None:
            depths[node] = depths[node_of(own.operand)] + 1
            found.setdefault(depths[node], []).append(own)
        else:
            depths[node] = max((depths[x] for x in node.inputs), default=0)
    return [found[depth] for depth in sorted(found)]


def shard_step(partition: Partition) -> ShardStep:
    rounds = _rounds(partition)
    # A value is computed by the first stage that needs it. A view is made again, to save a copy.
    computed: set[Node] = set()
    visited: list[tuple[list[Node], list[Node]]] = []
    for sent, _ in rounds:
        nodes = ancestors(map(node_of, sent), lambda node: () if node in computed else node.inputs)
        reads = [node for node in nodes if node in computed or not node.inputs]
        made = [node for node in nodes if node not in computed and node.inputs]
        computed.update(node for node in made if not isinstance(node.op, View))
        visited.append((reads, made))
    stages: list[Stage] = []
    later: set[int] = set()
    for own, (reads, made) in reversed(list(zip(rounds, visited, strict=True))):
        stages.append(_stage(own, reads, made, later))
        later = later | set(stages[-1].reads)
    read = (node for reads, _ in visited for node in reads)
    constants = {node.serial: node.op.value for node in read if isinstance(node.op, Constant)}
    return ShardStep(_numbers(partition.inputs), constants, stages[::-1])


def _rounds(partition: Partition) -> list[Round]:
    """In place of the collectives. A last one, which receives nothing, has the outputs."""
    rounds, waiting, outputs = list[Round](), levels(partition), partition.outputs
    while waiting:
        exchange = Exchange(waiting.pop(0), partition.shard, partition.split.shards)
        rounds += exchange.rounds
        operands = [own.operand for level in waiting for own in level]
        new = iter(substitute([*operands, *outputs], exchange.results))
        waiting = [[own._replace(operand=next(new)) for own in level] for level in waiting]
        outputs = list(new)
    return [*rounds, Round(outputs, {})]


def _stage(own: Round, reads: list[Node], made: list[Node], later: set[int]) -> Stage:
    places = {node: place for place, node in enumerate([*reads, *made])}
    kept = [node for node in made if node.serial in later]
    outputs = list(dict.fromkeys([*map(node_of, own.sent), *kept]))
    program = Program(
        tuple(node.type for node in reads),
        tuple(Instruction(node.op, tuple(places[x] for x in node.inputs)) for node in made),
        tuple(places[node] for node in outputs),
    )
    return Stage(
        program,
        reads=[node.serial for node in reads],
        makes={node.serial: node.type for node in outputs},
        results=_numbers(own.sent),
        received={sender: _numbers(values) for sender, values in own.received.items()},
        keeps=later,
    )


def _numbers(secrets: Sequence[Secret]) -> list[int]:
    return [node_of(secret).serial for secret in secrets]
