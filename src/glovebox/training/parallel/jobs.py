"""What a member does in a data-parallel round trip. Each holds a whole replica of the state."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from glovebox.client.messages import addressed, opened
from glovebox.client.parcels import Parcel
from glovebox.client.programs import unpacked
from glovebox.client.seat import Seat
from glovebox.client.session import Handle
from glovebox.core.collector import paused_collector
from glovebox.core.secret import constant
from glovebox.core.types import Array
from glovebox.ops.shape import stack
from glovebox.primitives.index import gather
from glovebox.training.parallel.partition import BatchSplit, Partition
from glovebox.training.parallel.reading import RowCache, ShardReader, ShardRows
from glovebox.training.parallel.stages import ShardStep, shard_step


class Trip(NamedTuple):
    """A round trip. `replica` and `scope` are names in `seat.state`, and `run` is never reused."""

    replica: str
    scope: str
    run: str
    program: int
    steps: int

    def purpose(self, what: str) -> str:
        return f"run {self.run}, {what}"

    def message(self, step: int, stage: int, shard: int) -> str:
        return self.purpose(f"step {step}, round {stage}, shard {shard}")


class TripKeys(NamedTuple):
    """The keys of a round trip's values. Those `sent` come with it, and the others are held."""

    carried: list[Hashable]
    fixed: list[Hashable]
    shared: list[Hashable]
    sent: list[Hashable]
    # All that the driver still has.
    live: set[Hashable]


class Supply(NamedTuple):
    """A shard's scanned inputs. Each is that column of its `rows`, or else the next one dealt."""

    columns: list[int | None]
    rows: ShardRows | None
    dealt: Parcel | None


@dataclass
class _MemberReplica:
    """What stays from one round trip to the next."""

    rows: RowCache
    values: dict[Hashable, Handle] = field(default_factory=dict)
    steps: dict[tuple[int, int], ShardStep] = field(default_factory=dict)


@dataclass
class _ShardState:
    columns: list[int | None]
    reader: ShardReader | None
    dealt: list[Handle]
    values: dict[int, Handle | Array] = field(default_factory=dict)


@dataclass
class _TripState:
    """`states` has the state before the latest step and after it, since that may be taken again."""

    states: dict[int, list[Handle]]
    fixed: list[Handle]
    shared: list[Handle]
    shards: dict[int, _ShardState] = field(default_factory=dict)
    collected: dict[int, list[Handle]] = field(default_factory=dict)


def begin(seat: Seat, trip: Trip, keys: TripKeys, sent: Parcel | None) -> None:
    replica = seat.state.setdefault(trip.replica, _MemberReplica(RowCache(seat)))
    values = replica.values = {key: x for key, x in replica.values.items() if key in keys.live}
    if sent is not None:
        values.update(
            zip(keys.sent, opened(seat.session, trip.purpose("state"), sent), strict=True)
        )
    carried, fixed, shared = ([values[key] for key in own] for own in keys[:3])
    seat.state[trip.scope] = _TripState({0: carried}, fixed, shared)
    for key in keys.carried:
        values.pop(key, None)


@paused_collector()
def learn(seat: Seat, trip: Trip, program: bytes, split: BatchSplit, shard: int) -> list[list[int]]:
    """Prepare a shard's stages. Gives the shards whose messages each stage begins with."""
    step = shard_step(Partition(unpacked(program), split, shard))
    seat.state[trip.replica].steps[trip.program, shard] = step
    return [[], *(list(stage.received) for stage in step.stages[:-1])]


def take_shard(seat: Seat, trip: Trip, shard: int, supply: Supply) -> None:
    own, reader, dealt = seat.state[trip.scope], None, []
    if supply.rows is not None:
        reader = ShardReader(seat, seat.state[trip.replica].rows, supply.rows, own.shared)
    if supply.dealt is not None:
        dealt = opened(seat.session, trip.purpose(f"rows of shard {shard}"), supply.dealt)
    own.shards[shard] = _ShardState(supply.columns, reader, dealt)


def run_stage(
    seat: Seat, trip: Trip, step: int, number: int, shard: int, messages: Sequence[Parcel]
) -> Parcel | None:
    """Open the last round's messages, compute, and seal the next. The last stage ends the step."""
    own: _TripState = seat.state[trip.scope]
    plan: ShardStep = seat.state[trip.replica].steps[trip.program, shard]
    held, stage = own.shards[shard], plan.stages[number]
    if number == 0:
        own.states.pop(step - 1, None)
        inputs = [*own.states[step], *_scanned(seat, held, step), *own.fixed]
        held.values = {**plan.constants, **dict(zip(plan.inputs, inputs, strict=True))}
    else:
        senders = plan.stages[number - 1].received.items()
        for (sender, numbers), parcel in zip(senders, messages, strict=True):
            received = opened(seat.session, trip.message(step, number - 1, sender), parcel)
            held.values.update(zip(numbers, received, strict=True))
    reads, key = [held.values[x] for x in stage.reads], (trip.replica, trip.program, shard, number)
    handles = seat.session.run(stage.program, reads, list(stage.makes.values()), key=key)
    made = dict(zip(stage.makes, handles, strict=True))
    held.values = {x: value for x, value in (held.values | made).items() if x in stage.keeps}
    results = [made[x] for x in stage.results]
    if number + 1 < len(plan.stages):
        return seat.seal(addressed(trip.message(step, number, shard), results))
    carried = len(own.states[step])
    own.states[step + 1], own.collected[step] = results[:carried], results[carried:]
    return None


def keep_state(seat: Seat, trip: Trip) -> None:
    """The next round trip may start from this one's last state."""
    state = seat.state[trip.scope].states[trip.steps]
    seat.state[trip.replica].values.update(((trip.run, at), x) for at, x in enumerate(state))


def hand_back(seat: Seat, trip: Trip) -> Parcel:
    """The last state, and then each collected output of all the steps."""
    own, runtime = seat.state[trip.scope], seat.runtime
    outputs = zip(*[own.collected[step] for step in range(trip.steps)], strict=True)
    stacked = runtime.handles([stack(list(map(runtime.stored, each))) for each in outputs])
    return seat.seal(addressed(trip.purpose("result"), [*own.states[trip.steps], *stacked]))


def forget_replica(seat: Seat, name: str) -> None:
    seat.state.pop(name, None)


def _scanned(seat: Seat, shard: _ShardState, step: int) -> list[Handle]:
    runtime = seat.runtime
    batch = shard.reader.batch(step) if shard.reader else []
    dealt = iter(runtime.handles([gather(runtime.stored(x), constant(step)) for x in shard.dealt]))
    return [next(dealt) if column is None else batch[column] for column in shard.columns]
