"""Finds the Python state that a function can get at, so that a capture can tell when it changes.

The search starts at the function and its arguments. It follows closures, containers and
attributes, and in the user's own code also the global names that it mentions.
"""

import dis
import functools
import gc
import io
import logging
import random
import sys
import weakref
from collections import deque
from collections.abc import Collection, Iterable, Iterator, MappingView
from types import CodeType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from glovebox.torch.capturing import internals
from glovebox.torch.capturing.watch import PLAIN, Watch

_LIBRARIES = {*sys.stdlib_module_names, "glovebox", "numpy", "peft", "torch", "transformers"}
_GENERATORS = random.Random | np.random.RandomState | np.random.Generator | torch.Generator
_VIEWS = MappingProxyType, MappingView
# These read tensors' values in each step, and mix those with their hyperparameters.
_READING = torch.optim.ASGD, torch.optim.Adafactor, torch.optim.LBFGS


class Reach:
    """What `function` and the other `roots` can get at now. `watch` holds its present state."""

    def __init__(self, function: Any, roots: Iterable[tuple[str, object]]) -> None:
        self._package = _package_of(getattr(function, "__module__", None))
        # The attributes and globals that the user's code mentions, and its strings.
        self._names: set[str] = set()
        self._strings: set[str] = set()
        hooks = [("a global hook", found) for found in internals.global_hooks()]
        start, known = [("the function", function), *roots, *hooks], -1
        while known < (known := len(self._names) + len(self._strings)):
            self._search(start)
        self.watch.remember()

    @staticmethod
    def is_stock(optimizer: Optimizer) -> bool:
        is_pytorchs = str(type(optimizer).step.__module__).startswith("torch.optim.")
        return is_pytorchs and not isinstance(optimizer, _READING)

    def hyperparameters(self, optimizer: Optimizer, group: dict[str, Any]) -> list[str]:
        """The keys of those that only the optimizer reads, which may change between replays."""
        read = self._strings if "param_groups" in self._names else ()
        found = [key for key, value in group.items() if _is_floats(value) and key not in read]
        return found if self.is_stock(optimizer) else []

    def counters(self, optimizer: Optimizer, state: dict[str, Any]) -> list[str]:
        """Likewise for the numbers that it keeps for a parameter, as tensors on the CPU."""
        read = self._strings if "state" in self._names else ()
        found = [key for key, value in state.items() if _is_counter(value) and key not in read]
        return found if self.is_stock(optimizer) else []

    def _search(self, roots: list[tuple[str, object]]) -> None:
        self.watch = Watch()
        self.tensors: list[torch.Tensor] = []
        self.optimizers: list[Optimizer] = []
        self.schedulers: list[LRScheduler] = []
        self.generators: list[Any] = []
        self.iterators: list[str] = []
        self._seen: dict[int, object] = {}
        self._waiting = deque(roots)
        while self._waiting:
            label, thing = self._waiting.popleft()
            if not isinstance(thing, PLAIN) and id(thing) not in self._seen:
                self._seen[id(thing)] = thing
                self._visit(label, thing)

    def _visit(self, label: str, thing: Any) -> None:
        match thing:
            case torch.Tensor():
                self.tensors.append(thing)
                self.watch.add_tensor(label, thing)
                if thing.is_leaf and thing.requires_grad:
                    self._waiting += [(label, hooks) for hooks in internals.gradient_hooks(thing)]
            case np.ndarray():
                self.watch.add_array(label, thing)
            case dict():
                self._contents(label, thing, [f"{label}[{_shown(k)}]" for k in thing])
            case list() | set() | deque():
                self._contents(label, thing, [label] * len(thing))
            case tuple() | frozenset():
                self._waiting += [(label, item) for item in thing]
            case FunctionType():
                self._function(thing)
            case MethodType():
                self._waiting += [(label, thing.__func__), ("self", thing.__self__)]
            case functools.partial():
                self._waiting += [(label, x) for x in (thing.func, thing.args, thing.keywords)]
            case property():
                self._waiting.append((label, thing.fget))
            case staticmethod() | classmethod():
                self._waiting.append((label, thing.__func__))
            case weakref.ref():
                self._waiting.append((label, thing()))
            case ModuleType():
                if self._is_users(thing.__name__):
                    self._entries(f"{label}.", vars(thing), self._names & vars(thing).keys())
            case type():
                self._class(thing)
            case LRScheduler():
                self._scheduler(label, thing)
            case _:
                self._object(label, thing)

    def _object(self, label: str, thing: Any) -> None:
        kind = type(thing)
        if isinstance(thing, _GENERATORS):
            self.generators.append(thing)
        elif isinstance(thing, io.IOBase | logging.Logger):
            return
        elif isinstance(thing, Iterator):
            self.iterators.append(label)
        elif _package_of(kind.__module__) == "glovebox":
            self._waiting.append((label, getattr(thing, "__dict__", {}).get("__wrapped__")))
        else:
            if isinstance(thing, Optimizer):
                self._optimizer(label, thing)
            self._attributes(label, thing)
            if self._may_hide_state(kind):
                parts = _Referents(thing)
                self._contents(label, parts, [label] * len(parts))
            self._waiting += [(label, kind), (label, _built_in_owner(thing))]

    def _attributes(self, label: str, thing: Any) -> None:
        """All of them, unless only the user's code can be reading them."""
        own: dict[str, Any] = getattr(thing, "__dict__", {})
        if self._is_plain_class(type(thing)):
            self._entries(f"{label}.", own, self._names | (self._strings & own.keys()))
        elif isinstance(own, dict) and own:
            self._contents(label, own, [f"{label}.{key}" for key in own])
        for name in self._names.intersection(getattr(type(thing), "__slots__", ())):
            if hasattr(thing, name):
                self._attribute(f"{label}.{name}", thing, name)

    def _class(self, kind: type) -> None:
        for base in kind.__mro__:
            if self._is_users(base.__module__):
                for name, member in vars(base).items():
                    called = callable(member) and name != "__init__"
                    hidden = name.startswith("__") or not self._is_plain_class(kind)
                    if name in self._names | self._strings or (called and hidden):
                        self._waiting.append((f"{base.__name__}.{name}", member))
                    if name in self._names and not hasattr(member, "__get__"):
                        self.watch.add_attribute(f"{base.__name__}.{name}", base, name)

    def _function(self, function: FunctionType) -> None:
        code = function.__code__
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            try:
                self._attribute(name, cell, "cell_contents")
            except ValueError:  # A variable that has no value yet.
                continue
        if self._is_users(function.__globals__.get("__name__")):
            codes = list(_nested(code))
            self._names.update(name for own in codes for name in own.co_names)
            self._strings.update(x for own in codes for x in own.co_consts if isinstance(x, str))
            self._entries("", function.__globals__, _globals_of(code))
            defaults = function.__defaults__, function.__kwdefaults__
            self._waiting.append((f"a default argument of {function.__name__}", defaults))

    def _optimizer(self, label: str, optimizer: Optimizer) -> None:
        self.optimizers.append(optimizer)
        for group in optimizer.param_groups:
            self._seen[id(group)] = group
            fixed = group.keys() - set(self.hyperparameters(optimizer, group))
            self._entries(f"{label}'s ", group, fixed)
        for state in optimizer.state.values():
            self._seen.update({id(state[k]): state[k] for k in self.counters(optimizer, state)})

    def _scheduler(self, label: str, scheduler: LRScheduler) -> None:
        self.schedulers.append(scheduler)
        self._attribute(f"{label}.optimizer", scheduler, "optimizer")
        if self._names & {"get_last_lr", "last_epoch"}:
            self._attribute(f"{label}.last_epoch", scheduler, "last_epoch")

    def _contents(self, label: str, container: Collection[Any], labels: list[str]) -> None:
        self.watch.add_container(label, container, labels)
        items = container.values() if isinstance(container, dict) else container
        self._waiting += zip(labels, items, strict=True)

    def _entries(self, prefix: str, holder: dict[str, Any], keys: Iterable[str]) -> None:
        for key in sorted(keys):
            self.watch.add_entry(prefix + key, holder, key)
            self._waiting.append((prefix + key, holder.get(key)))

    def _attribute(self, label: str, holder: object, name: str) -> None:
        self._waiting.append((label, getattr(holder, name)))
        self.watch.add_attribute(label, holder, name)

    def _may_hide_state(self, kind: type) -> bool:
        """Other packages may keep it in compiled classes, as pandas does. A view has no other."""
        foreign = _package_of(kind.__module__) not in _LIBRARIES
        return issubclass(kind, _VIEWS) or (foreign and not self._is_users(kind.__module__))

    def _is_plain_class(self, kind: type) -> bool:
        return kind is not object and all(self._is_users(x.__module__) for x in kind.__mro__[:-1])

    def _is_users(self, module: str | None) -> bool:
        """Installed packages are libraries, but for the one that the function itself is from."""
        package = _package_of(module)
        if package in _LIBRARIES:
            return False
        path = getattr(sys.modules.get(package), "__file__", None) or ""
        return package == self._package or "-packages/" not in path


class _Referents(Collection[object]):
    """What an object refers to now, by the garbage collector's account."""

    def __init__(self, holder: object) -> None:
        self._holder = holder

    def __iter__(self) -> Iterator[object]:
        return iter(gc.get_referents(self._holder))

    def __len__(self) -> int:
        return len(gc.get_referents(self._holder))

    def __contains__(self, item: object) -> bool:
        return any(item is own for own in self)


def _package_of(module: str | None) -> str:
    return (module or "").partition(".")[0]


def _built_in_owner(thing: object) -> object:
    """The list behind `losses.append`, or the generator behind `rng.normal`."""
    return getattr(thing, "__self__", None) if callable(thing) else None


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


@functools.lru_cache(1024)
def _globals_of(code: CodeType) -> frozenset[str]:
    instructions = (found for own in _nested(code) for found in dis.get_instructions(own))
    return frozenset(x.argval for x in instructions if x.opname.endswith(("_GLOBAL", "_NAME")))


def _shown(key: object) -> str:
    return repr(key) if isinstance(key, str | int) else "..."


def _is_floats(value: object) -> bool:
    if isinstance(value, tuple):
        return bool(value) and all(isinstance(item, float) for item in value)
    return isinstance(value, float)


def _is_counter(value: Any) -> bool:
    is_tensor = type(value) is torch.Tensor and value.is_cpu and not value.requires_grad
    return is_tensor and not value.ndim and value.dtype in (torch.float32, torch.float64)
