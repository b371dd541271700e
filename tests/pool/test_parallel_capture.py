"""A captured PyTorch step on a pool gives what PyTorch gives on the CPU."""

import gc

import numpy as np
import pytest
import torch
from pool_stand_in import grant_to
from support import eventually
from torch import nn
from torch.nn.functional import cross_entropy

import glovebox as gb
from glovebox.training.parallel import jobs
from glovebox.training.parallel.costs import always_split

pytestmark = pytest.mark.filterwarnings("error:The captured")

RANDOM = np.random.default_rng(0)
COLUMNS = {"x": RANDOM.normal(size=(45, 16)).astype("f4"), "y": RANDOM.integers(0, 3, 45)}


def train(side, table, loss_of, prepare, epochs):
    """An epoch has six steps. Gives the weights, the buffers, the losses and the last outputs."""
    torch.manual_seed(0)
    image = [nn.Unflatten(1, (1, 4, 4)), nn.Conv2d(1, 2, 3, bias=False), nn.BatchNorm2d(2)]
    model = nn.Sequential(*image, nn.ReLU(), nn.Flatten(), nn.Linear(8, 3))
    if side is None:
        rows = torch.utils.data.TensorDataset(*map(torch.tensor, COLUMNS.values()))
        loader = torch.utils.data.DataLoader(rows, 8, shuffle=True)
    else:
        loader = gb.torch.DataLoader([table["x"], table["y"]], 8, shuffle=True)
        model.to(gb.torch.device(side))
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.95)

    def step(x, y):
        optimizer.zero_grad()
        loss = loss_of(outputs := model(x), y)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        scheduler.step()
        return loss.detach(), outputs.detach()

    step = step if side is None else gb.torch.capture(step)
    results = [step(prepare(x), y) for _ in range(epochs) for x, y in loader]
    losses = torch.stack([loss for loss, _ in results])
    return [x.cpu() for x in (*model.state_dict().values(), losses, results[-1][1])]


def weighted(outputs, y):
    return cross_entropy(outputs, y, weight=torch.tensor([1.0, 3.0, 0.5], device=y.device))


def pairwise(outputs, y):
    return ((outputs @ outputs.T).sigmoid() - (y[:, None] == y[None]).float()).square().mean()


@pytest.mark.parametrize(
    ("loss", "prepare", "epochs"), [(weighted, lambda x: x, 4), (pairwise, torch.tanh, 1)]
)
def test_a_captured_step_is_split(threads, owner, monkeypatch, loss, prepare, epochs):
    """Members read a loader's batches. The lead deals out one that was changed outside the step."""
    dealt, steps = [], []

    def note(rank, job, args):
        if job is jobs.take_shard:
            dealt.append(args[2].columns[:2])
            steps.append(args[0].steps * rank)

    monkeypatch.setattr(threads.threads, "before", note)
    with always_split():
        found = train(threads, owner.lend(COLUMNS, threads), loss, prepare, epochs)
    torch.testing.assert_close(found, train(None, None, loss, prepare, epochs), rtol=0, atol=1e-5)
    assert sum(steps) >= 6 * epochs - 4  # The first calls are recorded on the lead.
    assert all(columns == [0 if loss is weighted else None, 1] for columns in dealt)
    gc.collect()
    eventually(lambda: not any(seat.state for seat in threads.threads.seats), 5)


def test_the_log_says_that_a_loop_without_capture_has_one_member(
    threads, owner, caplog, monkeypatch
):
    monkeypatch.setattr(threads.team, "_noted", set())
    table = owner.lend(COLUMNS, threads)
    total = sum(y.sum() for y in gb.torch.DataLoader(table["y"], 4))
    assert total.item() == COLUMNS["y"].sum()
    assert "PyTorch code outside gb.torch.capture is not sharded" in caplog.text


def test_a_table_keeps_its_grant_when_it_is_loaded_again(threads, owner):
    """The later grant lets nothing back, so the results could not be read under it."""
    table = threads.load(sealed := owner.seal(COLUMNS), key=owner.key)
    threads.load(sealed, grant=grant_to(threads, owner, sealed))
    with always_split():
        found = train(threads, table, weighted, torch.as_tensor, 1)
    expected = train(None, None, weighted, torch.as_tensor, 1)
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-5)
