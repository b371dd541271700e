"""How an optimizer takes a private run's noisy gradients.

SGD, Adam and AdamW are recorded once, and the enclave repeats them for many steps in a round trip.
Any other optimizer may keep state in Python, so its own `step` is called for each gradient.
"""

import copy
import inspect
import sys
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch

from glovebox.client.session import Handle
from glovebox.core.secret import Secret
from glovebox.core.types import require
from glovebox.errors import UnsupportedError
from glovebox.torch import internals
from glovebox.torch.graph import LazyGraph
from glovebox.torch.taping import DeviceValues, StorageVariable, taping
from glovebox.torch.tensors import SecretTensor, tensor_of
from glovebox.training.variables import Variable, VariableTape

# About the enclave's memory for the plan of one weight's update.
_PROGRAM_BYTES = 1 << 16
_RECORDED = (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW)
_UNRECORDED_OPTIONS = ("dampening", "capturable", "fused", "differentiable")


class Update:
    """Calls the optimizer's `step` after each step of the run, whose state is the gradients."""

    most_steps = 1

    def __init__(self, optimizer: Any, graph: LazyGraph) -> None:
        self.optimizer, self.graph, self.values = optimizer, graph, DeviceValues(graph)
        self.weights = _trained(optimizer)

    def record(self, gradients: Sequence[Secret | None], tape: VariableTape) -> None:
        for weight, gradient in zip(self.weights, gradients, strict=True):
            if gradient is not None:
                tape.write(StorageVariable(weight.store), gradient)

    def rehearse(self, written: Collection[Variable]) -> tuple[dict[Variable, Handle], int]:
        """Take a step on a copy, so that an optimizer which cannot run fails before it is paid for.

        Returns the copy's weights, which have the label of all that the optimizer uses, and the
        bytes that a step needs.
        """
        trial = _copied(self.optimizer)
        pairs = zip(self.weights, _trained(trial), strict=True)
        twins = {StorageVariable(weight.store): twin for weight, twin in pairs}
        trial.zero_grad()
        for variable, twin in twins.items():
            twin.grad = torch.ones_like(twin) if variable in written else None
        trial.step()
        found = self.values.handles([StorageVariable(twin.store) for twin in twins.values()])
        slots = [x for own in trial.state.values() for x in own.values() if torch.is_tensor(x)]
        size = sum(x.numel() * x.element_size() for x in (*self.weights, *slots))
        return dict(zip(twins, found, strict=True)), 3 * size + _PROGRAM_BYTES * len(twins)

    def apply(self, state: Mapping[Variable, Handle], steps: int) -> None:
        """Take the run's state after so many more steps."""
        rest = dict(state)
        self.optimizer.zero_grad()
        for weight in self.weights:
            if gradient := rest.pop(StorageVariable(weight.store), None):
                weight.grad = tensor_of(self.graph, self.graph.runtime.stored(gradient))
        self.values.advance(rest)
        self.optimizer.step()
        self.optimizer.zero_grad()


class _RecordedUpdate(Update):
    """The run's state is the weights and the optimizer's slots."""

    most_steps = sys.maxsize

    def __init__(self, optimizer: Any, graph: LazyGraph) -> None:
        super().__init__(optimizer, graph)
        self._slots: dict[torch.Tensor, dict[str, torch.Tensor]] = {}

    def record(self, gradients: Sequence[Secret | None], tape: VariableTape) -> None:
        given = {w: g for w, g in zip(self.weights, gradients, strict=True) if g is not None}
        groups, twins = [], {weight: weight.detach() for weight in given}
        for group in self.optimizer.param_groups:
            own = [weight for weight in group["params"] if weight in given]
            self._slots.update((weight, self._slots_of(weight, group)) for weight in own)
            # A capturable optimizer computes its bias corrections from a step on the device.
            options = {"capturable": True, "foreach": False, "fused": False}
            plain = {name: value for name, value in group.items() if name != "param_names"}
            groups.append({**plain, **options, "params": [twins[weight] for weight in own]})
        recorded = type(self.optimizer)(groups)
        recorded.state.update((twins[weight], dict(own)) for weight, own in self._slots.items())
        with taping(self.graph, tape):
            for weight, gradient in given.items():
                twins[weight].grad = tensor_of(self.graph, gradient)
            recorded.step()

    def rehearse(self, written: Collection[Variable]) -> tuple[dict[Variable, Handle], int]:
        return {}, 0

    def apply(self, state: Mapping[Variable, Handle], steps: int) -> None:
        self.values.advance(state)
        internals.mark_stepped(self.optimizer)
        self.optimizer.zero_grad()
        for weight, slots in self._slots.items():
            own = self.optimizer.state[weight]
            if "step" in slots:
                own.setdefault("step", torch.zeros((), device="cpu")).add_(steps)
            own.update((name, slot) for name, slot in slots.items() if name != "step")

    def _slots_of(self, weight: torch.Tensor, group: dict[str, Any]) -> dict[str, torch.Tensor]:
        """The weight's state on the device. All that is missing starts at zero."""
        own, slots = self.optimizer.state.get(weight, {}), {}
        names = ["momentum_buffer"] if group.get("momentum") else []
        if "betas" in group:
            names = ["exp_avg", "exp_avg_sq", *["max_exp_avg_sq"] * group["amsgrad"]]
            step = torch.as_tensor(own.get("step", 0))
            slots["step"] = step.to(weight.device, torch.float64, copy=True)
        for name in names:
            old = own.get(name)
            slots[name] = torch.zeros_like(weight) if old is None else old.to(weight.device)
        return slots


def update_for(optimizer: Any, graph: LazyGraph) -> Update:
    weights = _trained(optimizer)
    require(weights, "the optimizer has no weight with requires_grad=True, so nothing would train")
    for weight in weights:
        require(
            weight.device == graph.device,
            f"the optimizer has a weight on {weight.device}, and the data is on {graph.device}. "
            "Call model.to(gb.torch.device(box)) first",
        )
        require(
            weight.geometry == weight.store.geometry,
            "a private run cannot train a weight that is a view of another tensor; clone() it",
        )
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    if isinstance(optimizer, torch.optim.SparseAdam) or (
        closure and closure.default is closure.empty
    ):
        raise UnsupportedError(
            f"a private run gives the optimizer one dense, noisy gradient in each step, and "
            f"{type(optimizer).__name__} needs more. Use another, such as SGD or Adam"
        )
    return (_RecordedUpdate if _can_record(optimizer) else Update)(optimizer, graph)


def _can_record(optimizer: Any) -> bool:
    """Dampening treats the first step apart, and a capturable Adam divides by its rate."""
    if type(optimizer) not in _RECORDED or internals.has_step_hooks(optimizer):
        return False
    for group in optimizer.param_groups:
        rate = group["lr"]
        if torch.is_tensor(rate) or not rate or any(map(group.get, _UNRECORDED_OPTIONS)):
            return False
    return True


def _trained(optimizer: Any) -> list[SecretTensor]:
    weights = (weight for group in optimizer.param_groups for weight in group["params"])
    return list(dict.fromkeys(weight for weight in weights if weight.requires_grad))


def _copied(optimizer: Any) -> Any:
    """Without hooks and schedulers, but with a subclass's attributes, which `deepcopy` drops."""
    memo: dict[int, Any] = {}
    twin = copy.deepcopy(optimizer, memo)
    for name, value in vars(optimizer).items():
        if name not in vars(twin) and name != "step":
            setattr(twin, name, copy.deepcopy(value, memo))
    return twin
