"""LSTM, GRU and RNN layers and cells give what PyTorch gives."""

import re

import pytest
import torch
from support import ROOT
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch_layers import check_layer
from torch_twins import train_both

import glovebox as gb

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")


@pytest.mark.parametrize(
    ("kind", "options", "shape"),
    [
        (nn.LSTM, {}, (5, 2, 3)),
        (nn.LSTM, {"num_layers": 2, "bidirectional": True, "batch_first": True}, (2, 4, 3)),
        (nn.LSTM, {"proj_size": 2, "bias": False, "num_layers": 2}, (3, 3)),
        (nn.LSTM, {"proj_size": 2, "bidirectional": True}, (3, 2, 3)),
        (nn.GRU, {"num_layers": 2, "bidirectional": True}, (3, 2, 3)),
        (nn.GRU, {"bias": False}, (1, 2, 3)),
        (nn.RNN, {"bidirectional": True}, (3, 2, 3)),
        (nn.RNN, {"nonlinearity": "relu"}, (3, 2, 3)),
        (nn.LSTMCell, {}, (2, 3)),
        (nn.GRUCell, {"bias": False}, (3,)),
        (nn.RNNCell, {}, (2, 3)),
    ],
)
def test_a_layer_and_its_gradients(device, kind, options, shape):
    check_layer(device, kind(3, 4, **options), torch.randn(shape))


def test_the_first_state_gets_its_gradient(device):
    state = torch.randn(2, 2, 4), torch.randn(2, 2, 4)
    check_layer(device, nn.LSTM(3, 4, 2), torch.randn(3, 2, 3), state)


def test_one_tensor_may_be_both_parts_of_the_state(device):
    def cell(x, state, *weights):
        return torch.lstm_cell(x, (state, state), *weights)

    check_layer(device, cell, *map(torch.randn, [(2, 3), (2, 4), (16, 3), (16, 4)]))


class Packing(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        packed = pack_padded_sequence(x, [2, 4, 1], batch_first=True, enforce_sorted=False)
        output, state = self.layer(packed)
        return pad_packed_sequence(output, batch_first=True, total_length=5), state


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_sequences_with_public_lengths_can_be_packed(device, kind):
    check_layer(device, Packing(kind(3, 4, bidirectional=True)), torch.randn(3, 5, 3))


@pytest.mark.parametrize("enforce_sorted", [True, False])
def test_secret_lengths_are_refused_with_the_remedy(device, enforce_sorted):
    x, lengths = torch.randn(4, 2, 3).to(device), torch.tensor([4, 2]).to(device)
    with pytest.raises(gb.UnsupportedError, match=r"public lengths.*lengths - 1"):
        pack_padded_sequence(x, lengths, enforce_sorted=enforce_sorted)


def test_the_guides_remedy_gives_the_packed_state(device):
    lstm, x, lengths = nn.LSTM(3, 4, batch_first=True), torch.randn(2, 4, 3), torch.tensor([3, 1])
    _, (expected, _) = lstm(pack_padded_sequence(x, lengths, batch_first=True))
    (code,) = re.findall(
        r"```python\n(.*?)```", (ROOT / "docs/pytorch-layers.md").read_text(), re.S
    )
    names = {"lstm": lstm.to(device), "x": x.to(device), "lengths": lengths.to(device)}
    exec(code, {"torch": torch}, names)
    torch.testing.assert_close(names["last"].cpu(), expected[0])


def test_dropout_is_between_the_layers_and_only_in_training(device):
    x = torch.randn(3, 2, 3)
    check_layer(device, nn.GRU(3, 4, 2, dropout=1.0), x)
    check_layer(device, nn.GRU(3, 4, 2, dropout=0.5).eval(), x)


def test_a_layer_runs_in_inference_mode(device):
    layer, x = nn.LSTM(3, 4), torch.randn(3, 2, 3)
    expected = layer(x)[0]
    layer.to(device)
    with torch.inference_mode():
        torch.testing.assert_close(layer(x.to(device))[0].cpu(), expected)


def test_a_state_of_another_batch_size_is_refused(device):
    x, state = torch.zeros(2, 3).to(device), torch.zeros(1, 4).to(device)
    with pytest.raises(gb.ShapeError, match=r"the state must be \(2, 4\), not \(1, 4\)"):
        nn.GRUCell(3, 4).to(device)(x, state)


@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
def test_an_lstm_trains_as_in_pytorch(device, optimizer):
    def loss(model, batch):
        output, _ = model[0](batch[0])
        return nn.functional.mse_loss(model[1](output[:, -1]), batch[1])

    model = nn.ModuleList([nn.LSTM(3, 8, 2, batch_first=True), nn.Linear(8, 1)])
    train_both(device, model, loss, [torch.randn(4, 6, 3), torch.randn(4, 1)], optimizer)
