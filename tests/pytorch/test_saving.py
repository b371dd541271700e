"""`gb.torch.save` and `load`."""

import argparse
import collections
import os
import random
import subprocess
import sys

import numpy as np
import pytest
import small_models as models
import torch
from small_models import COLUMNS
from support import ROOT, Served
from torch import nn
from torch.nn.functional import cross_entropy

import glovebox as gb
from glovebox.training.checkpoint import write_checkpoint


@pytest.fixture
def table(owner, remote, served):
    return owner.lend(COLUMNS, remote, served)


@pytest.fixture
def secret(table):
    return gb.torch.tensor(table["x"])


def assert_same(found, expected):
    assert type(found) is type(expected)
    if isinstance(expected, dict):
        assert_same(list(found.items()), list(expected.items()))
    elif isinstance(expected, list | tuple):
        for own, theirs in zip(found, expected, strict=True):
            assert_same(own, theirs)
    elif torch.is_tensor(expected):
        torch.testing.assert_close(found, expected, rtol=0, atol=0)
        assert found.requires_grad == expected.requires_grad
    elif isinstance(expected, np.ndarray):
        np.testing.assert_array_equal(found, expected, strict=True)
    else:
        assert repr(found) == repr(expected)


def test_plain_values_come_back_with_their_types(secret, tmp_path):
    plain = {
        "numbers": [None, True, 2**80, -0.0, float("inf"), float("nan"), 0.1, "caf\xe9\n", b"\0"],
        (1, "key"): {0: (), "0": {3}, None: frozenset([4]), "leaf": {"leaf": 1}},
        "milestones": collections.Counter([3, 3, 5]),
        "generators": [torch.get_rng_state(), np.random.get_state(), random.getstate()],
        "numpy": [np.float64(0.1), np.float16(2), np.bool_(True), np.array([2**64 - 1], "u8")],
        "torch": [torch.Size([2, 3]), torch.float32, torch.device("cpu"), torch.zeros(0, 3)],
        "tensors": [torch.tensor(3.0), torch.randn(2, 3).bfloat16().T, nn.Parameter(torch.ones(2))],
        "(structure)": torch.arange(3),
        "a/b": torch.ones(1),
        "a": {"b": torch.zeros(1)},
        "module": nn.BatchNorm1d(2).state_dict(),
    }
    gb.torch.save((plain, secret, secret.device), tmp_path / "saved")
    found, _, device = gb.torch.load(tmp_path / "saved", secret.device)
    assert_same(found, plain)
    assert found["module"]._metadata == plain["module"]._metadata
    assert device == secret.device


def test_each_tensor_keeps_its_own_label_and_the_owner_opens_it_by_name(
    secret, owner, remote, tmp_path
):
    model = models.tied().to(secret.device)
    public = torch.arange(6, dtype=torch.uint8).to(secret.device).view(2, 3).T
    model.embed.weight.data += secret[0, 0]
    gb.torch.save({"model": model.state_dict(), "public": public}, path := tmp_path / "saved")
    found = gb.torch.load(path, secret.device)
    assert_same(found["public"].cpu(), public.cpu())
    assert found["model"]["out.weight"] is found["model"]["embed.weight"]
    with pytest.raises(gb.PolicyError):
        found["model"]["out.weight"].cpu()

    remote.export({"weight": gb.torch.secret(found["model"]["out.weight"])}, result := owner.path())
    torch.manual_seed(0)
    expected, opened = models.tied().embed.weight.detach() + COLUMNS["x"][0, 0], owner.open(path)
    for array in owner.open(result)["weight"], *(opened[f"model/{n}"] for n in model.state_dict()):
        np.testing.assert_array_equal(array, expected)


TRAINING = """
import sys, torch, glovebox as gb

def train(address, fingerprint, sealed, grant, start, steps, end):
    with gb.Enclave.connect(address, trust_key=fingerprint) as box:
        table, device = box.load(sealed, grant=grant), gb.torch.device(box)
        layers = torch.nn.Linear(6, 8), torch.nn.BatchNorm1d(8), torch.nn.Dropout(0.3)
        model = torch.nn.Sequential(*layers, torch.nn.Linear(8, 3)).to(device)
        optimizer = torch.optim.AdamW(model.parameters(), 0.05)
        scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 3])
        parts = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
        if start:
            saved = gb.torch.load(start, device)
            torch.set_rng_state(saved["random"])
            for name, part in parts.items():
                part.load_state_dict(saved[name])
        for _ in range(int(steps)):
            for x, y in gb.torch.DataLoader([table["x"], table["y"]], 5, shuffle=True):
                optimizer.zero_grad()
                torch.nn.functional.cross_entropy(model(x), y).backward()
                optimizer.step()
            scheduler.step()
        state = {name: part.state_dict() for name, part in parts.items()}
        gb.torch.save({**state, "random": torch.get_rng_state()}, end)

if __name__ == "__main__":
    train(*sys.argv[1:])
"""


def test_a_run_resumed_in_another_process_and_enclave_equals_an_unbroken_one(owner, served):
    sealed, (whole, half, resumed) = owner.seal(COLUMNS), (owner.path() for _ in range(3))
    exec(TRAINING, names := {"__name__": "training"})
    where = served.address, served.fingerprint, sealed, owner.grant(sealed, served)
    for epochs, path in (4, whole), (2, half):
        torch.manual_seed(0)
        names["train"](*where, "", epochs, path)
    with Served() as other:
        where = other.address, other.fingerprint, sealed, owner.grant(sealed, other)
        subprocess.run([sys.executable, "-c", TRAINING, *where, half, "2", resumed], check=True)
    found, expected = owner.open(resumed), owner.open(whole)
    assert not np.allclose(owner.open(half)["model/0.weight"], expected["model/0.weight"])
    assert list(found) == list(expected)
    for name in expected:
        np.testing.assert_array_equal(found[name], expected[name], name)


def test_a_private_model_is_sealed_under_its_table_and_stays_public(owner, remote, served):
    sealed, first, second = owner.seal(COLUMNS), owner.path(), owner.path()
    table = remote.load(sealed, grant=owner.grant(sealed, served, epsilon=1, delta=1e-5))
    model = models.mlp().to(gb.torch.device(remote))
    with pytest.raises(gb.UnsupportedError, match="Save it after the first step"):
        gb.torch.save(model.state_dict(), first)
    arguments = cross_entropy, torch.optim.Adam(model.parameters()), [table["x"], table["y"]]
    gb.torch.fit_private(model, *arguments, batch_size=5, privacy=gb.Privacy(1, 1e-5, 1))
    gb.torch.save(model.state_dict(), first)
    with served.connect() as box:
        with pytest.raises(gb.PolicyError, match="load those tables"):
            gb.torch.load(first, gb.torch.device(box))
        box.load(sealed, grant=owner.grant(sealed, served))
        gb.torch.save(state := gb.torch.load(first, gb.torch.device(box)), second)
        assert torch.equal(state["0.weight"].cpu(), model[0].weight.cpu())
    np.testing.assert_array_equal(owner.open(second)["0.weight"], model[0].weight.detach().cpu())


def test_a_failed_save_leaves_the_earlier_file(secret, remote, tmp_path, monkeypatch):
    (folder := tmp_path / "folder").mkdir()
    gb.torch.save([secret], path := folder / "saved")
    before, itself = path.read_bytes(), []
    itself.append(itself)
    for state, message in [
        ({"args": [argparse.Namespace()]}, r"state\['args'\]\[0\], a Namespace.*vars"),
        (nn.Linear(2, 2), r"a Linear.*state_dict\(\)"),
        (torch.eye(2).to_sparse(), "sparse"),
        (itself, "contains itself"),
        (torch.ones(2), "Use torch.save"),
    ]:
        with pytest.raises(gb.UnsupportedError, match=message):
            gb.torch.save(state, path)
    with pytest.raises(gb.ShapeError, match=r"save\(state, path\)"):
        gb.torch.save(path, [secret])
    send = remote._session.connection.request

    def cut_off(message):
        if message["type"] == "export_data" and message["array"]:
            raise KeyboardInterrupt
        return send(message)

    monkeypatch.setattr(remote._session.connection, "request", cut_off)
    with pytest.raises(KeyboardInterrupt):
        gb.torch.save([secret, secret + 1], path)
    assert path.read_bytes() == before
    assert os.listdir(folder) == ["saved"]


def test_a_damaged_or_foreign_file_is_named(secret, remote, table, tmp_path):
    gb.torch.save(secret, path := tmp_path / "saved")
    data = path.read_bytes()
    flipped = data[:-40] + bytes([data[-40] ^ 1]) + data[-39:]
    for bad in b"", data[:50], data[:-1], data + b"0", flipped:
        path.write_bytes(bad)
        with pytest.raises(gb.IntegrityError, match=f"cannot restore {path}"):
            gb.torch.load(path, secret.device)
    torch.save(torch.ones(2), path)
    with pytest.raises(gb.IntegrityError, match=r"use torch\.load"):
        gb.torch.load(path, secret.device)
    remote.export({"x": table["x"]}, result := tmp_path / "result")
    with pytest.raises(gb.IntegrityError, match="sealed result, not a checkpoint"):
        gb.torch.load(result, secret.device)
    with pytest.raises(FileExistsError):
        gb.torch.save(secret, result)
    with pytest.raises(gb.EnclaveError, match=r"gb\.torch\.device"):
        gb.torch.load(result, "cpu")


def test_another_front_ends_checkpoint_is_told_apart(secret, table, remote, tmp_path):
    (handle,) = remote._runtime.handles([table["x"]])
    write_checkpoint(remote._session, {"model/0": handle}, tmp_path / "saved")
    with pytest.raises(gb.IntegrityError, match=r"SecretModel\.restore"):
        gb.torch.load(tmp_path / "saved", secret.device)


def test_a_model_that_fills_most_of_the_enclave_is_saved_and_loaded(owner):
    with Served("--memory", str(16 << 20)) as served, served.connect() as box:
        seed = gb.torch.tensor(owner.lend(COLUMNS, box, served)["x"])[0, 0]
        weights = []
        for number in range(10):
            weights.append(torch.full((1 << 18,), float(number), device=seed.device) + seed)
            gb.torch.secret(weights[-1])
        gb.torch.save(weights, path := owner.path())
        weights.clear()
        gb.torch.save(gb.torch.load(path, seed.device), path)
    assert (owner.open(path)["9"] == 9 + COLUMNS["x"][0, 0]).all()


def test_a_file_of_version_1_still_loads(box, device):
    """Never write this fixture again."""
    folder = ROOT / "tests" / "sealed" / "fixtures"
    box.load(folder / "v1" / "table.sealed", key=folder / "v1" / "owner.key")
    state = gb.torch.load(folder / "torch1" / "checkpoint.sealed", device)
    assert state["model"]["weight"].device == device
    assert state.pop("model")["weight"].tolist() == [[0, 1, 2], [3, 4, 5]]
    numbers = [torch.tensor(3.0), torch.tensor([255], dtype=torch.uint8), np.float32(0.5)]
    assert_same(state, {0: numbers, "plain": ((0.9, None), {b"x"}, torch.int8, torch.Size([2]))})
