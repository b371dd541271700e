"""Tiny PyTorch models with stock layers, each for some columns of one made-up table."""

import numpy as np
import torch
from torch import nn

ROWS = 10
_RANDOM = np.random.default_rng(0)
_IDS = _RANDOM.integers(1, 9, (ROWS, 5)) * (np.arange(5) < _RANDOM.integers(2, 6, (ROWS, 1)))
COLUMNS = {
    "x": _RANDOM.normal(size=(ROWS, 6)).astype("f4"),
    "series": _RANDOM.normal(size=(ROWS, 4, 8)).astype("f4"),
    "image": _RANDOM.normal(size=(ROWS, 2, 6, 6)).astype("f4"),
    "ids": _IDS,
    "y": _RANDOM.integers(0, 3, ROWS),
}


def plain_columns():
    return {name: torch.from_numpy(values) for name, values in COLUMNS.items()}


class Net(nn.Module):
    """Layers, and a function of them and the inputs."""

    def __init__(self, function, **layers):
        super().__init__()
        self.function = function
        for name, layer in layers.items():
            setattr(self, name, layer)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def mlp():
    return nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 3))


def shared():
    layer = nn.Linear(6, 6)
    return nn.Sequential(layer, nn.Tanh(), layer, nn.Linear(6, 3))


def cnn(norm=lambda: nn.GroupNorm(2, 4)):
    layers = nn.Conv2d(2, 4, 3, padding=1), norm(), nn.ReLU(), nn.MaxPool2d(2)
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(36, 3))


def frozen_batch_norm():
    model = cnn(lambda: nn.BatchNorm2d(4))
    model(torch.randn(8, 2, 6, 6) + 1)
    model[1].eval()
    return model


def embedding():
    return nn.Sequential(nn.Embedding(9, 4, padding_idx=0), nn.Flatten(), nn.Linear(20, 3))


def tied():
    def function(net, ids):
        return net.out(net.embed(ids).mean(1).tanh())

    model = Net(function, embed=nn.Embedding(9, 4), out=nn.Linear(4, 9, bias=False))
    model.out.weight = model.embed.weight
    return model


def lstm():
    def function(net, x):
        return net.out(net.lstm(x)[0][:, -1])

    layer = nn.LSTM(8, 6, 2, batch_first=True)
    return Net(function, lstm=layer, out=nn.Linear(6, 3))


def attention():
    def function(net, x):
        return net.out(net.attend(x, x, x)[0].mean(1))

    layer = nn.MultiheadAttention(8, 2, batch_first=True)
    return Net(function, attend=layer, out=nn.Linear(8, 3))


def encoder():
    def function(net, ids):
        return net.out(net.encode(net.embed(ids), src_key_padding_mask=ids == 0)[:, 0])

    layer = nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True)
    encode = nn.TransformerEncoder(layer, 1, enable_nested_tensor=False)
    return Net(function, embed=nn.Embedding(9, 8), encode=encode, out=nn.Linear(8, 3))


def bert(vocabulary=9):
    import transformers

    sizes = {"hidden_size": 8, "intermediate_size": 16, "max_position_embeddings": 8}
    depth = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_labels": 3}
    steady = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0, "initializer_range": 0.3}
    config = transformers.BertConfig(vocab_size=vocabulary, **sizes, **depth, **steady)
    return transformers.BertForSequenceClassification(config)


def lora():
    import peft
    import transformers

    steady = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0, "initializer_range": 0.3}
    sizes = {"vocab_size": 9, "n_positions": 8, "n_embd": 16, "n_layer": 1, "n_head": 2}
    config = transformers.GPT2Config(**sizes, **steady, bos_token_id=1, eos_token_id=1)
    options = peft.LoraConfig(r=4, fan_in_fan_out=True, init_lora_weights=False)
    return peft.get_peft_model(transformers.GPT2LMHeadModel(config), options)
