"""Convolution, pooling, padding, resizing and normalisation give what PyTorch gives."""

import copy
import math

import pytest
import torch
from support import ROOT, run_script
from torch import nn
from torch_layers import check_layer
from torch_twins import train_both

import glovebox as gb

LAYERS = [
    (nn.Conv1d(4, 6, 3, 2, 2, 2), (2, 4, 9)),
    (nn.Conv1d(2, 3, 4, padding="same"), (2, 7)),
    (nn.Conv2d(8, 3, (3, 2), (2, 1), (1, 0), bias=False), (2, 8, 7, 6)),
    (nn.Conv2d(8, 16, 1, 2), (2, 8, 4, 5)),
    (nn.Conv2d(8, 8, 3, padding=1), (3, 8, 1, 1)),
    (nn.Conv2d(3, 4, 5, 2, 4, 2), (2, 3, 2, 3)),
    (nn.Conv2d(4, 6, 3, groups=2, padding=1, padding_mode="reflect"), (2, 4, 5, 5)),
    (nn.Conv2d(4, 4, 3, 2, groups=4, padding=2, padding_mode="circular"), (2, 4, 5, 6)),
    (nn.Conv2d(3, 6, 2, groups=3, padding=1, padding_mode="replicate"), (2, 3, 4, 4)),
    (nn.Conv2d(3, 4, 3), (0, 3, 5, 5)),
    (nn.Conv3d(2, 3, 2, (1, 2, 1), 1), (2, 2, 3, 4, 3)),
    (nn.ConvTranspose1d(4, 4, 3, 1, 0, 2, groups=4, dilation=3), (2, 4, 5)),
    (nn.ConvTranspose2d(4, 6, 3, 2, 1, 1, groups=2), (2, 4, 3, 4)),
    (nn.ConvTranspose2d(5, 8, 4, 2, 3), (2, 5, 3, 4)),
    (nn.ConvTranspose3d(2, 3, 2, 2), (1, 2, 2, 3, 2)),
    (nn.AvgPool1d(30, 7, 3), (2, 3, 50)),
    (nn.AvgPool2d(2), (3, 5, 6)),
    (nn.AvgPool2d(3, 2, 1, ceil_mode=True), (2, 3, 6, 7)),
    (nn.AvgPool2d(3, 2, 1, ceil_mode=True, count_include_pad=False), (2, 3, 6, 7)),
    (nn.AvgPool3d(2, 1, 1, divisor_override=3), (1, 2, 3, 3, 3)),
    (nn.AdaptiveAvgPool2d((3, 7)), (2, 3, 7, 5)),
    (nn.AdaptiveAvgPool3d(2), (2, 3, 5, 4)),
    (nn.ConstantPad2d((2, -1, 0, 1), 0.5), (2, 3, 4, 4)),
    (nn.ReflectionPad2d((3, -2, 0, 1)), (2, 3, 4, 4)),
    (nn.ReplicationPad1d((5, 2)), (3, 4)),
    (nn.Upsample(scale_factor=2), (2, 3, 3, 4)),
    (nn.Upsample(scale_factor=0.6, mode="nearest-exact"), (2, 3, 31)),
    (nn.Upsample(scale_factor=1.7, mode="bilinear"), (2, 3, 9, 4)),
    (nn.Upsample((5, 20), mode="bicubic", align_corners=True), (1, 2, 17, 9)),
    (nn.Upsample((2, 5, 1), mode="trilinear"), (1, 2, 3, 3, 3)),
    (nn.Unfold((2, 3), 2, 1, (1, 2)), (2, 3, 5, 6)),
    (nn.Fold((4, 5), 2, padding=1, stride=(1, 2)), (2, 12, 15)),
    (nn.PixelShuffle(2), (2, 8, 2, 3)),
    (nn.PixelUnshuffle(3), (2, 3, 6)),
    (nn.ChannelShuffle(2), (2, 6, 2, 2)),
    (nn.BatchNorm1d(3), (5, 3)),
    (nn.BatchNorm1d(3, affine=False, track_running_stats=False).eval(), (2, 3, 4)),
    (nn.BatchNorm2d(3, momentum=0.3), (2, 3, 4, 5)),
    (nn.BatchNorm2d(3).eval(), (2, 3, 4, 5)),
    (nn.GroupNorm(2, 6), (2, 6, 3, 4)),
    (nn.GroupNorm(1, 4, affine=False), (3, 4)),
    (nn.InstanceNorm2d(3, affine=True, track_running_stats=True), (2, 3, 4, 5)),
]
MAX_POOLS = [
    (nn.MaxPool1d(3, 2, 1, 2, return_indices=True), (2, 3, 12)),
    (nn.MaxPool2d(3, 2, 1, return_indices=True, ceil_mode=True), (2, 3, 8, 7)),
    (nn.MaxPool2d(6, 3, 2, return_indices=True), (3, 9, 9)),
    (nn.MaxPool3d(2, return_indices=True, ceil_mode=True), (1, 2, 3, 4, 5)),
    (nn.AdaptiveMaxPool2d((3, 2), return_indices=True), (2, 3, 7, 5)),
]


def named(value):
    return type(value).__name__ if isinstance(value, nn.Module) else "x".join(map(str, value))


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(("layer", "shape"), LAYERS, ids=named)
def test_a_layer_and_its_gradients(device, layer, shape):
    layer = copy.deepcopy(layer)
    for value in layer.state_dict().values():
        if value.is_floating_point():
            value.uniform_(0.2, 1)
    check_layer(device, layer, torch.randn(shape))


@pytest.mark.parametrize(("layer", "shape"), MAX_POOLS, ids=named)
def test_max_pooling_breaks_ties_as_pytorch_does(device, layer, shape):
    x = torch.randint(3, shape).float()
    check_layer(device, layer, x)
    check_layer(device, layer, torch.full(shape, -math.inf))
    check_layer(device, layer, torch.where(x == 0, math.nan, x))


def test_unpooling_puts_values_back(device):
    def unpool(x):
        return nn.functional.max_unpool2d(*nn.MaxPool2d(3, 2, return_indices=True)(x), 3, 2)

    check_layer(device, unpool, torch.randn(2, 3, 5, 7))


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_shrinking_with_antialiasing(device, mode):
    def shrink(x):
        return nn.functional.interpolate(x, (4, 30), mode=mode, antialias=True)

    check_layer(device, shrink, torch.randn(1, 2, 90, 70))


def test_a_convolution_differentiates_twice(device):
    def gradient(x, weight):
        y = nn.functional.conv2d(x, weight, stride=2, padding=1)
        return torch.autograd.grad((y * y).sum(), [x, weight], create_graph=True)

    check_layer(device, gradient, torch.randn(2, 2, 5, 5), torch.randn(3, 2, 3, 3), tolerance=1e-4)


def test_batch_norm_without_momentum_averages_all_batches(device):
    plain, ours = nn.BatchNorm2d(3, momentum=None), nn.BatchNorm2d(3, momentum=None).to(device)
    for x in torch.randn(3, 4, 3, 2, 2):
        plain(x), ours(x.to(device))
    torch.testing.assert_close(ours.cpu().state_dict(), plain.state_dict())


def test_batch_norm_is_accurate_far_from_zero(device):
    """A variance from the mean of the squares would lose every digit here."""
    x, g = 1000 + torch.randn(8, 16, 32, 32), torch.randn(8, 16, 32, 32)

    def gradient(place, dtype):
        given = x.to(place, dtype, copy=True).requires_grad_()
        y = nn.BatchNorm2d(16).to(place, dtype)(given)
        return torch.autograd.grad(y, given, g.to(place, dtype))[0].cpu().double()

    assert (gradient(device, torch.float32) - gradient("cpu", torch.float64)).abs().max() < 1e-5


def test_the_example_learns():
    assert run_script(ROOT / "examples" / "torch_images.py")["main"]() > 0.95


class Residual(nn.Sequential):
    def forward(self, x):
        return super().forward(x).add_(x).relu_()


def cnn():
    """A convolution before BatchNorm has no bias, whose gradient would be rounding error alone."""
    return nn.Sequential(
        nn.Conv2d(3, 8, 3, padding=1, bias=False),
        nn.BatchNorm2d(8),
        nn.ReLU(inplace=True),
        nn.MaxPool2d(3, 2, 1),
        Residual(nn.Conv2d(8, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8)),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(8, 4),
    )


@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
def test_a_cnn_with_batch_norm_trains_as_in_pytorch(device, optimizer):
    def loss(model, batch):
        return nn.functional.cross_entropy(model(batch[0]), batch[1])

    train_both(device, cnn(), loss, [torch.randn(6, 3, 8, 8), torch.randint(4, (6,))], optimizer)


def test_a_deep_networks_gradient_is_as_accurate_as_pytorchs(device):
    """It is smooth. With ReLU, either side's error jumps whenever rounding changes one sign."""
    model, x = nn.Sequential(), torch.randn(8, 16, 8, 8)
    for _ in range(8):
        model.extend([nn.Conv2d(16, 16, 3, padding=1, bias=False), nn.BatchNorm2d(16), nn.SiLU()])

    def gradient(place, dtype):
        own, given = copy.deepcopy(model).to(place, dtype), x.to(place, dtype)
        return torch.autograd.grad(own(given), own[0].weight, given)[0].cpu().double()

    exact = gradient("cpu", torch.float64)
    ours, theirs = ((gradient(place, torch.float32) - exact).norm() for place in (device, "cpu"))
    assert ours < 2 * theirs


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (nn.Conv2d(4, 4, 3), "needs 4 channels, not 3"),
        (nn.Conv2d(3, 4, 7), "a kernel of 7 does not fit an axis of 5"),
        (nn.MaxPool2d(6), "a kernel of 6 does not fit an axis of 5"),
        (nn.ReflectionPad2d(5), "needs a longer axis than 5"),
    ],
)
def test_a_layer_that_does_not_fit_says_why(device, layer, message):
    with pytest.raises(gb.ShapeError, match=message):
        layer.to(device)(torch.zeros(2, 3, 5, 5).to(device))


def test_a_transposed_convolution_refuses_integers(device):
    ones = torch.ones(1, 1, 3, dtype=torch.int64).to(device)
    with pytest.raises(gb.ShapeError, match="it takes floats, not int64"):
        nn.functional.conv_transpose1d(ones, ones)
