"""The device itself: moving models, dtypes, several enclaves, and errors."""

import inspect
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn

import glovebox as gb


def test_the_device_is_registered_only_when_asked_and_needs_no_tensorflow():
    code = """
import sys, torch, glovebox as gb
torch.ones(1, requires_grad=True).sum().backward()
gb.torch.device
assert not hasattr(torch, "glovebox") and torch.accelerator.current_accelerator() is None
weight = torch.ones(2, device=gb.torch.device(gb.Enclave()), requires_grad=True)
(3 * weight).sum().backward()
assert weight.grad.tolist() == [3, 3]
assert not torch.accelerator.is_available() and not {"keras", "tensorflow"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_moving_keeps_tied_weights_hooks_and_an_earlier_optimizer(device):
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    weight = model[1].weight = model[0].weight
    weight.note, seen = "mine", []
    weight.register_hook(lambda grad: seen.append(grad.device))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    old_graph = model(torch.ones(3))
    for place in device, torch.device("cpu"), device:
        before = weight.detach().cpu().clone()
        model.to(place)
        assert model[0].weight is model[1].weight is weight
        assert (weight.device, weight.note, isinstance(weight, nn.Parameter)) == (
            place,
            "mine",
            True,
        )
        assert weight.grad is None or weight.grad.device == place
        model(torch.ones(3, device=place)).sum().backward()
        optimizer.step()
        assert seen[-1] == place
        torch.testing.assert_close(weight.detach().cpu(), before - 0.1 * weight.grad.cpu())
    assert old_graph.requires_grad
    assert model.double()[0].weight is weight
    assert (weight.dtype, weight.grad.dtype) == (torch.float64,) * 2


def test_secrets_become_tensors_and_come_back(device, box):
    values = np.arange(6, dtype=np.int32).reshape(2, 3)
    tensor = gb.torch.tensor(box.encrypt(values) + 1)
    assert (tensor.device, tensor.dtype, tensor.shape) == (device, torch.int32, (2, 3))
    np.testing.assert_array_equal(box.decrypt(gb.torch.secret((2 * tensor).T)), 2 * values.T + 2)


def test_a_wrong_argument_is_named(box, owner):
    table = owner.lend({"x": np.arange(4.0)}, box)
    with pytest.raises(gb.ShapeError, match=r"takes a gb\.Enclave, not str"):
        gb.torch.device("cpu")
    with pytest.raises(gb.ShapeError, match=r"table\.features.*not Table"):
        gb.torch.tensor(table)
    with pytest.raises(gb.ShapeError, match=r"box\.encrypt"):
        gb.torch.secret(torch.ones(2))
    with pytest.raises(gb.UnsupportedError, match="DataLoader"):
        gb.torch.tensor(table[table["x"] > 1]["x"])


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int16])
def test_narrow_integers_move_and_convert_but_have_no_arithmetic(device, dtype):
    plain = torch.tensor([-70000, -129, -1, 0, 127, 128, 300, 40000])
    for ours in plain.to(dtype).to(device), plain.to(device).to(dtype):
        torch.testing.assert_close(ours.cpu(), plain.to(dtype))
        torch.testing.assert_close((ours[1:].float() / 2).cpu(), plain.to(dtype)[1:].float() / 2)
        with pytest.raises(gb.UnsupportedError, match=r"\.long\(\)"):
            ours + ours


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.complex64])
def test_a_dtype_that_the_enclave_lacks_is_refused(device, dtype):
    model = nn.Linear(2, 2, dtype=dtype)
    for attempt in lambda: model.to(device), lambda: torch.ones(2, device=device).to(dtype):
        with pytest.raises(gb.UnsupportedError, match=f"does not compute in {dtype}"):
            attempt()
    assert model.weight.device.type == "cpu"


def test_two_enclaves_keep_apart_and_a_closed_one_says_so(device, box, remote):
    other = gb.torch.device(remote)
    assert (gb.torch.device(box), gb.torch.device(remote)) == (device, other) != (other, other)
    here, there = (torch.ones(2, device=place, requires_grad=True) for place in (device, other))
    (2 * there).sum().backward()
    assert (there.grad.device, there.grad.tolist()) == (other, [2, 2])
    assert torch.zeros_like(here, device=other).device == other
    with pytest.raises(gb.EnclaveError, match="different enclaves"):
        here + there
    with pytest.raises(gb.EnclaveError, match="another enclave"):
        here.to(other)
    pending = there + 1
    remote.close()
    for attempt in pending.tolist, lambda: torch.ones(1).to(other), lambda: gb.torch.device(remote):
        with pytest.raises(gb.EnclaveError, match="has been closed"):
            attempt()
    assert "<secret>" in repr(pending)
    assert (here + 1).tolist() == [2, 2]


def test_a_plain_tensor_cannot_take_in_a_secret(device):
    total, x = torch.zeros(()), torch.ones((), device=device)
    with pytest.raises(gb.UnsupportedError, match=r"total = total \+ loss"):
        total += x
    with pytest.raises(gb.UnsupportedError, match="out= must be on the device"):
        torch.neg(x, out=total)
    with pytest.raises(gb.UnsupportedError, match=r"model\.to\(device\)"):
        nn.Linear(1, 1)(x.view(1, 1))
    assert (total + x).item() == 1


def test_an_op_that_cannot_run_is_named_with_the_users_line(device):
    x = torch.ones(3, device=device)
    with pytest.raises(gb.UnsupportedError, match="no translation") as refusal:
        torch.special.airy_ai(x)
    line = inspect.currentframe().f_lineno - 1
    assert str(refusal.value).startswith("aten.special_airy_ai.default: ")
    assert f'"{__file__}", line {line}: torch.special.airy_ai(x)' in str(refusal.value)
    with pytest.raises(gb.UnsupportedError, match=r"size of its result.*torch\.where"):
        x.nonzero()


class Unlucky(torch.autograd.Function):
    forward = staticmethod(lambda context, x: 2 * x)
    backward = staticmethod(lambda context, gradient: torch.special.airy_ai(gradient))


def test_an_error_in_backward_reaches_the_caller(device):
    x = torch.ones(3, device=device, requires_grad=True)
    with pytest.raises(gb.UnsupportedError, match=r"(?s)airy_ai.*UnluckyBackward.*test_device"):
        Unlucky.apply(x).sum().backward()
    (y := 2 * x).register_hook(lambda gradient: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        torch.autograd.grad(y.sum(), x)
    (3 * x).sum().backward()
    assert x.grad.tolist() == [3] * 3


def test_ctrl_c_leaves_a_loop_that_can_go_on(device, ctrl_c):
    weight = torch.zeros(2, device=device, requires_grad=True)

    def loop(steps=500):
        for _ in range(steps):
            (weight + 1).exp().log().sum().backward()

    loop(1)  # An interrupted import would harm other tests.
    stops = 0
    for delay in np.linspace(0.001, 0.004, 40):
        try:
            ctrl_c(delay)
            loop()
        except KeyboardInterrupt:
            stops += 1
    assert stops > 35  # Python drops one that arrives in a finalizer.
    weight.grad = None
    (2 * weight).sum().backward()
    assert weight.grad.tolist() == [2, 2]


def test_pytorchs_own_data_loader_works_on_device_tensors(device):
    x = torch.arange(10.0).view(5, 2)
    rows = torch.utils.data.TensorDataset(x.to(device))
    batches = [batch for (batch,) in torch.utils.data.DataLoader(rows, batch_size=2)]
    torch.testing.assert_close(torch.cat(batches).cpu(), x)


def test_a_lazy_layer_must_be_built_first(device):
    with pytest.raises(gb.UnsupportedError, match="once on the CPU"):
        nn.LazyLinear(2).to(device)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int64])
def test_an_op_that_repeats_with_other_numbers_uses_them(device, dtype):
    x = torch.tensor([1, -2, 3], dtype=dtype)
    for number in 2, 2.0, 0.1, 0.0, -0.0, 1e30, float("nan"):
        for op in torch.mul, torch.div, torch.rsub, torch.pow:
            torch.testing.assert_close(
                op(x.to(device), number).cpu(), op(x, number), equal_nan=True
            )
