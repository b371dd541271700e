"""`fit_private` against a loop over the rows in plain PyTorch, in an enclave without noise."""

import copy
import signal

import numpy as np
import pytest
import small_models as models
import torch
from privately import forms_of, without
from small_models import COLUMNS, ROWS, Net, plain_columns
from support import Owner, Served, record_requests
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.utils import parameters_to_vector

import glovebox as gb
from glovebox.core import tree

PRIVACY = gb.Privacy(1, 1e-6, 0.5)


@pytest.fixture(scope="module")
def noiseless(tmp_path_factory):
    with Served(command=without("noise")) as served, served.connect() as box:
        owner = Owner(tmp_path_factory.mktemp("private"))
        yield box, owner.lend(COLUMNS, box, served, epsilon=1000, delta=0.01), owner


def flat(model):
    return parameters_to_vector([weight.detach().cpu() for weight in model.parameters()])


def row_gradients(model, loss_fn, data):
    """One list of gradients for each row, and the rows' mean loss."""
    weights, found, losses = [w for w in model.parameters() if w.requires_grad], [], []
    for row in range(len(tree.leaves(data)[0])):
        x, *y = tree.map_leaves(lambda column, row=row: column[row : row + 1], data)
        losses.append(loss_fn(model(**x) if isinstance(x, dict) else model(x), *y))
        found.append(torch.autograd.grad(losses[-1], weights))
    return found, float(sum(losses).detach()) / len(losses)


def norm(gradients):
    return float(parameters_to_vector([g.contiguous() for g in gradients]).norm())


def clipped_step(model, loss_fn, optimizer, data, clip_norm, rows=ROWS):
    found, loss = row_gradients(model, loss_fn, data)
    scales = [min(1, clip_norm / norm(own)) / rows for own in found]
    weights = [w for w in model.parameters() if w.requires_grad]
    for weight, own in zip(weights, zip(*found, strict=True), strict=True):
        weight.grad = sum(scale * g for scale, g in zip(scales, own, strict=True))
    optimizer.step()
    return loss


def labelled(column):
    return lambda t: [t[column], t["y"]], cross_entropy


def tokens(t):
    return {"input_ids": t["ids"], "attention_mask": (t["ids"] != 0) * 1}


def next_tokens(t):
    return [{**tokens(t), "labels": t["ids"] - 100 * (t["ids"] == 0)}]


# With each, how its weights' norms must be found: by Product, Lookup or Whole gradient.
KINDS = {
    "dense": (models.mlp, *labelled("x"), "PWPW"),
    "shared dense": (models.shared, *labelled("x"), "PWPW"),
    "convolution": (models.cnn, *labelled("image"), "WWWWPW"),
    "frozen BatchNorm": (models.frozen_batch_norm, *labelled("image"), "WWWWPW"),
    "padded embedding": (models.embedding, *labelled("ids"), "LPW"),
    "tied embedding": (models.tied, *labelled("ids"), "W"),
    "LSTM": (models.lstm, *labelled("series"), "PPWW" * 2 + "PW"),
    "attention": (models.attention, *labelled("series"), "PW" * 3),
    "encoder": (models.encoder, *labelled("ids"), "L" + "PW" * 4 + "WWWWPW"),
    "BERT": (
        models.bert,
        lambda t: [tokens(t), t["y"]],
        lambda output, y: cross_entropy(output.logits, y),
        "LLLWW" + "PW" * 4 + "WWPWPWWWPWPW",
    ),
    "LoRA": (models.lora, next_tokens, lambda output: output.loss, "PP"),
}


@pytest.mark.parametrize("kind", KINDS)
def test_the_clipped_sum_is_that_of_a_loop_over_the_rows(noiseless, kind, monkeypatch):
    (build, data, loss_fn, forms), (box, table, _) = KINDS[kind], noiseless
    plain, columns = build(), data(plain_columns())
    model, before = copy.deepcopy(plain).to(gb.torch.device(box)), flat(plain)
    clip_norm = float(np.median(list(map(norm, row_gradients(plain, loss_fn, columns)[0]))))
    clipped_step(plain, loss_fn, torch.optim.SGD(plain.parameters(), 1.0), columns, clip_norm)

    requests, optimizer = (
        record_requests(box, monkeypatch),
        torch.optim.SGD(model.parameters(), 1.0),
    )
    privacy = gb.Privacy(1, 1e-6, clip_norm)
    gb.torch.fit_private(model, loss_fn, optimizer, data(table), batch_size=ROWS, privacy=privacy)
    change = flat(plain) - before
    assert change.abs().max() > 1e-3
    torch.testing.assert_close(flat(model.cpu()) - before, change, rtol=1e-4, atol=2e-6)
    (request,) = [r for r in requests if r["type"] == "private"]
    assert forms_of(request, monkeypatch) == forms
    assert request["states"] == len(forms), "frozen weights are constants"


class EveryOther(torch.optim.SGD):
    """It keeps state in Python, which no recording could follow."""

    def __init__(self, weights):
        super().__init__(weights, 0.3)
        self.calls = 0

    def step(self):
        self.calls += 1
        if self.calls % 2:
            super().step()


def two_groups(weights):
    first, *rest = weights
    return torch.optim.Adam([{"params": [first], "lr": 0.1}, {"params": rest}], amsgrad=True)


def scheduled(weights):
    optimizer = torch.optim.SGD(weights, 0.5)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    optimizer.register_step_post_hook(lambda *_: scheduler.step())
    return optimizer


# With each, whether the enclave takes all the steps of an epoch in one request.
OPTIMIZERS = {
    "Nesterov": (lambda w: torch.optim.SGD(w, 0.1, 0.9, weight_decay=0.1, nesterov=True), True),
    "AdamW": (lambda w: torch.optim.AdamW(w, 0.05, weight_decay=0.1), True),
    "two groups": (two_groups, True),
    "dampening": (lambda w: torch.optim.SGD(w, 0.1, 0.9, dampening=0.5), False),
    "Adagrad": (lambda w: torch.optim.Adagrad(w, 0.1, lr_decay=0.5), False),
    "Adafactor": (lambda w: torch.optim.Adafactor(w, 0.1), False),
    "the user's": (EveryOther, False),
    "scheduled": (scheduled, False),
}


@pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler")
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_optimizer_goes_on_in_a_second_call(noiseless, name, monkeypatch):
    (make, is_recorded), (box, table, owner) = OPTIMIZERS[name], noiseless
    plain = models.mlp()
    model = copy.deepcopy(plain).to(gb.torch.device(box))
    theirs, ours, columns = make(plain.parameters()), make(model.parameters()), plain_columns()
    data = [columns["x"], columns["y"]]
    expected = [clipped_step(plain, cross_entropy, theirs, data, 0.5) for _ in range(4)]

    arguments = model, cross_entropy, ours, [table["x"], table["y"]]
    for _ in range(2):
        losses = gb.torch.fit_private(*arguments, batch_size=99, epochs=2, privacy=PRIVACY)
    state = tree.map_leaves(lambda x: x.cpu(), ours.state_dict()["state"])
    torch.testing.assert_close(state, theirs.state_dict()["state"], rtol=1e-4, atol=1e-6)
    torch.testing.assert_close(flat(model), flat(plain), rtol=0, atol=1e-5)
    assert all(weight.grad is None for weight in model.parameters())
    with pytest.raises(gb.PolicyError):
        box.decrypt(losses)
    box.export({"loss": losses}, result := owner.path())
    np.testing.assert_allclose(owner.open(result)["loss"], expected[2:], 1e-5)

    requests = record_requests(box, monkeypatch)
    gb.torch.fit_private(*arguments, batch_size=5, privacy=PRIVACY)
    steps = [r["steps"] for r in requests if r["type"] == "private_steps"]
    assert steps == ([2] if is_recorded else [1, 1])


def test_a_dropped_row_never_counts_and_ghost_clipping_stays(noiseless, monkeypatch):
    (box, table, _), plain = noiseless, models.mlp()
    model, columns = copy.deepcopy(plain).to(gb.torch.device(box)), plain_columns()
    data = [columns[name][columns["y"] > 0] for name in "xy"]
    clipped_step(plain, cross_entropy, torch.optim.SGD(plain.parameters(), 1.0), data, 0.5)
    kept, requests = table[table["y"] > 0], record_requests(box, monkeypatch)
    arguments = cross_entropy, torch.optim.SGD(model.parameters(), 1.0), [kept["x"], kept["y"]]
    gb.torch.fit_private(model, *arguments, batch_size=ROWS, privacy=PRIVACY)
    torch.testing.assert_close(flat(model), flat(plain), rtol=0, atol=1e-6)
    assert forms_of(next(r for r in requests if r["type"] == "private"), monkeypatch) == "PWPW"


def test_each_row_and_each_layer_draws_its_own_dropout(noiseless):
    """The gradient is the mean over the rows of the product of two masks."""
    box, table, _ = noiseless

    def function(net, x):
        return net.drop(net.drop(net.weight * (x[:, :1] > -99)))

    model = Net(function, weight=nn.Parameter(torch.zeros(2000)), drop=nn.Dropout(0.5))
    optimizer = torch.optim.SGD(model.to(gb.torch.device(box)).parameters(), 1.0)
    privacy = gb.Privacy(1, 1e-6, 1e4)
    gb.torch.fit_private(model, torch.sum, optimizer, table["x"], batch_size=ROWS, privacy=privacy)
    kept = -flat(model) * ROWS / 4
    assert kept.mean() == pytest.approx(ROWS / 4, abs=0.15)
    assert kept.var() == pytest.approx(ROWS * 3 / 16, abs=0.3)


def test_ctrl_c_keeps_the_steps_that_were_taken(noiseless, ctrl_c, monkeypatch):
    (box, table, _), plain = noiseless, models.mlp()
    model, columns = copy.deepcopy(plain).to(gb.torch.device(box)), plain_columns()
    theirs, ours = (torch.optim.Adam(net.parameters(), 0.05) for net in (plain, model))
    for _ in range(3):
        clipped_step(plain, cross_entropy, theirs, [columns["x"], columns["y"]], 0.5)
    connection, taken = box._session.connection, []
    send = connection.request

    def interrupted(message):
        reply = send(message)
        taken.extend([reply] * (message["type"] == "private_steps"))
        if message["type"] == "private_steps" and len(taken) == 3:
            signal.raise_signal(signal.SIGINT)
        return reply

    monkeypatch.setattr(connection, "request", interrupted)
    arguments = model, cross_entropy, ours, [table["x"], table["y"]]
    with pytest.raises(KeyboardInterrupt, match="first 3 of 9 steps"):
        gb.torch.fit_private(*arguments, batch_size=ROWS, epochs=9, privacy=PRIVACY)
    torch.testing.assert_close(flat(model), flat(plain), rtol=0, atol=1e-5)
    assert ours.state[model[0].weight]["step"] == 3


class Broken(torch.optim.SGD):
    def step(self):
        raise gb.UnsupportedError("a step that cannot run")


def trained_openly(model, optimizer, table):
    model(gb.torch.tensor(table["x"])).sum().backward()
    optimizer.step()


def with_secret_momentum(model, optimizer, table):
    public = copy.deepcopy(model.state_dict())
    trained_openly(model, optimizer, table)
    model.load_state_dict(public)


def running_mean(net, x):
    net.mean = 0.9 * net.mean + 0.1 * x.mean(0)
    return net.out(x - net.mean)


def summing(net, x):
    net.mean += x.sum(0)
    return net.out(x)


def stateful(function):
    return lambda: Net(function, out=nn.Linear(6, 3), mean=nn.Buffer(torch.zeros(6)))


REFUSALS = {
    "the layer '1' .BatchNorm1d. takes statistics.*GroupNorm": {
        "build": lambda: nn.Sequential(nn.Linear(6, 3), nn.BatchNorm1d(3))
    },
    "other rows of its batch.*x.mean": {
        "build": lambda: Net(lambda net, x: net.out(x - x.mean(0)), out=nn.Linear(6, 3))
    },
    'reduction="sum"': {"loss_fn": nn.CrossEntropyLoss(torch.tensor([1.0, 9.0, 1.0]))},
    "new tensor to its buffer 'mean'": {"build": stateful(running_mean)},
    "other than through its clipped gradient": {"build": stateful(summing)},
    "max_norm": {
        "build": lambda: nn.Sequential(nn.Embedding(9, 3, max_norm=1), nn.Flatten()),
        "data": lambda t: [t["ids"], t["y"]],
    },
    "starts from public values.*ordinary training step": {"prepare": trained_openly},
    "starts from public values.*its optimizer": {"prepare": with_secret_momentum},
    "starts from public values.*Make a new": {
        "prepare": with_secret_momentum,
        "optimizer": torch.optim.RMSprop,
    },
    "public `ranges`": {"data": lambda t: [t["x"] * t.features(["y"]), t["y"]]},
    r"Call model.to\(": {"prepare": lambda model, *_: model.cpu()},
    "LBFGS needs more": {"optimizer": torch.optim.LBFGS},
    "a step that cannot run": {"optimizer": Broken},
    "has no value while": {"loss_fn": lambda out, y: out.sum() * out.sum().item()},
    "loss_fn must return": {"loss_fn": lambda out, y: out},
    "epochs must be a whole number": {"options": {"epochs": 0}},
    "privacy must be": {"options": {"privacy": 1.0}},
    "needs a clip_norm": {"options": {"privacy": gb.Privacy(1, 1e-6)}},
    "has [0-9.]+ and [0-9.]+ left": {"options": {"privacy": gb.Privacy(2000, 1e-6, 1)}},
}


@pytest.mark.parametrize("message", REFUSALS)
def test_a_refusal_spends_nothing(noiseless, message):
    (box, table, _), case = noiseless, REFUSALS[message]
    model = case.get("build", models.mlp)().to(gb.torch.device(box))
    optimizer, before = case.get("optimizer", torch.optim.Adam)(model.parameters()), table.budget
    case.get("prepare", lambda *_: None)(model, optimizer, table)
    data = case.get("data", lambda t: [t["x"], t["y"]])(table)
    options = {"batch_size": 5, "privacy": PRIVACY} | case.get("options", {})
    with pytest.raises(gb.Error, match=message):
        gb.torch.fit_private(model, case.get("loss_fn", cross_entropy), optimizer, data, **options)
    assert table.budget == before


def test_a_loss_that_needs_two_rows_is_told_of_squeeze(noiseless):
    box, table, _ = noiseless
    model = nn.Linear(6, 1).to(gb.torch.device(box))

    def loss_fn(output, y):
        return nn.functional.binary_cross_entropy_with_logits(output.squeeze(), y / 2)

    arguments = model, loss_fn, torch.optim.Adam(model.parameters()), [table["x"], table["y"]]
    with pytest.raises(ValueError, match=r"squeeze\(-1\)"):
        gb.torch.fit_private(*arguments, batch_size=5, privacy=PRIVACY)


def test_a_planted_row_drowns_in_the_real_enclaves_noise(owner, remote, served):
    """Its gradient is clipped to 1. At this epsilon, the noise's deviation is about 4."""
    x = np.zeros((20, 2000), "f4")
    x[0, :1000] = 1e6
    table = owner.lend({"x": x}, remote, served, epsilon=1, delta=1e-5)
    model = nn.Linear(2000, 1, bias=False).to(gb.torch.device(remote))
    before, optimizer = flat(model), torch.optim.SGD(model.parameters(), 20.0)
    privacy = gb.Privacy(1, 1e-5, 1)
    gb.torch.fit_private(model, torch.sum, optimizer, table["x"], batch_size=20, privacy=privacy)
    planted, rest = (flat(model.cpu()) - before).split(1000)
    assert 3.6 < planted.std() < 4.6
    assert 3.6 < rest.std() < 4.6
    assert abs(planted.mean()) < 0.7
    assert table.budget.epsilon == 0


def test_a_random_penalty_is_drawn_anew_in_each_step(noiseless):
    """It depends on no row, so it is added after the noise."""
    box, table, _ = noiseless
    model = Net(
        lambda net, x: net.out(x), out=nn.Linear(6, 1), free=nn.Parameter(torch.zeros(2000))
    )
    optimizer = torch.optim.SGD(model.to(gb.torch.device(box)).parameters(), 1.0)

    def loss_fn(output):
        return output.square().sum() + (model.free * torch.randn_like(model.free)).sum()

    options = {"batch_size": ROWS, "epochs": 4, "privacy": PRIVACY}
    gb.torch.fit_private(model, loss_fn, optimizer, table["x"], **options)
    assert model.free.detach().cpu().std() == pytest.approx(2, abs=0.2)
