"""Makes one real call of a function, and finds out whether and how it can be replayed."""

import random
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch

from glovebox.core.types import MAX_RANK
from glovebox.torch.capturing import internals
from glovebox.torch.capturing.arguments import Arguments, StandIns
from glovebox.torch.capturing.optimizers import OptimizerTracer
from glovebox.torch.capturing.queues import drain_all
from glovebox.torch.capturing.reach import Reach
from glovebox.torch.capturing.recorder import StepRecorder
from glovebox.torch.capturing.replay import GradSlot, RecordedCall
from glovebox.torch.capturing.scalars import ScalarTape
from glovebox.torch.capturing.watch import PLAIN, Watch
from glovebox.torch.geometry import dense
from glovebox.torch.graph import LazyGraph
from glovebox.torch.reading import secret_of
from glovebox.torch.recording import draw, recording
from glovebox.torch.tensors import SecretTensor


class Trial:
    """After `run` there is either a `replay`, or an `obstacle`: why there can be none."""

    def __init__(self, function: Callable[..., Any], arguments: Arguments) -> None:
        self._function, self._arguments = function, arguments
        self._reach = Reach(function, [("an argument", thing) for thing in arguments.objects])
        self._tensors = [x for x in self._reach.tensors if isinstance(x, SecretTensor)]
        self.replay: RecordedCall | None = None
        self.obstacle: str | None = None

    def run(self) -> Any:
        given = [x for x in self._arguments.tensors if isinstance(x, SecretTensor)]
        self._check_inputs(given)
        if self.obstacle:
            return self._function(*self._arguments.args, **self._arguments.kwargs)
        graph = [*given, *self._tensors][0].store.graph
        drain_all(graph)
        for tensor in (*given, *self._tensors):
            tensor.store.fill()
        graph.cut()
        result = self._record(graph)
        graph.cut()
        return result

    def _refuse(self, reason: str) -> None:
        self.obstacle = self.obstacle or reason

    def _check_inputs(self, given: list[SecretTensor]) -> None:
        if len({tensor.store.graph for tensor in (*given, *self._tensors)}) != 1:
            self._refuse("it does not use the tensors of exactly one enclave")
        if {tensor.store for tensor in given} & {tensor.store for tensor in self._tensors}:
            self._refuse("it gets a tensor as an argument that it also has another name for")
        if any(isinstance(x, torch.Tensor) and not x.is_leaf for x in self._arguments.objects):
            self._refuse("an argument needs a gradient")
        if any(tensor.ndim == MAX_RANK for tensor in self._arguments.tensors):
            self._refuse(f"an argument has {MAX_RANK} axes")
        for label in self._reach.iterators:
            self._refuse(f"it may advance the iterator `{label}`")

    def _record(self, graph: LazyGraph) -> Any:
        recorder = StepRecorder(graph, self._refuse)
        tape = ScalarTape(recorder.scalar, self._refuse)
        optimizers = OptimizerTracer(self._reach, tape)
        leaves = [tensor for tensor in self._tensors if tensor.is_leaf]
        grads = [leaf.grad for leaf in leaves]
        draws, start = self._host_draws(), torch.get_rng_state()
        with ExitStack() as stack:
            batch = StandIns(self._arguments, recorder.batch)
            stack.callback(batch.pass_on_changes, self._refuse)
            for leaf in filter(lambda leaf: leaf.requires_grad, leaves):
                stack.enter_context(leaf.register_post_accumulate_grad_hook(recorder.gradient))
            stack.enter_context(optimizers.tracing())
            stack.enter_context(recording(recorder))
            result = self._function(*batch.args, **batch.kwargs)
            results, structure = internals.flatten(result)
            outputs = [secret_of(x) for x in results if isinstance(x, SecretTensor)]
        self._check_results(results, recorder.ran_backward)
        if self._host_draws() != draws or not _only_drew(start, recorder.seeds):
            self._refuse("it draws random numbers on the host, or sets a seed")
        if changed := self._reach.watch.changed():
            self._refuse(f"it changes `{changed}`")
        if self.obstacle:
            return result

        slots = [
            GradSlot(leaf, grad, grad is not None and recorder.used(grad.store), leaf.grad)
            for leaf, grad in zip(leaves, grads, strict=True)
            if leaf.requires_grad or grad is not None or leaf.grad is not None
        ]
        new_grads = [x.after for x in slots if x.after is not x.before and x.after is not None]
        queue = recorder.queue(outputs, [grad.store for grad in new_grads])
        self.replay = RecordedCall(
            queue,
            _watching_grads(self._reach.watch, slots),
            tape,
            len(recorder.seeds),
            optimizers.schedule,
            slots,
            [dense(x.shape, x.dtype) if isinstance(x, SecretTensor) else x for x in results],
            None if structure.is_leaf() else structure,
            self._arguments.objects,
        )
        # As from a replay, these are tensors of their own.
        copies = [x.detach().clone() if isinstance(x, SecretTensor) else x for x in results]
        return internals.unflatten(copies, structure)

    def _check_results(self, results: list[Any], ran_backward: bool) -> None:
        for leaf in results:
            if not isinstance(leaf, (SecretTensor, *PLAIN)):
                self._refuse(f"it returns a {type(leaf).__name__} that is not on the device")
            elif getattr(leaf, "requires_grad", False) and not ran_backward:
                self._refuse("its result needs a gradient: call backward inside, or use no_grad")

    def _host_draws(self) -> list[object]:
        """The states of the random generators that the function could use, but for PyTorch's."""
        others = [x for x in self._reach.generators if x is not torch.default_generator]
        return list(map(_state_of, [random, np.random, *others]))


def _watching_grads(watch: Watch, slots: list[GradSlot]) -> Watch:
    for slot in slots:
        if (grad := slot.after if slot.after is not slot.before else None) is not None:
            watch.add_attribute("a gradient", grad, "store")
        if slot.used:
            watch.add_attribute("a gradient", slot.before, "store")
    watch.remember()
    return watch


def _only_drew(start: torch.Tensor, seeds: list[bytes]) -> bool:
    """Whether those seeds are all that PyTorch's generator has given since it had that state."""
    twin = torch.Generator().set_state(start)
    same = [draw(twin).tobytes() for _ in seeds] == seeds
    return same and torch.equal(twin.get_state(), torch.get_rng_state())


def _state_of(generator: Any) -> object:
    if isinstance(generator, torch.Generator):
        return generator.get_state().tolist()
    if isinstance(generator, np.random.Generator):
        return repr(generator.bit_generator.state)
    if isinstance(generator, random.SystemRandom):
        return object()
    state = generator.getstate() if hasattr(generator, "getstate") else generator.get_state(False)
    return repr(state)
