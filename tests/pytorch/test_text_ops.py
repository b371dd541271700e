"""What PyTorch's own samples of embeddings and attention leave out."""

import math

import numpy as np
import pytest
import torch
from torch.nn import functional

import glovebox as gb
from glovebox.torch.rules.embeddings import embedding


def assert_like_pytorch(device, function, *inputs):
    found = []
    for place in (device, "cpu"):
        own = [x.detach().to(place).requires_grad_(x.is_floating_point()) for x in inputs]
        y = function(*own)
        y.backward(torch.linspace(-1, 2, y.numel()).reshape(y.shape).to(place))
        gradients = [x.grad.cpu().to_dense() for x in own if x.requires_grad]
        found.append([y.detach().cpu(), *gradients])
    torch.testing.assert_close(*found)


@pytest.mark.parametrize(
    "options",
    [{"padding_idx": 1}, {"padding_idx": -1, "scale_grad_by_freq": True}, {"sparse": True}],
)
def test_an_embedding_has_pytorchs_gradient(device, options):
    ids, table = torch.tensor([[0, 1, 1], [3, 0, 0]]), torch.randn(4, 2)
    assert_like_pytorch(device, lambda *x: functional.embedding(*x, **options), ids, table)


def test_our_own_autodiff_leaves_out_the_padding_row(box):
    table, ids = box.encrypt(np.ones((3, 2), "f4")), box.encrypt(np.array([0, 1, 1, 2, 2]))
    gradient = gb.grad(embedding(table, ids, 1, False, False).sum(), table)
    np.testing.assert_array_equal(box.decrypt(gradient), [[1, 1], [0, 0], [2, 2]])


def test_an_id_out_of_range_gives_nan(device):
    rows = functional.embedding(torch.tensor([-1, 0, 3]).to(device), torch.ones(3, 1).to(device))
    torch.testing.assert_close(
        rows.cpu()[:, 0], torch.tensor([math.nan, 1, math.nan]), equal_nan=True
    )


def test_a_table_that_is_too_small_for_a_columns_categories_is_refused(box, device, owner):
    codes = gb.torch.tensor(owner.lend({"town": ["a", "b", "c"]}, box)["town"])
    with pytest.raises(gb.ShapeError, match="3 categories is looked up in only 2 rows"):
        torch.nn.Embedding(2, 4).to(device)(codes)


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_bags_may_be_empty_or_hold_only_padding(device, mode):
    def pooled(ids, table, offsets):
        return functional.embedding_bag(ids, table, offsets, mode=mode, padding_idx=1)

    ids, offsets = torch.tensor([0, 2, 1, 1, 3, 1, 3]), torch.tensor([0, 2, 2, 4, 7])
    assert_like_pytorch(device, pooled, ids, torch.randn(4, 2), offsets)


@pytest.mark.parametrize("additive", [False, True])
def test_a_query_that_may_attend_to_nothing_gives_zeros(device, additive):
    mask = torch.tensor([[True, False, True], [False, False, False], [True, True, True]])
    if additive:
        mask = torch.randn(3, 3).masked_fill(~mask, -math.inf)
    attend = functional.scaled_dot_product_attention
    assert_like_pytorch(device, attend, *torch.randn(3, 2, 2, 3, 4), mask)


def test_attention_drops_weights_and_scales_the_others(device):
    """With equal scores and these values, the result is the matrix of weights."""
    zeros, values = torch.zeros(1, 64, 64, device=device), torch.eye(64)[None].to(device)
    weights = functional.scaled_dot_product_attention(zeros, zeros, values, dropout_p=0.25).cpu()
    assert weights.unique().tolist() == pytest.approx([0, 1 / 48])
    assert (weights == 0).float().mean() == pytest.approx(0.25, abs=0.03)


def test_rms_norm_has_pytorchs_gradient(device):
    x, weight = torch.randn(2, 3, 4), torch.randn(4)
    assert_like_pytorch(device, lambda x, weight: functional.rms_norm(x, [4], weight), x, weight)
