"""The fit: rounds of trees on the gradients of a loss."""

import operator
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np

from glovebox.client.runtime import Runtime
from glovebox.core import tree
from glovebox.core.secret import Secret, constant, placeholder
from glovebox.core.types import BOOL, FLOAT32, INT32, Array, TensorType
from glovebox.ops.order import argmin
from glovebox.ops.select import where
from glovebox.ops.shape import concatenate
from glovebox.training.loop import Loop
from glovebox.trees.bins import Bins
from glovebox.trees.compiling import Compiler
from glovebox.trees.forest import Forest
from glovebox.trees.growing import Draw, FirstPass, Grower, Grown
from glovebox.trees.inputs import Examples
from glovebox.trees.losses import loss_for
from glovebox.trees.settings import Settings
from glovebox.trees.sharding.costs import FitSize
from glovebox.trees.sharding.store import sharded_stores
from glovebox.trees.steps import SEED_WORDS, LossSum, TargetSums, Trees
from glovebox.trees.store import Chunk, RowStore, Sweeper, WholeRows, open_store
from glovebox.wire.codec import NoRoomError

# An evaluation set is read once a round and not once a level, so it keeps only this part of memory.
_EVALUATION_PART = 8
# The training rows may keep all of it. But the host can only estimate what else is needed, as the
# kernels' memory grows with the enclave's threads. So a fit that is refused begins again with less.
_TRAINING_PARTS = 1, 4
# Finished rounds are joined when they are in so many pieces.
_MOST_PIECES = 64


class BinnedRows(NamedTuple):
    """Lazy and row-wise. A target is a number or a class's, and NaN where a row does not count."""

    binned: Secret
    targets: Secret
    weights: Secret | None = None


class BinCounts(NamedTuple):
    """Each column's count of bins, whether they are categories, and the bins that a set holds."""

    bins: Sequence[int]
    categorical: Sequence[bool]
    set_bins: int


def boost(
    settings: Settings,
    bins: Bins,
    train: Examples,
    evaluation: Examples | None,
    progress: Callable[[int], None],
) -> tuple[Forest, Secret | None]:
    """The forest, and with an `evaluation` set its loss after each round, as float32 [rounds].

    The trees after `best_round` then have zeros for columns, sets, leaves and gains. `progress` is
    told how many rounds are done.
    """
    rows = [
        BinnedRows(bins.apply(own.features), own.targets, own.weights)
        for own in (train, evaluation)
        if own is not None
    ]
    return boost_binned(
        train.features.runtime,
        settings,
        None if train.classes is None else train.classes.count,
        BinCounts(bins.sizes(train.features), bins.categorical.tolist(), bins.count),
        rows,
        progress,
    )


def boost_binned(
    runtime: Runtime,
    settings: Settings,
    classes: int | None,
    counts: BinCounts,
    rows: Sequence[BinnedRows],
    progress: Callable[[int], None],
) -> tuple[Forest, Secret | None]:
    """As `boost`, from the training rows and maybe the evaluation rows."""
    for part in _TRAINING_PARTS:
        try:
            return _Booster(runtime, settings, classes, counts).run(rows, part, progress)
        except NoRoomError as error:
            detail = str(error)
        except BaseException as error:
            # A notebook keeps the last traceback, whose frames would keep chunks and histograms.
            traceback.clear_frames(error.__traceback__)
            raise
    raise NoRoomError(
        "the enclave has too little memory for these trees. A level's histograms grow with "
        "2**max_depth, max_bins, the columns and the classes: lower one of those, drop Secrets "
        f"that are no longer needed, or raise `serve --memory`. In detail: {detail}"
    )


def best_round(losses: Secret) -> Secret:
    """The first with the least loss, from 0. It is the last if no evaluation row counts."""
    is_number = losses == losses
    return where(is_number.sum() > 0, argmin(where(is_number, losses, np.inf)), len(losses) - 1)


class _GrownRounds(NamedTuple):
    grown: Grown
    # The evaluation set's weighted sum of losses, if there is one.
    loss: tuple[Secret, ...]


class _Booster:
    """Where it takes `stores`, those are the training rows and maybe the evaluation rows."""

    def __init__(
        self, runtime: Runtime, settings: Settings, classes: int | None, counts: BinCounts
    ) -> None:
        self._runtime, self._settings, self._loss = runtime, settings, loss_for(classes)
        self._bins, self._columns = tuple(counts.bins), len(counts.bins)
        self._grower = Grower(settings, self._loss, *counts)
        self._random = np.random.default_rng(settings.random_state)

    def run(
        self, rows: Sequence[BinnedRows], part: int, progress: Callable[[int], None]
    ) -> tuple[Forest, Secret | None]:
        """The training rows keep at most 1 / `part` of the memory."""
        if (least := self._grower.least_bytes) > (limit := self._runtime.session.sizes.limit):
            raise NoRoomError(f"they take over {least:,} bytes, and the enclave has {limit:,}")
        with ExitStack() as stack:
            stores = self._open(stack, rows, part)
            totals = [store.sweep(TargetSums(self._loss), None) for store in stores]
            weights, sums = zip(*totals, strict=True)
            base = self._loss.base(sums[0] / weights[0]).astype(FLOAT32)
            start = FirstPass(*self._runtime.materialize([base, weights[0]]))
            whole = [s.whole() if isinstance(s, RowStore) else None for s in stores]
            if chunks := [chunk for chunk in whole if chunk is not None and all(whole)]:
                pieces = self._in_loops(chunks, start)
            else:
                pieces = self._by_passes(stores, start)
            grown, losses = self._gathered(pieces, progress)
        forest = Forest._make([*(x.reshape(-1, *x.shape[2:]) for x in grown), start.base])
        if not losses:
            return Forest(*self._runtime.materialize(forest)), None
        mean = (losses[0] / weights[1]).astype(FLOAT32)
        *fields, mean = self._runtime.materialize([*_up_to(forest, best_round(mean)), mean])
        return Forest(*fields), mean

    def _open(self, stack: ExitStack, rows: Sequence[BinnedRows], part: int) -> list[Sweeper]:
        runtime, outputs, grower = self._runtime, self._loss.outputs, self._grower
        # Joining the finished rounds copies them.
        beside = grower.most_bytes + 2 * self._settings.n_estimators * grower.grown_bytes
        sets = [[column for column in own if column is not None] for own in rows]
        size = FitSize(self._settings, outputs, self._bins, beside, part)
        if on_members := stack.enter_context(sharded_stores(runtime, sets, size)):
            return on_members
        # The training rows come last, and take what memory is left.
        held = [
            stack.enter_context(open_store(runtime, own, outputs, beside, _EVALUATION_PART))
            for own in sets[1:]
        ]
        return [stack.enter_context(open_store(runtime, sets[0], outputs, beside, part)), *held]

    def _empty_trees(self) -> Trees:
        """They stand for the round before the first, so that all rounds have the same programs."""
        outputs, leaves = self._loss.outputs, 2**self._settings.max_depth
        columns = np.zeros((outputs, leaves - 1), INT32)
        sets = np.zeros((outputs, leaves - 1, self._grower.words), INT32)
        return Trees(
            *map(self._runtime.upload, (columns, sets, np.zeros((outputs, leaves), FLOAT32)))
        )

    def _round(
        self,
        stores: Sequence[Sweeper],
        call: Callable[..., Any],
        start: FirstPass,
        last: Trees,
        draw: Draw,
    ) -> _GrownRounds:
        grown = self._grower.grow(stores[0], call, start, last, draw)
        shared = start.base, grown.trees
        return _GrownRounds(
            grown, tuple(held.sweep(LossSum(self._loss), shared) for held in stores[1:])
        )

    def _by_passes(self, stores: Sequence[Sweeper], start: FirstPass) -> Iterator[_GrownRounds]:
        """One round at a time, with a first axis of rounds."""
        call, last = Compiler(self._runtime), self._empty_trees()
        for _ in range(self._settings.n_estimators):
            draw = Draw(*self._runtime.materialize(list(map(constant, self._draw()))))
            found = self._round(stores, call, start, last, draw)
            last = found.grown.trees
            yield tree.map_leaves(lambda x: x[None], found)

    def _in_loops(self, chunks: list[Chunk], start: FirstPass) -> Iterator[_GrownRounds]:
        """Several rounds at a time. A round is one program, which the enclave repeats."""
        runtime, last = self._runtime, self._empty_trees()
        state = runtime.handles([*last, *(chunk.margins for chunk in chunks)])
        old = [placeholder(handle.type) for handle in state]
        trees, margins = Trees(*old[: len(last)]), old[len(last) :]
        stores = [WholeRows(c._replace(margins=x)) for c, x in zip(chunks, margins, strict=True)]
        draw = Draw(
            placeholder(TensorType((SEED_WORDS,), INT32)),
            placeholder(TensorType((self._loss.outputs, self._columns), BOOL)),
        )
        found = self._round(stores, operator.call, start, trees, draw)
        new = [*found.grown.trees, *(store.chunk.margins for store in stores)]
        loop = Loop(runtime.session, list(zip(old, new, strict=True)), draw, [], tree.leaves(found))
        rounds = self._settings.n_estimators
        for done in range(0, rounds, loop.steps_per_round_trip):
            steps = min(loop.steps_per_round_trip, rounds - done)
            draws = zip(*(self._draw() for _ in range(steps)), strict=True)
            state, outputs = loop.run(steps, [*state, *map(np.stack, draws)])
            yield tree.rebuild(found, map(runtime.stored, outputs))

    def _draw(self) -> tuple[Array, Array]:
        """The next round's Draw, as arrays."""
        seed = self._random.integers(-(2**31), 2**31, SEED_WORDS, INT32)
        count = max(1, int(self._settings.colsample_bytree * self._columns + 0.5))
        allowed = np.tile(np.arange(self._columns) < count, (self._loss.outputs, 1))
        return seed, self._random.permuted(allowed, axis=1)

    def _gathered(
        self, pieces: Iterator[_GrownRounds], progress: Callable[[int], None]
    ) -> _GrownRounds:
        kept, done = list[_GrownRounds](), 0
        for piece in pieces:
            kept.append(piece)
            if len(kept) == _MOST_PIECES:
                kept = [self._joined(kept)]
            progress(done := done + len(piece.grown.leaves))
        return self._joined(kept)

    def _joined(self, pieces: list[_GrownRounds]) -> _GrownRounds:
        fields = [concatenate(own) for own in zip(*map(tree.leaves, pieces), strict=True)]
        joined: _GrownRounds = tree.rebuild(pieces[0], self._runtime.materialize(fields))
        return joined


def _up_to(forest: Forest, last_round: Secret) -> Forest:
    is_kept = (np.arange(len(forest.leaves)) // forest.outputs <= last_round)[:, None]
    return forest._replace(
        columns=where(is_kept, forest.columns, 0),
        sets=where(is_kept[..., None], forest.sets, 0),
        leaves=where(is_kept, forest.leaves, 0),
        gains=where(is_kept, forest.gains, 0),
    )
