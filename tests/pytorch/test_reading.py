"""Every way to read a tensor asks the grant, and a loop that reads nothing needs no permission."""

import io

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import glovebox as gb

X = np.random.default_rng(0).normal(size=(24, 3)).astype(np.float32)
COLUMNS = {"x": X, "y": (X.sum(1) > 0).astype(np.int64)}


def saved_and_loaded(x):
    torch.save({"x": x}, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), map_location=x.device)["x"].tolist()


READS = {
    "item": lambda x: x[0].item(),
    "float": lambda x: float(x[0]),
    "branch": lambda x: 1 if x[0] > 0 else 2,
    "format": lambda x: f"{x[0]:.3f} {x[1]}",
    "print": lambda x: str(x).replace(f", device='{x.device}'", ""),
    "tolist": lambda x: x.tolist(),
    "numpy": lambda x: x.numpy().tolist(),
    "asarray": lambda x: np.asarray(x).tolist(),
    "cpu": lambda x: x.cpu().tolist(),
    "copy_": lambda x: torch.zeros(3).copy_(x).tolist(),
    "equal": lambda x: torch.equal(x, x),
    "allclose": lambda x: torch.allclose(x, 2 * x),
    "index": lambda x: "ab"[(x[0] > 0).long()],
    "tensor": lambda x: torch.tensor([x[0], x[1]]).tolist(),
    "save": saved_and_loaded,
}


@pytest.mark.parametrize("name", READS)
def test_a_read_gives_the_value_or_says_what_to_do(box, remote, served, owner, name):
    row = gb.torch.tensor(owner.lend(COLUMNS, box)["x"])[1]
    assert READS[name](row) == READS[name](torch.from_numpy(X[1]))
    row = gb.torch.tensor(owner.lend(COLUMNS, remote, served)["x"])[1]
    with pytest.raises(gb.PolicyError, match=r"torch\.where.*gb\.torch\.save.*box\.export"):
        READS[name](row)


def test_repr_shows_values_only_where_that_is_free(remote, served, owner):
    device = gb.torch.device(remote)
    total = gb.torch.tensor(owner.lend(COLUMNS, remote, served, reveal_bytes=4)["x"]).sum()
    assert repr(total) == f"tensor(<secret>, size=(), dtype=torch.float32, device='{device}')"
    assert repr(torch.ones(1, device=device)) == f"tensor([1.], device='{device}')"
    assert total.item() == pytest.approx(X.sum(), abs=1e-5)
    with pytest.raises(gb.PolicyError, match="has 0 left"):
        total.item()


def network():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.ReLU(), nn.Linear(4, 2))
    model[0].requires_grad_(False)
    return model


def train(model, x, y):
    optimizer, total = torch.optim.AdamW(model.parameters(), 0.01), 0
    for rows in zip(x.split(10), y.split(10), strict=True):
        optimizer.zero_grad()
        loss = functional.cross_entropy(model(rows[0]), rows[1])
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        total += loss.detach()
    return total


def test_a_loop_runs_under_the_default_grant_and_the_owner_gets_its_results(remote, served, owner):
    plain, table = network(), owner.lend(COLUMNS, remote, served)
    expected = train(plain, *map(torch.from_numpy, COLUMNS.values()))
    model = network().to(device := gb.torch.device(remote))
    total = train(model, gb.torch.tensor(table["x"]), gb.torch.tensor(table["y"]).long())
    with pytest.raises(gb.PolicyError, match="lets nothing back"):
        model.cpu()
    assert {x.device for x in model.state_dict().values()} == {device}
    assert torch.equal(model[0].weight.cpu(), plain[0].weight)  # It owes nothing to the table.

    results = {"total": gb.torch.secret(total), "weight": gb.torch.secret(model[3].weight)}
    remote.export(results, path := owner.path())
    opened = owner.open(path)
    np.testing.assert_allclose(opened["total"], expected, atol=1e-5)
    np.testing.assert_allclose(opened["weight"], plain[3].weight.detach(), atol=1e-5)


def test_a_model_that_exceeds_the_budget_spends_none_of_it(remote, served, owner):
    table = owner.lend(COLUMNS, remote, served, reveal_bytes=32)
    model = network().to(gb.torch.device(remote))
    train(model, gb.torch.tensor(table["x"]), gb.torch.tensor(table["y"]).long())
    with pytest.raises(gb.PolicyError, match="Nothing was spent"):
        model.cpu()
    assert model[3].weight.cpu().shape == (2, 4)


@pytest.mark.parametrize("kind", [torch.optim.Adafactor, torch.optim.LBFGS])
def test_an_optimizer_that_reads_values_is_refused(remote, served, owner, kind):
    x = gb.torch.tensor(owner.lend(COLUMNS, remote, served)["x"])
    model = nn.Linear(3, 1).to(x.device)

    def closure():
        (loss := model(x).sum()).backward()
        return loss

    with pytest.raises(gb.PolicyError, match=kind.__name__):
        kind(model.parameters()).step(closure)
    with pytest.raises(gb.PolicyError, match="ReduceLROnPlateau"):
        torch.optim.lr_scheduler.ReduceLROnPlateau(kind(model.parameters())).step(x.sum())


@pytest.mark.parametrize("whole_model", [False, True])
def test_a_refused_torch_save_keeps_the_file_and_the_budget(remote, served, owner, whole_model):
    table = owner.lend(COLUMNS, remote, served, reveal_bytes=32)
    model = nn.Linear(3, 2).to(gb.torch.device(remote))
    model.weight.data += gb.torch.tensor(table["x"])[:2]
    model.register_buffer("row", gb.torch.tensor(table["x"])[0])
    torch.save({"epoch": 1}, old := owner.path())
    for path in old, (new := owner.path()):
        with pytest.raises(gb.PolicyError, match="Nothing was spent"):
            torch.save(model if whole_model else [model.state_dict()], path)
    assert torch.load(old) == {"epoch": 1}
    assert not new.exists()
    assert table.budget.reveal_bytes == 32
    torch.save(model.row, old)
    assert torch.load(old).tolist() == X[0].tolist()


def test_a_tensor_in_a_secrets_place_is_refused_and_not_read(remote, served, owner):
    table = owner.lend(COLUMNS, remote, served, reveal_bytes=1000)
    y = gb.torch.tensor(table["y"])
    for mistake in [
        lambda: remote.export({"y": table["y"], "score": y}, owner.path()),
        lambda: table.assign(score=y),
        lambda: table["y"] + y,
        lambda: gb.mean(y),
    ]:
        with pytest.raises(gb.UnsupportedError, match=r"Pass gb\.torch\.secret"):
            mistake()
    assert table.budget.reveal_bytes == 1000
    with pytest.raises(gb.ShapeError, match="Pass the Secrets themselves"):
        gb.torch.export_scorer(nn.Identity(), y, owner.path())


def test_a_secret_in_a_tensors_place_is_refused(box, device):
    x = box.encrypt(X)
    with pytest.raises(gb.UnsupportedError, match=r"gb\.torch\.DataLoader"):
        nn.Linear(3, 1).to(device)(x)
    with pytest.raises(AttributeError, match=r"gb\.torch\.tensor"):
        x.to(device)
    np.testing.assert_array_equal(box.decrypt(torch.ones(3) + x), X + 1)
