"""Compares one layer on the device with the same layer on the CPU."""

import copy

import torch
from torch.utils import _pytree as pytree


def check_layer(device, layer, *inputs, tolerance=2e-5):
    """Its outputs, the gradients of its inputs and weights, and its buffers afterwards."""
    found = []
    for place in ("cpu", device):
        own = copy.deepcopy(layer).to(place) if isinstance(layer, torch.nn.Module) else layer
        given = pytree.tree_map(lambda x, place=place: x.clone().to(place).requires_grad_(), inputs)
        outputs = [y for y in pytree.tree_leaves(own(*given)) if y is not None]
        floats = [y for y in outputs if y.requires_grad]
        random = torch.Generator().manual_seed(1)
        weights = [torch.randn(y.shape, generator=random, dtype=y.dtype).to(place) for y in floats]
        sources, buffers = pytree.tree_leaves(given), []
        if isinstance(own, torch.nn.Module):
            sources, buffers = [*sources, *own.parameters()], list(own.buffers())
        gradients = torch.autograd.grad(floats, sources, weights)
        found.append([x.detach().cpu() for x in (*outputs, *gradients, *buffers)])
    expected, actual = found
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance, equal_nan=True)
