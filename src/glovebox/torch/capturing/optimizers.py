"""Optimizers and schedulers while a step is recorded.

Inside `optimizer.step()`, hyperparameters and step counts are numbers on a tape. A scheduler is
not recorded at all: each replay calls it.
"""

import functools
import operator
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from glovebox.torch.capturing import internals
from glovebox.torch.capturing.reach import Reach
from glovebox.torch.capturing.scalars import ScalarTape, TracedCounter, TracedNumber


class OptimizerTracer:
    def __init__(self, reach: Reach, tape: ScalarTape) -> None:
        self._reach, self._tape = reach, tape
        # What a replay must call, in order.
        self.schedule: list[Callable[[], object]] = []
        self._scheduled: list[Optimizer] = []
        self._in_scheduler = False
        self._counters: dict[int, TracedCounter] = {}
        self._first_counts: dict[tuple[str, float, torch.dtype], TracedCounter] = {}
        self._swapped: list[tuple[dict[str, Any], str, Any]] = []
        self._expected = self._settings()

    @contextmanager
    def tracing(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.callback(self._restore)
            for optimizer in self._reach.optimizers:
                stack.enter_context(optimizer.register_step_pre_hook(self._before_step))
                stack.enter_context(internals.first_after_step(optimizer, self._restore))
            for scheduler in self._reach.schedulers:
                vars(scheduler)["step"] = functools.partial(self._schedule, scheduler)
                stack.callback(vars(scheduler).pop, "step")
            yield
        self._require_expected()

    def _before_step(self, optimizer: Optimizer, *_: object) -> None:
        if optimizer in self._scheduled:
            self._tape.refuse("it calls scheduler.step() before optimizer.step()")
        tape = self._tape
        for group in optimizer.param_groups:
            for key in self._reach.hyperparameters(optimizer, group):
                value: Any = tape.apply(_current, group, key)
                if isinstance(group[key], tuple):
                    places = range(len(group[key]))
                    value = tuple(tape.apply(operator.getitem, value, at) for at in places)
                self._swap(group, key, value)
            if self._reach.is_stock(optimizer):
                for key in {"foreach", "fused"} & group.keys():
                    self._swap(group, key, False)
        for state in optimizer.state.values():
            for key in self._reach.counters(optimizer, state):
                self._swap(state, key, self._counter(key, state[key]))

    def _counter(self, key: str, plain: torch.Tensor) -> TracedCounter:
        """Counts that are equal now are taken to stay so, and share their arithmetic."""
        if id(plain) not in self._counters:
            counter = self._counters[id(plain)] = TracedCounter.of(self._tape, plain)
            first = self._first_counts.setdefault((key, plain.item(), plain.dtype), counter)
            start = self._tape.apply(operator.getitem, first.cell, 0)
            if counter is not first and counter.number == start:
                counter.number, counter.spare = start, first.spare
        return self._counters[id(plain)]

    def _swap(self, holder: dict[str, Any], key: str, value: object) -> None:
        self._swapped.append((holder, key, holder[key]))
        holder[key] = value

    def _restore(self, *_: object) -> None:
        while self._swapped:
            holder, key, plain = self._swapped.pop()
            stand_in = isinstance(holder[key], TracedNumber | TracedCounter | tuple | bool)
            if stand_in:  # Otherwise the step's closure has assigned to it.
                holder[key] = plain

    def _schedule(self, scheduler: LRScheduler, *args: Any, **kwargs: Any) -> Any:
        call = functools.partial(type(scheduler).step, scheduler, *args, **kwargs)
        if self._in_scheduler:
            return call()
        if any(isinstance(x, torch.Tensor) for x in (*args, *kwargs.values())):
            self._tape.refuse("it passes a tensor to a scheduler")
        self._require_expected()
        self.schedule.append(call)
        self._scheduled.append(scheduler.optimizer)
        self._in_scheduler = True
        try:
            return call()
        finally:
            self._in_scheduler, self._expected = False, self._settings()

    def _settings(self) -> list[object]:
        found: list[object] = [scheduler.last_epoch for scheduler in self._reach.schedulers]
        for optimizer in self._reach.optimizers:
            for group in optimizer.param_groups:
                found += [group[key] for key in self._reach.hyperparameters(optimizer, group)]
        return found

    def _require_expected(self) -> None:
        if self._settings() != self._expected:
            self._tape.refuse("it changes a hyperparameter other than by scheduler.step()")


def _current(group: dict[str, Any], key: str) -> Any:
    if isinstance(value := group[key], float | int | tuple):
        return value
    raise TypeError(key)
