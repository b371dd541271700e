"""Ordinary training loops give eager PyTorch's weights."""

import copy

import pytest
import torch
from torch import nn, optim
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from torch_twins import moved, train_both

import glovebox as gb


def mlp():
    return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 3))


def cnn(momentum=0.1):
    return nn.Sequential(
        *(nn.Conv2d(2, 4, 3, padding=1), nn.BatchNorm2d(4, momentum=momentum), nn.ReLU(True)),
        *(nn.MaxPool2d(2), nn.Flatten(), nn.Linear(36, 3)),
    )


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(4, 5, 2, batch_first=True), nn.Linear(5, 3)

    def forward(self, x):
        return self.head(self.lstm(x)[0][:, -1])


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(9, 8, padding_idx=0), nn.Linear(8, 3)
        layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2)

    def forward(self, ids):
        return self.head(self.encoder(self.embedding(ids), src_key_padding_mask=ids == 0)[:, 0])


def padded_ids():
    return torch.randint(1, 9, (8, 5)) * (torch.arange(5) < torch.randint(1, 6, (8, 1)))


MODELS = {
    "mlp": (mlp, lambda: torch.randn(8, 4)),
    "cnn": (cnn, lambda: torch.randn(8, 2, 6, 6)),
    "lstm": (Recurrent, lambda: torch.randn(8, 3, 4)),
    "transformer": (Encoder, padded_ids),
}


def loss_of(model, batch):
    return functional.cross_entropy(model(batch[0]), batch[1])


def batch_for(name="mlp"):
    return MODELS[name][1](), torch.randint(3, (8,))


@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
@pytest.mark.parametrize("name", MODELS)
def test_five_steps_give_pytorchs_weights_and_predictions(device, name, optimizer):
    batch = batch_for(name)
    ours, plain = train_both(device, MODELS[name][0](), loss_of, batch, optimizer)
    for mode in torch.no_grad, torch.inference_mode:
        with mode():
            found, expected = ours.eval()(batch[0].to(device)), plain.eval()(batch[0])
            torch.testing.assert_close(found.cpu(), expected, rtol=0, atol=1e-4)


def test_batch_norm_with_a_cumulative_average_reads_its_public_counter(device):
    train_both(device, cnn(momentum=None), loss_of, batch_for("cnn"), "sgd", steps=2)


OPTIMIZERS = [
    (optim.Adadelta, {}),
    (optim.Adafactor, {"lr": 0.05}),
    (optim.Adagrad, {"lr_decay": 0.1}),
    (optim.Adam, {"amsgrad": True, "weight_decay": 0.1}),
    (optim.Adamax, {}),
    (optim.AdamW, {"maximize": True}),
    (optim.ASGD, {"lr": 0.1, "t0": 1}),
    (optim.NAdam, {}),
    (optim.RAdam, {"lr": 0.1, "betas": (0.9, 0.8)}),
    (optim.RMSprop, {"centered": True, "momentum": 0.5}),
    (optim.Rprop, {}),
    (optim.SGD, {"lr": 0.1, "momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
]


@pytest.mark.parametrize("foreach", [False, True])
@pytest.mark.parametrize(("kind", "options"), OPTIMIZERS, ids=[x.__name__ for x, _ in OPTIMIZERS])
def test_each_optimizer_gives_pytorchs_weights(device, kind, options, foreach):
    def make(weights):
        return kind(weights, foreach=foreach, **options)

    train_both(device, nn.Linear(4, 3), loss_of, batch_for(), make, steps=7)


def test_every_optimizer_is_tested():
    kinds = {x for x in vars(optim).values() if isinstance(x, type)} - {optim.Optimizer}
    assert kinds - {kind for kind, _ in OPTIMIZERS} == {optim.LBFGS, optim.Muon, optim.SparseAdam}


@pytest.mark.parametrize(
    ("layer", "make", "message"),
    [
        (nn.Embedding(3, 3), lambda w: optim.Adam(w, fused=True), "fused=True"),
        (nn.Embedding(3, 3), lambda w: optim.SGD(w, fused=True), "fused=True"),
        (nn.Embedding(3, 3), optim.Muon, "bfloat16"),
    ],
)
def test_an_optimizer_that_cannot_run_says_why(device, layer, make, message):
    with pytest.raises(gb.UnsupportedError, match=message):
        train_both(device, layer, lambda model, ids: model(ids).sum(), torch.tensor([1]), make)


def test_sparse_adam_is_refused_as_gradients_are_dense(device):
    layer, ids = nn.Embedding(3, 3, sparse=True), torch.tensor([1])
    with pytest.raises(RuntimeError, match="consider Adam instead"):
        train_both(device, layer, lambda model, ids: model(ids).sum(), ids, optim.SparseAdam)


def on_both(device, loop, model=None):
    """`loop(model, batch)` trains. Checks the weights that it leaves."""
    plain, batch = model or mlp(), batch_for()
    ours, start = copy.deepcopy(plain).to(device), copy.deepcopy(plain.state_dict())
    loop(plain, batch)
    loop(ours, moved(batch, device))
    torch.testing.assert_close(ours.cpu().state_dict(), plain.state_dict(), rtol=0, atol=1e-4)
    assert any((start[name] - x).abs().max() > 1e-3 for name, x in plain.state_dict().items())


def test_lbfgs_and_plateaus_run_where_values_may_be_read(device):
    def loop(model, batch):
        optimizer = optim.LBFGS(model.parameters(), 0.5, max_iter=2)
        schedule = optim.lr_scheduler.ReduceLROnPlateau(optimizer, "max", patience=0)

        def closure():
            optimizer.zero_grad()
            (loss := loss_of(model, batch)).backward()
            return loss

        for _ in range(3):
            schedule.step(optimizer.step(closure).detach())
        assert optimizer.param_groups[0]["lr"] < 0.5

    on_both(device, loop, nn.Linear(4, 3))


@pytest.mark.parametrize("foreach", [False, True])
def test_schedules_clipping_and_accumulation(device, foreach):
    def loop(model, batch):
        optimizer = optim.AdamW(model.parameters())
        schedule = optim.lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=5)
        for _ in range(4):
            for half in slice(4), slice(4, 8):
                loss_of(model, [x[half] for x in batch]).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.5, foreach=foreach)
            nn.utils.clip_grad_value_(model.parameters(), 0.1, foreach=foreach)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad(set_to_none=foreach)

    on_both(device, loop)


def test_a_hand_written_update_with_a_gradient_penalty(device):
    def loop(model, batch):
        weights = list(model.parameters())
        for _ in range(3):
            loss = loss_of(model, batch)
            (slope,) = torch.autograd.grad(loss, weights[0], create_graph=True)
            grads = torch.autograd.grad(loss + slope.square().sum(), weights)
            for weight, grad in zip(weights, grads, strict=True):
                weight.data -= 0.1 * grad

    on_both(device, loop)


def test_an_average_of_weights_and_an_optimizers_state_can_be_copied(device):
    def loop(model, batch):
        average = optim.swa_utils.AveragedModel(model)
        optimizer = optim.Adam(model.parameters(), 0.01)
        for _ in range(3):
            loss_of(model, batch).backward()
            optimizer.step()
            average.update_parameters(model)
            state, optimizer = copy.deepcopy(optimizer.state_dict()), optim.Adam(model.parameters())
            optimizer.load_state_dict(state)
        model.load_state_dict(average.module.state_dict())

    on_both(device, loop)


@pytest.mark.filterwarnings("ignore:.*autocast", "ignore:.*GradScaler")
def test_mixed_precision_stays_in_float32_or_is_refused(device):
    def loop(model, batch, scaling=False):
        kind = batch[0].device.type
        optimizer = optim.SGD(model.parameters(), 0.1)
        scaler = torch.amp.GradScaler(kind, enabled=scaling)
        with torch.autocast(kind, enabled=kind != "cpu"):
            loss = loss_of(model, batch)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()

    on_both(device, loop)
    with pytest.raises(gb.UnsupportedError, match="enabled=False"):
        loop(mlp().to(device), moved(batch_for(), device), scaling=True)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_draws_the_same_dropout_again(device, reentrant):
    model = nn.Sequential(nn.Linear(4, 16), nn.Dropout(), nn.Linear(16, 1)).to(device)
    x = torch.randn(8, 4).to(device).requires_grad_()

    def gradient(forward, seed):
        torch.manual_seed(seed)
        model.zero_grad()
        forward(x).square().sum().backward()
        return model[0].weight.grad.cpu()

    expected = gradient(model, 1)
    found = gradient(lambda x: checkpoint(model, x, use_reentrant=reentrant), 1)
    torch.testing.assert_close(found, expected)
    assert not torch.allclose(gradient(model, 2), expected)
