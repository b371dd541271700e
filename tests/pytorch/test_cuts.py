"""Loops send programs that repeat, compute nothing twice, and keep no more than PyTorch would."""

import gc

import numpy as np
import pytest
import torch
from support import Served, record_requests
from torch import nn

import glovebox as gb
from glovebox.torch import graph, running
from glovebox.torch.values import LazyCall


@pytest.fixture
def requests(remote, monkeypatch):
    return record_requests(remote, monkeypatch)


def programs(requests):
    return [request["define"] for request in requests if request.get("define")]


def with_an_optimizer(model, batches):
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.97)
    for x in batches:
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()
        schedule.step()
    return model[0].weight


def by_hand(model, batches):
    for step, x in enumerate(batches):
        model(x).square().mean().backward()
        with torch.no_grad():
            for weight in model.parameters():
                weight -= weight.grad / (10.5 + step)
                weight.grad = None
    return model[0].weight


def accumulating(model, batches):
    for x in batches:
        model(x).square().mean().backward()
    return model[0].weight.grad


@torch.no_grad()
def running_sum(model, batches):
    return sum(model(x).sum() for x in batches)


@torch.inference_mode()
def predictions(model, batches):
    kept = [model(x) for x in batches]
    return kept[0] + kept[-1]


@torch.no_grad()
def preallocated(model, batches):
    for step, x in enumerate(batches):
        if not step:
            out = x.new_zeros(200, 2)
        out[2 * step : 2 * step + 2] = model(x)
    return out


def with_gradients_left_on(model, batches):
    return sum(model(x).sum().detach() for x in batches)


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2))


@pytest.mark.parametrize(
    "loop",
    [
        *(with_an_optimizer, by_hand, accumulating),
        *(running_sum, predictions, preallocated, with_gradients_left_on),
    ],
)
def test_a_long_loop_is_cut_into_programs_that_repeat(remote, requests, monkeypatch, loop):
    monkeypatch.setattr(graph, "_EVALUATION_OPS", 16)
    monkeypatch.setattr(graph, "_TRAINING_OPS", 32)
    x, device, marks = torch.randn(200, 3), gb.torch.device(remote), {}

    def batches(x):
        for step in range(100):
            marks[step] = len(requests)
            yield x[2 * step : 2 * step + 2]

    expected = loop(network(), batches(x))
    found = loop(network().to(device), batches(x.to(device)))
    later = requests[marks[40] :]
    assert len(later) >= 5
    assert not programs(later)
    torch.testing.assert_close(found.detach().cpu(), expected.detach(), rtol=1e-4, atol=1e-4)


def test_a_loop_that_never_comes_round_is_cut_too(device, monkeypatch):
    monkeypatch.setattr(graph, "_MOST_OPS", 50)
    x = torch.zeros(2, device=device)
    for _ in range(500):
        x = x + 1
    assert sum(type(found) is LazyCall for found in gc.get_objects()) <= 51
    assert x.tolist() == [500, 500]


def test_a_read_in_the_middle_of_a_step_computes_nothing_twice(remote, requests):
    model = network().to(device := gb.torch.device(remote))
    loss = model(torch.ones(5, 3, device=device)).sum()
    loss.item()
    loss.backward()
    loss.item()
    ops = [name for program in programs(requests) for name, *_ in program[1]]
    assert (ops.count("tanh"), ops.count("matmul")) == (1, 5)


def test_frozen_weights_are_sent_once(remote, requests):
    model = nn.Sequential(nn.Linear(3, 500).requires_grad_(False), nn.Linear(500, 1))
    model.to(device := gb.torch.device(remote))
    with_an_optimizer(model, [torch.ones(2, 3, device=device)] * 3)
    inputs = [x for request in requests for x in request.get("inputs", ())]
    assert [x.shape for x in inputs if np.size(x) >= 500] == [(500, 3), (500,), (1, 500)]


def test_training_and_evaluation_fit_in_little_more_than_pytorchs_memory(monkeypatch):
    """Weights, gradients and Adam's state take 16 MB. One program for the update would need 28."""
    monkeypatch.setattr(running, "_REPLACED_BYTES", 1 << 19)
    monkeypatch.setattr(graph, "_PINNED_BYTES", 1 << 20)
    model, x = nn.Sequential(*[nn.Linear(250, 250) for _ in range(16)]), torch.randn(4, 250)
    with Served("--memory", "22M") as server, server.connect() as box:
        model.to(device := gb.torch.device(box))
        with_an_optimizer(model, [x.to(device)] * 3)
        large = (torch.ones(1000, 250).to(device) for _ in range(40))
        assert running_sum(nn.Identity(), large).item() == 1e7


def test_a_streamed_table_is_sliced_and_summed_without_being_loaded(cramped, small, owner):
    rows = small._session.sizes.limit // 8
    values = np.random.default_rng(0).normal(size=(rows, 3)).astype(np.float32)
    x = gb.torch.tensor(owner.lend({"x": values}, small, cramped, open=True)["x"])

    def run(x):
        scaled = x / x.abs().amax(0)
        return by_hand(network().to(x.device), [scaled[i : i + 8] for i in (0, 800, rows - 8)])

    torch.testing.assert_close(run(x).detach().cpu(), run(torch.from_numpy(values)).detach())
