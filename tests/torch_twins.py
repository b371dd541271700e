"""Two equal PyTorch models: one trained by eager PyTorch, the other on the enclave."""

import copy

import torch

from glovebox.core import tree

OPTIMIZERS = {
    "sgd": lambda weights: torch.optim.SGD(weights, 0.05, momentum=0.9),
    # With the default epsilon, Adam turns the rounding in a gradient of zero into whole steps.
    "adamw": lambda weights: torch.optim.AdamW(weights, 0.01, eps=1e-4),
}


def moved(values, device):
    return tree.map_leaves(lambda x: x.to(device) if torch.is_tensor(x) else x, values)


def train(model, loss_of, batch, optimizer, steps):
    optimizer = optimizer([weight for weight in model.parameters() if weight.requires_grad])
    for _ in range(steps):
        optimizer.zero_grad()
        loss_of(model, batch).backward()
        optimizer.step()
    return model


def train_both(device, model, loss_of, batch, optimizer, steps=5, tolerance=1e-4):
    """Check that the weights and buffers agree, and return the enclave's model and PyTorch's.

    `loss_of(model, batch)` gives the loss, and `optimizer` is a key of OPTIMIZERS or such a value.
    """
    optimizer = OPTIMIZERS.get(optimizer, optimizer)
    plain = train(copy.deepcopy(model), loss_of, batch, optimizer, steps)
    ours = train(copy.deepcopy(model).to(device), loss_of, moved(batch, device), optimizer, steps)
    found = moved(ours.state_dict(), "cpu")
    torch.testing.assert_close(found, dict(plain.state_dict()), rtol=0, atol=tolerance)
    pairs = zip(plain.parameters(), model.parameters(), strict=True)
    change = max((new - old).abs().max() for new, old in pairs)
    assert change > 10 * tolerance, "the weights hardly moved, so their agreement shows little"
    return ours, plain
