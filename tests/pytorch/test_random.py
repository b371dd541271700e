"""Random ops follow PyTorch's generator, and have its distributions."""

import pytest
import torch
from torch.nn import functional

COUNT = 4000
DRAWS = {
    "rand": lambda x: torch.rand(COUNT, device=x.device),
    "randn": lambda x: torch.randn(COUNT, device=x.device, dtype=torch.float64),
    "rand_like": torch.rand_like,
    "randn_like": torch.randn_like,
    "randint": lambda x: torch.randint(-2, 3, x.shape, device=x.device),
    "randint_like": lambda x: torch.randint_like(x, 4),
    "random_": lambda x: x.long().random_(2, 5),
    "randperm": lambda x: torch.randperm(COUNT, device=x.device),
    "uniform_": lambda x: x.clone().uniform_(-1, 3),
    "normal_": lambda x: x.clone().normal_(2, 3),
    "normal": lambda x: torch.normal(x, 2 * x),
    "normal of numbers": lambda x: torch.normal(1.0, 2.0, x.shape, device=x.device),
    "exponential_": lambda x: x.clone().exponential_(2),
    "log_normal_": lambda x: x.clone().log_normal_(0, 0.5),
    "bernoulli": torch.bernoulli,
    "bernoulli_": lambda x: x.bool().bernoulli_(0.8),
    "multinomial": lambda x: torch.multinomial(x[:4].cumsum(0), COUNT, True),
    "multinomial of rows": lambda x: torch.multinomial(x.view(-1, 4).cumsum(1), 2),
    "dropout": lambda x: functional.dropout(x, 0.3),
    "dropout in place": lambda x: functional.dropout(x.clone(), 0.3, inplace=True),
    "dropout1d": lambda x: functional.dropout1d(x.view(2, -1, 1), 0.3),
    "gumbel_softmax": lambda x: functional.gumbel_softmax(x.view(-1, 2)),
}


@pytest.mark.parametrize("name", DRAWS)
def test_a_draw_repeats_with_the_seed_and_has_pytorchs_distribution(device, name):
    x = torch.full((COUNT,), 0.3)
    expected, found = DRAWS[name](x), []
    for _ in range(2):
        torch.manual_seed(5)
        found += [DRAWS[name](x.to(device)).cpu() for _ in range(2)]
    assert torch.equal(found[0], found[2])
    assert not torch.equal(found[0], found[1])
    assert (found[0].shape, found[0].dtype) == (expected.shape, expected.dtype)
    # The Kolmogorov-Smirnov distance, with room for rounding at the steps of a discrete one.
    ours, theirs = (draw.double().ravel().sort().values for draw in (found[0], expected))
    points = theirs + 1e-5
    gap = torch.searchsorted(ours, points) - torch.searchsorted(theirs, points)
    assert gap.abs().max() < 0.06 * len(theirs)


def test_a_generator_of_its_own_leaves_the_global_one_alone(device):
    state = torch.get_rng_state()
    first, second = (
        torch.randn(5, device=device, generator=torch.Generator().manual_seed(1)) for _ in range(2)
    )
    assert torch.equal(first, second)
    assert torch.equal(torch.get_rng_state(), state)


def test_a_draw_keeps_its_value_from_one_program_to_the_next(device):
    noise = torch.randn(5, device=device)
    twice = (2 * noise).cpu()
    assert torch.equal(twice, 2 * noise.cpu())
