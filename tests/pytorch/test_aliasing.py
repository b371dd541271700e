"""Views and in-place ops behave as on the CPU: values, strides, sharing and errors."""

import copy
import os
import random

import pytest
import torch

import glovebox as gb

SEEDS = range(int(os.environ.get("GLOVEBOX_SESSIONS_OF_VIEWS", 40)))


def draw_move(draw, tensors):
    """A function of the list of tensors, which gives a tensor to add to that list."""
    i, j = draw.randrange(len(tensors)), draw.randrange(len(tensors))
    x = tensors[i]
    axis, other = (draw.randrange(max(x.ndim, 1)) for _ in range(2))
    size = x.shape[axis] if x.ndim else 1
    start, step, number = draw.randrange(size + 1), draw.randint(1, 3), draw.randint(-3, 3)
    length, order = draw.randint(0, size - start), draw.sample(range(x.ndim), x.ndim)
    factor = draw.choice([n for n in (1, 2, 3, 4, 6) if x.numel() % n == 0])
    fresh = torch.tensor([draw.randint(-9, 9) for _ in range(x.numel())]).reshape(x.shape)
    moves = [
        lambda t: t[i].transpose(axis, other),
        lambda t: t[i].permute(order),
        lambda t: t[i].narrow(axis, start, length),
        lambda t: t[i][(slice(None),) * axis + (slice(start // 2, None, step),)],
        lambda t: t[i].select(axis, start),
        lambda t: t[i].view(factor, -1),
        lambda t: t[i].reshape(-1, factor),
        lambda t: t[i].flatten(),
        lambda t: t[i].unsqueeze(axis),
        lambda t: t[i].squeeze(),
        lambda t: t[i].expand(2, *x.shape),
        lambda t: t[i].diagonal(number // 2, axis, other),
        lambda t: t[i].unfold(axis, step, step + 1),
        lambda t: t[i].chunk(2, axis)[-1],
        lambda t: t[i].as_strided((2, 2), (step + 1, 1)),
        lambda t: t[i].detach(),
        lambda t: t[i].data,
        lambda t: t[i].contiguous(),
        lambda t: t[i].clone(),
        lambda t: t[i].double(),
        lambda t: t[i] * 2,
        lambda t: t[i] + t[j],
        lambda t: t[i].add_(number),
        lambda t: t[i].mul_(-1),
        lambda t: t[i].fill_(number),
        lambda t: t[i].copy_(fresh),
        lambda t: t[i].copy_(t[j].clone()),
        lambda t: t[i].sub_(fresh.to(t[i].device)),
        lambda t: torch.neg(t[i].clone(), out=t[i]),
        lambda t: t[i].transpose_(axis, other),
        lambda t: t[i].unsqueeze_(axis),
    ]
    return draw.choice(moves)


def strides(tensor):
    """An axis with one element has no stride to speak of."""
    pairs = zip(tensor.shape, tensor.stride(), strict=True)
    return [stride for size, stride in pairs if size > 1 and tensor.numel()]


@pytest.mark.parametrize("seed", SEEDS)
def test_random_views_and_writes_agree_with_the_cpu(device, seed):
    draw = random.Random(seed)
    plain = [torch.arange(48.0).reshape(draw.choice([(2, 4, 6), (6, 8), (48,), (4, 1, 3, 4)]))]
    ours = [plain[0].to(device)]
    while len(plain) < 25:
        move = draw_move(draw, plain)
        try:
            plain.append(move(plain))
        except (RuntimeError, IndexError):
            with pytest.raises((RuntimeError, IndexError, gb.ShapeError)):
                move(ours)
            continue
        ours.append(move(ours))
        if draw.random() < 0.1:
            ours[0].cpu()
    for found, expected in zip(ours, plain, strict=True):
        assert strides(found) == strides(expected)
        assert found.is_contiguous() == expected.is_contiguous()
        assert found._version == expected._version
        torch.testing.assert_close(found.cpu(), expected, rtol=0, atol=0)


def on_both(device, function):
    expected = function(lambda *shape: torch.arange(float(torch.Size(shape).numel())).view(shape))
    found = function(
        lambda *shape: torch.arange(float(torch.Size(shape).numel())).view(shape).to(device)
    )
    torch.testing.assert_close([x.cpu() for x in found], list(expected))


def test_assigning_data_shares_it(device):
    def assign(make):
        weight, source = torch.nn.Parameter(make(2, 3)), make(4) + 5
        weight.data = source
        source.mul_(2)
        weight.data[1:] -= 1
        (weight * weight).sum().backward()
        return weight, source, weight.grad

    on_both(device, assign)


def test_data_from_the_cpu_is_refused(device):
    weight = torch.nn.Parameter(torch.ones(2).to(device))
    with pytest.raises(gb.UnsupportedError, match=r"other\.to\(device\)"):
        weight.data = torch.zeros(2)
    with pytest.raises(RuntimeError, match="incompatible tensor type"):
        torch.nn.Parameter(torch.ones(2)).data = weight.data
    assert weight.tolist() == [1, 1]


def test_set_and_resize_keep_sharing(device):
    def change(make):
        a, b, grown = make(2), make(2, 3), make(4)
        a.set_(b.t())
        b.add_(1)
        old = grown[1:]
        grown.resize_(2, 3)[1].fill_(7)
        return a, old, grown, make(6).resize_(2, 2)

    on_both(device, change)


def test_a_deep_copy_keeps_sharing_within_itself_only(device):
    def duplicate(make):
        base = make(2, 3)
        whole, row = copy.deepcopy([base, base[1]])
        row.zero_()
        shallow = copy.copy(base)
        shallow[0] += 1
        return base, whole, row

    on_both(device, duplicate)


def test_gradients_flow_through_writes_to_views(device):
    def differentiate(make):
        x = make(3, 4).requires_grad_()
        y = x * 2
        y[:, 1:3] *= x[:, :2]
        y.t()[0].zero_()
        (y * y).sum().backward()
        return y, x.grad

    on_both(device, differentiate)


def test_autograd_notices_that_a_saved_tensor_was_changed(device):
    y = torch.ones(3, device=device, requires_grad=True).exp()
    y.detach()[1:].add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_a_state_dict_shares_the_weights_and_loads_in_both_directions(device):
    plain, ours = torch.nn.LSTM(2, 3), torch.nn.LSTM(2, 3).to(device)
    ours.load_state_dict(plain.state_dict())
    ours.state_dict()["bias_hh_l0"].add_(1)
    expected = plain.bias_hh_l0.detach() + 1
    plain.load_state_dict(ours.state_dict())
    torch.testing.assert_close(plain.bias_hh_l0.detach(), expected)
    assert ours.bias_hh_l0.device == device


def test_channels_last_is_kept(device):
    x = torch.randn(2, 3, 4, 5)
    ours = x.to(device, memory_format=torch.channels_last) * 2
    assert ours.is_contiguous(memory_format=torch.channels_last)
    assert ours.cpu().stride() == ours.stride()
    torch.testing.assert_close(ours.permute(0, 2, 3, 1).view(-1).cpu(), 2 * x.movedim(1, 3).ravel())


def test_neither_side_of_a_transfer_sees_later_writes(device, box):
    plain = torch.ones(3)
    ours, mixed = plain.to(device), torch.zeros(3, device=device) + plain
    plain.add_(1)
    secret = gb.torch.secret(ours)
    gb.torch.tensor(secret).add_(5)
    ours.cpu().add_(5)
    ours.mul_(3)
    assert (ours.tolist(), mixed.tolist()) == ([3] * 3, [1] * 3)
    assert box.decrypt(secret).tolist() == [1] * 3


def test_an_op_on_one_tensor_twice_is_not_mistaken_for_one_on_two(device):
    def combine(make):
        x, y = make(7, 1), make(7, 1) + 1
        return x * x, x * y, torch.cat([x, x]), torch.cat([x, y]), y.add_(y), y.add_(x)

    on_both(device, combine)


def test_an_op_cannot_write_to_two_views_of_one_tensor(device):
    statistics, x = torch.ones(2, 3, device=device), torch.zeros(4, 3, device=device)
    with pytest.raises(gb.UnsupportedError, match="two views"):
        torch.nn.functional.batch_norm(x, *statistics, training=True)
    assert statistics.tolist() == [[1] * 3] * 2
