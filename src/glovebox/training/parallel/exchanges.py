"""Carries out collectives as rounds of messages, and says what that costs.

Either every shard adds the same terms in the same order, or only one shard adds them. So all
shards get the same bits.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from glovebox.core.autodiff import full
from glovebox.core.graph import Node
from glovebox.core.secret import Secret, node_of, placeholder, type_of
from glovebox.core.types import DType, TensorType
from glovebox.primitives.shape import concatenate
from glovebox.training.parallel.partition import Collective

# In nanoseconds, as benchmarks/pool_training.py measures them on one machine: for a round, for each
# message that a shard opens in it, and for each byte that it seals or opens.
ROUND_TIME, MESSAGE_TIME, BYTE_TIME = 10_000_000, 2_000_000, 5.5


class Round(NamedTuple):
    """A shard publishes `sent`. `received` has placeholders for what it gets, by sender."""

    sent: list[Secret]
    received: dict[int, list[Secret]]


class Exchange:
    """One shard's `rounds` for independent collectives, and their `results`."""

    def __init__(self, collectives: Sequence[Collective], shard: int, shards: int) -> None:
        self._shard, self._shards = shard, shards
        self.rounds: list[Round] = []
        self.results: dict[Node, Secret] = {}
        gathers = [own for own in collectives if own.widths]
        # The sums of each dtype travel as one vector.
        sums: dict[DType, list[Collective]] = {}
        for own in collectives:
            if not own.widths:
                sums.setdefault(own.operand.dtype, []).append(own)
        vectors = [concatenate([x.operand.reshape(-1) for x in group]) for group in sums.values()]
        size = sum(type_of(vector).nbytes for vector in vectors)
        if vectors and _halving_time(size, shards) < _direct_time(size, shards):
            self._send_to_all(gathers, [])
            totals = self._halve_and_double(vectors)
        else:
            totals = self._send_to_all(gathers, vectors)
        for group, total in zip(sums.values(), totals, strict=True):
            ends = itertools.accumulate((own.result.size for own in group), initial=0)
            for own, (start, stop) in zip(group, itertools.pairwise(ends), strict=True):
                self.results[node_of(own.result)] = total[start:stop].reshape(own.result.shape)

    def _send_to_all(self, gathers: list[Collective], vectors: list[Secret]) -> list[Secret]:
        """One round, in which each shard opens every other's message. Gives the vectors' sums."""
        if not (sent := [*(own.operand for own in gathers), *vectors]):
            return []
        messages = [
            sent if shard == self._shard else _expected(gathers, vectors, shard)
            for shard in range(self._shards)
        ]
        others = {shard: own for shard, own in enumerate(messages) if shard != self._shard}
        self.rounds.append(Round(sent, others))
        terms = list(zip(*messages, strict=True))
        for own, parts in zip(gathers, terms, strict=False):
            self.results[node_of(own.result)] = concatenate(parts, 1)
        return [sum(parts[1:], parts[0]) for parts in terms[len(gathers) :]]

    def _halve_and_double(self, vectors: list[Secret]) -> list[Secret]:
        """A reduce-scatter and an all-gather, for any number of shards (Träff, 2024).

        A shard sends about twice its vectors' size, however many shards there are. It cuts them
        into a block for each, counting from its own, and passes on the far half until one is left.
        """
        shard, shards = self._shard, self._shards
        held = [_rotated(_in_blocks(vector, shards), shard) for vector in vectors]
        halvings = _halvings(shards)
        for many, few in halvings:
            received = self._pass_on([x[few:many] for x in held], (shard - few) % shards)
            held = [
                _joined(x[: many - few] + new, x[many - few : few])
                for x, new in zip(held, received, strict=True)
            ]
        for many, few in reversed(halvings):
            received = self._pass_on([x[: many - few] for x in held], (shard + few) % shards)
            held = list(map(_joined, held, received))
        return [_rotated(x, -shard % shards).reshape(-1) for x in held]

    def _pass_on(self, sent: list[Secret], sender: int) -> list[Secret]:
        received = [placeholder(type_of(x)) for x in sent]
        self.rounds.append(Round(sent, {sender: received}))
        return received


def exchange_time(collectives: Sequence[Collective], shards: int) -> float:
    """About how many nanoseconds a shard spends on an Exchange."""
    gathered = sum(type_of(own.operand).nbytes for own in collectives if own.widths)
    summed = sum(type_of(own.operand).nbytes for own in collectives if not own.widths)
    apart = _halving_time(summed, shards) + (_direct_time(gathered, shards) if gathered else 0)
    return min(apart, _direct_time(gathered + summed, shards))


def _direct_time(size: int, shards: int) -> float:
    return ROUND_TIME + (shards - 1) * MESSAGE_TIME + shards * size * BYTE_TIME


def _halving_time(size: int, shards: int) -> float:
    rounds, sent = 2 * len(_halvings(shards)), 2 * size * (shards - 1) / shards
    return rounds * (ROUND_TIME + MESSAGE_TIME) + 2 * sent * BYTE_TIME


def _halvings(shards: int) -> list[tuple[int, int]]:
    """How many blocks a shard holds before and after each round of the reduce-scatter."""
    counts = [shards]
    while counts[-1] > 1:
        counts.append(-(-counts[-1] // 2))
    return list(itertools.pairwise(counts))


def _expected(gathers: list[Collective], vectors: list[Secret], shard: int) -> list[Secret]:
    types = [
        TensorType((len(own.operand), own.widths[shard]), own.operand.dtype)
        for own in gathers
        if own.widths
    ]
    return list(map(placeholder, [*types, *map(type_of, vectors)]))


def _in_blocks(vector: Secret, blocks: int) -> Secret:
    padding = full(TensorType((-len(vector) % blocks,), vector.dtype), 0)
    return _joined(vector, padding).reshape(blocks, -1)


def _rotated(blocks: Secret, first: int) -> Secret:
    return _joined(blocks[first:], blocks[:first])


def _joined(first: Secret, second: Secret) -> Secret:
    return concatenate([first, second]) if len(second) else first
