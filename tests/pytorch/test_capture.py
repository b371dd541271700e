"""Each script runs twice: in eager PyTorch on the CPU, and captured on the enclave."""

import copy
import itertools
import random
import types

import numpy as np
import pandas as pd
import pytest
import torch
from support import record_requests
from torch import nn
from torch.nn.functional import cross_entropy
from torch.optim import lr_scheduler

import glovebox as gb
from glovebox.core import tree
from glovebox.core.graph import ancestors
from glovebox.core.secret import node_of

pytestmark = pytest.mark.filterwarnings("error:The captured")

RANDOM = np.random.default_rng(0)
X, Y = RANDOM.normal(size=(43, 3)).astype("f4"), RANDOM.integers(0, 2, 43)
SCALE = 1.0


class Side:
    """What a script is given. `real_calls` counts the calls that were not replays."""

    def __init__(self, box, device, captured, layers):
        torch.manual_seed(0)
        self.device, self._captured, self._counts = device, captured, []
        self.model = nn.Sequential(nn.Linear(3, 4), *layers(), nn.Tanh(), nn.Linear(4, 2))
        self.model.to(device)
        if device == "cpu":
            rows = torch.utils.data.TensorDataset(torch.tensor(X), torch.tensor(Y))
            self.loader = torch.utils.data.DataLoader(rows, 8, shuffle=True)
        else:
            self.loader = gb.torch.DataLoader([box.encrypt(X), Y], 8, shuffle=True)

    def capture(self, function):
        return gb.torch.capture(function) if self._captured else function

    def batches(self, count):
        epochs = itertools.chain.from_iterable(itertools.repeat(self.loader))
        return itertools.islice(epochs, count)

    def step_for(self, optimizer, scheduler=None):
        model = self.model

        def step(xb, yb, weight=1.0):
            optimizer.zero_grad()
            loss = weight * SCALE * cross_entropy(model(xb), yb)
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.3)
            optimizer.step()
            if scheduler:
                scheduler.step()
            return loss

        return self.capture(step)


@pytest.fixture
def check(box, device, monkeypatch):
    """Compares what a script returns and the model it leaves. Gives the number of recordings."""
    from glovebox.torch.capturing.trial import Trial

    def on_host(values):
        return tree.map_leaves(lambda x: x.detach().cpu() if torch.is_tensor(x) else x, values)

    def compare(script, layers=list, against="cpu"):
        trials, run = [], Trial.run
        monkeypatch.setattr(Trial, "run", lambda self: trials.append(None) or run(self))
        found = []
        for place, captured in ((against, False), (device, True)):
            side = Side(box, place, captured, layers)
            result = script(side)
            grads = [weight.grad for weight in side.model.parameters()]
            found.append(on_host([result, side.model.state_dict(), grads, torch.rand(())]))
        torch.testing.assert_close(found[1], found[0], rtol=1e-4, atol=2e-5)
        return len(trials)

    return compare


OPTIMIZERS = {
    "SGD": {"lr": 0.1, "momentum": 0.9, "nesterov": True, "weight_decay": 0.01},
    "Adam": {"lr": 0.01, "amsgrad": True, "weight_decay": 0.01},
    "AdamW": {"lr": 0.01, "foreach": True},
    "Adagrad": {"lr": 0.1, "lr_decay": 0.1},
    "Adadelta": {},
    "Adamax": {},
    "NAdam": {},
    "RAdam": {"lr": 0.1},
    "RMSprop": {"momentum": 0.5, "centered": True},
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizers_give_eager_results_with_a_scheduler_and_short_batches(check, name):
    def script(side):
        optimizer = getattr(torch.optim, name)(side.model.parameters(), **OPTIMIZERS[name])
        step = side.step_for(optimizer, lr_scheduler.CosineAnnealingLR(optimizer, 30))
        losses = [step(*batch) for batch in side.batches(18)]
        return losses, optimizer.state_dict()["state"], optimizer.param_groups[0]["lr"]

    # The first call, a full batch and a short one. RAdam changes its formula at the sixth step.
    assert check(script) <= (4 if name == "RAdam" else 3)


def test_hyperparameters_may_change_between_calls(check):
    def script(side):
        first, last = side.model[0].parameters(), side.model[-1].parameters()
        optimizer = torch.optim.AdamW([{"params": first}, {"params": last, "weight_decay": 0.0}])
        cycle = lr_scheduler.OneCycleLR(optimizer, [0.05, 0.02], total_steps=20)
        step = side.step_for(optimizer)
        for index, batch in enumerate(side.batches(17)):
            step(*batch)
            cycle.step()
            if index == 8:
                optimizer.param_groups[1].update(weight_decay=2.0, eps=0.01)
            if index == 12:
                optimizer.state[side.model[0].bias]["step"].fill_(1)

    assert check(script) <= 6


def _replace_weight(side, optimizer):
    side.model[0].bias = nn.Parameter(torch.ones(4, device=side.device))
    optimizer.add_param_group({"params": [side.model[0].bias]})


CHANGES = {
    "eval": lambda side, _: side.model.eval(),
    "freeze": lambda side, _: side.model[0].requires_grad_(False),
    "write": lambda side, _: side.model[0].weight.data.mul_(0.5),
    "read": lambda side, _: side.model[0].weight.sum().item(),
    "assign data": lambda side, _: setattr(side.model[0].bias, "data", side.model[0].bias.data + 1),
    "replace weight": _replace_weight,
    "replace layer": lambda side, _: side.model.__setitem__(2, nn.Sigmoid()),
    "attribute": lambda side, _: setattr(side.model[1], "momentum", 0.7),
    "hook": lambda side, _: side.model.register_forward_hook(lambda _, x, y: 3 * y),
    "gradient hook": lambda side, _: side.model[0].weight.register_hook(lambda g: -g),
    "global": lambda *_: globals().update(SCALE=0.1),
    "reload": lambda _, own: own.load_state_dict(copy.deepcopy(own.state_dict())),
    "reset": lambda _, optimizer: optimizer.state.clear(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_calls_is_honoured(check, change, monkeypatch):
    def script(side):
        monkeypatch.setitem(globals(), "SCALE", 1.0)
        optimizer = torch.optim.SGD(side.model.parameters(), 0.2, momentum=0.5)
        step, (batch,) = side.step_for(optimizer), side.batches(1)
        losses = [step(*batch) for _ in range(4)]
        CHANGES[change](side, optimizer)
        return losses + [step(*batch) for _ in range(4)]

    assert check(script, lambda: [nn.BatchNorm1d(4)]) <= (2 if change in ("write", "read") else 4)


def test_python_arguments_and_tensors_on_the_cpu_may_change(check):
    def script(side):
        step = side.step_for(torch.optim.SGD(side.model.parameters(), 0.2))
        for index, (xb, yb) in enumerate(side.batches(5)):
            step(xb, yb, weight=0.1 * (index % 2))
            step(2 * xb, yb, torch.tensor(0.1 * index))

    assert check(script) <= 4


def test_dropout_draws_the_masks_of_the_uncaptured_step(check, device):
    def script(side):
        step = side.step_for(torch.optim.SGD(side.model.parameters(), 0.2))
        return [step(*batch) for batch in side.batches(11)]

    assert check(script, lambda: [nn.Dropout(), nn.Dropout(0.2)], against=device) <= 3


def test_gradients_accumulate_and_are_cleared_inside_or_outside(check):
    def script(side):
        model, optimizer = side.model, torch.optim.SGD(side.model.parameters(), 0.2)

        @side.capture
        def step(xb, yb, update):
            cross_entropy(model(xb), yb).backward()
            if update:
                optimizer.step()
                optimizer.zero_grad()

        (batch,) = side.batches(1)
        for index in range(12):
            step(*batch, update=index % 3 == 2)
        for _ in range(3):
            optimizer.zero_grad()
            step(*batch, update=False)
            optimizer.step()

    assert check(script) <= 3


def test_a_method_may_take_a_dict_keep_metrics_and_return_a_structure(check):
    def script(side):
        class Evaluator:
            def __init__(self):
                self.model, self.calls = side.model, 0
                self.correct = torch.zeros((), dtype=torch.int64, device=side.device)
                self.options = types.SimpleNamespace(offsets=np.zeros(2, "f4"))

            @side.capture
            @torch.no_grad()
            def step(self, batch):
                scores = self.model(batch["x"]) + torch.tensor(self.options.offsets).to(batch["x"])
                self.correct += (scores.argmax(1) == batch["y"]).sum()
                return {"scores": scores.T, "rows": len(scores), "none": None}

        own, found = Evaluator(), []
        for xb, yb in side.batches(11):
            found.append(own.step({"x": xb, "y": yb}))
            own.calls += 1
            own.options.offsets[0] = own.calls > 8
        return found, own.correct

    assert check(script) == 3


def _unrepeatable(side):
    model, losses, numbers = side.model, [], itertools.count()
    state, generator = types.SimpleNamespace(calls=0), np.random.default_rng(0)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    scheduler = lr_scheduler.StepLR(optimizer, 4)
    advance = scheduler.step

    def update(xb):
        optimizer.zero_grad()
        model(xb).sum().backward()
        optimizer.step()

    def count(xb, _):
        state.calls += 1
        return xb * state.calls

    random.seed(0)
    return {
        "changes `losses`": lambda xb, _: losses.append(xb.sum()) or len(losses),
        "changes `state.calls`": count,
        "reads a tensor's value": lambda xb, _: xb * xb.sum().item(),
        "iterator `numbers`": lambda xb, _: xb * next(numbers),
        "random numbers": lambda xb, _: xb * random.random(),
        "on the host": lambda xb, _: xb * generator.random(),
        "sets a seed": lambda xb, _: xb * torch.rand(()).item(),
        "writes to a tensor": lambda xb, _: xb.add_(1).sum(),
        "a list or a dict": lambda xb, kept: kept.append(xb.sum()),
        "needs a gradient": lambda xb, _: model(xb),
        "before optimizer.step": lambda xb, _: (scheduler.step(), update(xb)),
        "other than by scheduler": lambda xb, _: (update(xb), advance()),
    }


@pytest.mark.filterwarnings("ignore:Detected call of")
@pytest.mark.parametrize("reason", _unrepeatable(Side(None, "cpu", False, list)))
def test_what_cannot_be_replayed_really_runs_and_is_named(check, reason):
    def script(side):
        step, ((xb, _),) = side.capture(_unrepeatable(side)[reason]), side.batches(1)
        kept = [xb.sum()] if reason == "a list or a dict" else ()
        return [step(xb, kept) for _ in range(9)], xb, kept

    with pytest.warns(UserWarning, match=f"not being replayed, because .*{reason}"):
        check(script)


def test_a_number_that_changes_with_each_call_is_named(device, box):
    xb, scale = torch.ones(2, device=device), 0
    step = gb.torch.capture(lambda xb: xb * scale)
    with pytest.warns(UserWarning, match="`scale` keeps changing"):
        found = [step(xb)[0].item() for _ in range(9) if (scale := scale + 1)]
    assert found == [*range(1, 10)]
    step = gb.torch.capture(lambda xb: float(box.decrypt(gb.torch.secret(xb.sum()))))
    with pytest.warns(UserWarning, match="calls on the enclave itself"):
        assert [step(xb * n) for n in range(8)] == [*range(0, 16, 2)]


def test_two_captures_that_share_a_model_take_turns(check):
    def script(side):
        train = side.step_for(torch.optim.SGD(side.model.parameters(), 0.2))
        model = side.model
        score = side.capture(torch.no_grad()(lambda xb: model(xb)))
        return [(train(xb, yb), score(xb)) for xb, yb in side.batches(5)]

    assert check(script) <= 3


def test_calls_that_fail_to_run_are_not_lost(device, box, monkeypatch):
    total = torch.zeros((), device=device)
    add = gb.torch.capture(lambda x: total.add_(x))
    for number in range(5):
        add(torch.tensor(float(number)))

    def interrupt(message):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(box._session, "request", interrupt)
        with pytest.raises(KeyboardInterrupt):
            total.item()
    assert total.item() == 10


@pytest.mark.parametrize("refused", [False, True])
def test_the_host_may_do_anything_while_the_enclave_runs_ahead(device, box, monkeypatch, refused):
    connection, replies = box._session.connection, []
    post = connection.post

    def watched(message):
        replies.append(post({**message, "inputs": []} if refused else message))
        return replies[-1]

    monkeypatch.setattr(connection, "post", watched)
    total = torch.zeros((), dtype=torch.int64, device=device)
    add, large = gb.torch.capture(lambda x: total.add_(x[0])), box.encrypt(np.zeros(1 << 18))
    sums = []
    for number, batch in enumerate(gb.torch.DataLoader(box.encrypt(np.arange(300)), 1)):
        sums.append(add(batch))
        if number == 170:
            del large  # It would be freed at once, and a frame stops the running request.
        if number == 270:
            assert box.decrypt(box.encrypt(2.0) * 2) == 4
    assert torch.stack(sums).tolist() == list(np.arange(300).cumsum())
    assert replies
    assert all(("error" in reply) == refused for (reply,) in replies)


def test_an_epoch_takes_a_few_requests_and_reveals_nothing(served, remote, owner, monkeypatch):
    table = owner.lend({"x": X, "y": Y}, remote, served)
    side = Side(remote, gb.torch.device(remote), True, list)
    step = side.step_for(torch.optim.Adam(side.model.parameters()))
    loader = gb.torch.DataLoader([table["x"], table["y"]], 1, shuffle=True)
    for _ in range(2):
        requests = record_requests(remote, monkeypatch)
        losses = [step(xb, yb) for xb, yb in loader]
    gb.torch.secret(side.model[0].bias)
    assert len(requests) <= 4
    for tensor in losses[-1], side.model[0].bias, side.model[0].bias.grad:
        with pytest.raises(gb.PolicyError):
            tensor.cpu()

    # Several enclaves could share this step: its new state reads the batch only by its gradients.
    graph = step.recordings[0][1].queue.step
    assert [x.shape for x in graph.batch] == [(1, 3), (1,)]
    assert {id(weight) for weight, _ in graph.gradients} <= {id(old) for old, _ in graph.carried}
    gradients = {node_of(gradient) for _, gradient in graph.gradients}
    updates = [node_of(new) for _, new in graph.carried]
    used = ancestors(updates, lambda node: () if node in gradients else node.inputs)
    assert len(gradients) == 4
    assert not {node_of(x) for x in graph.batch} & set(used)


@pytest.mark.filterwarnings("ignore:The captured")
@pytest.mark.parametrize("name", ["ASGD", "Adafactor", "Rprop"])
def test_the_other_optimizers_give_eager_results(check, name):
    def script(side):
        step = side.step_for(getattr(torch.optim, name)(side.model.parameters()))
        return [step(*batch) for batch in side.batches(3)]

    check(script)


def test_a_scheduler_may_be_stepped_by_the_optimizers_hook(check):
    def script(side):
        optimizer = torch.optim.SGD(side.model.parameters(), 0.5)
        scheduler = lr_scheduler.ExponentialLR(optimizer, 0.5)
        optimizer.register_step_post_hook(lambda *_: scheduler.step())
        step = side.step_for(optimizer)
        return [step(*batch) for batch in side.batches(5)], scheduler.get_last_lr()

    assert check(script) <= 2


@pytest.mark.parametrize("make", [pd.Series, pd.DataFrame, lambda values: values])
def test_a_change_inside_pandas_or_behind_a_view_is_noticed(device, make):
    held = make({0: np.ones(1)[0] if make is pd.Series else [1.0]})
    seen = types.MappingProxyType(held) if isinstance(held, dict) else held
    scaled, x = gb.torch.capture(lambda x: x * np.sum(seen[0])), torch.ones((), device=device)
    assert [scaled(x).item() for _ in range(3)] == [1] * 3
    held[0] = 2.0
    assert scaled(x).item() == 2


def test_the_sign_of_a_zero_counts(device):
    divided, x = gb.torch.capture(lambda x, by: x / by), torch.ones((), device=device)
    assert [divided(x, by).item() for by in (0.0, 0.0, -0.0)] == [np.inf, np.inf, -np.inf]


def test_arguments_that_share_memory_see_each_others_writes(check):
    def script(side):
        writes = side.capture(lambda a, b: a.mul_(2).sum() + b.sum())
        reads = side.capture(lambda a, b: (a - 2 * b).sum())
        return [(writes(x, x[0]), reads(x, x), reads(x, x + 1)) for x, _ in side.batches(4)]

    assert check(script) == 1


def test_class_weights_on_the_cpu_work_with_label_smoothing(check):
    def script(side):
        loss = nn.CrossEntropyLoss(torch.tensor([1.0, 3.0]), label_smoothing=0.1)
        step = side.capture(lambda x, y: loss(side.model(x), y).backward())
        return [step(*batch) for batch in side.batches(3)]

    check(script)
