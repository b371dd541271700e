"""A PyTorch training loop looks the same to the host, whatever the table holds."""

import contextlib

import numpy as np
import torch
from leaks.sight import difference
from leaks.watching import watching
from torch import nn

import glovebox as gb

RANDOM = np.random.default_rng(0)
WORLDS = [
    {"x": RANDOM.normal(size=(20, 3)), "y": np.arange(20) % 2},
    {"x": np.zeros((20, 3)), "y": np.ones(20, int)},
    {"x": RANDOM.choice([np.nan, np.inf, -1e30], (20, 3)), "y": np.arange(20) - 7},
]


def transcript(owner, served, columns, peek=False, **policy):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 2))
    optimizer = torch.optim.AdamW(model.parameters())
    with served.connect() as box:
        table = owner.lend(columns, box, served, **policy)
        with watching(box) as seen:
            x, y = gb.torch.tensor(table["x"]).float(), gb.torch.tensor(table["y"]).long()
            model.to(x.device)
            for rows in torch.randperm(20).split(8):
                optimizer.zero_grad()
                loss = nn.functional.cross_entropy(model(x[rows]), y[rows])
                loss.backward()
                nn.utils.clip_grad_norm_(model.parameters(), 1)
                optimizer.step()
                with contextlib.suppress(gb.PolicyError):
                    loss.item() if peek else repr(loss)
            gb.torch.secret(model.eval()(x).argmax(1))
            with contextlib.suppress(gb.PolicyError):
                model.cpu()
        return seen


def test_loops_on_different_tables_have_one_transcript(owner, served):
    first, *others = (transcript(owner, served, columns, peek=True) for columns in WORLDS)
    assert sum(seen.deed == "run" for seen in first) > 6
    for other in others:
        assert not difference(first, other, 0)


def test_only_a_loop_that_reads_its_loss_tells_the_worlds_apart(owner, served):
    for peek in False, True:
        pair = [transcript(owner, served, world, peek, reveal_bytes=12) for world in WORLDS[:2]]
        assert bool(difference(*pair, 0)) == peek
