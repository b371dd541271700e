"""Weights warn of rows that are encoded otherwise than those that they have learnt from."""

import copy

import pytest
import torch
from support import people
from torch import nn

import glovebox as gb

pytestmark = pytest.mark.filterwarnings("error")

COLUMNS = ["age", "hours", "job"]


@pytest.fixture
def sealed(owner):
    return owner.seal(people(16))


@pytest.fixture
def table(box, owner, sealed):
    return box.load(sealed, key=owner.key)


@pytest.fixture
def other(box, owner):
    return owner.lend(people(16, seed=1), box)


def batches(table, columns=COLUMNS):
    return gb.torch.DataLoader([table.features(columns), table["rich"]], 4)


def train(model, loader, capture=lambda step: step):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    @capture
    def step(x, y):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x.clone()), y).backward()
        optimizer.step()

    for batch in loader:
        step(*batch)
    return step


@pytest.fixture
def model(device, table):
    model = nn.Sequential(nn.Linear(5, 3), nn.Linear(3, 2)).to(device)
    train(model, batches(table))
    return model


def predict(model, loader):
    with torch.no_grad():
        return [model(x) for x, _ in loader]


def test_a_table_that_was_sealed_apart_warns_once_at_the_users_line(model, other):
    with pytest.warns(UserWarning, match="'job' were numbered separately.*'age'") as caught:
        predict(model, batches(other))
    assert [warning.filename for warning in caught] == [__file__]


def test_rows_that_are_encoded_alike_and_other_models_do_not_warn(
    box, owner, sealed, table, other, model, device
):
    alike = box.load(owner.seal(people(16, seed=1), like=sealed), key=owner.key)
    second = nn.Linear(5, 2).to(device)
    second(gb.torch.tensor(table.features(COLUMNS)))  # It learns nothing from this.
    train(second, batches(other))
    parts = [predict(model, batches(rows)) for rows in (alike, table.split(0.5, seed=0)[1])]
    assert torch.cat([*parts[0], *parts[1], *predict(second, batches(other))]).shape == (40, 2)


def test_columns_in_another_order_warn(model, table):
    with pytest.warns(UserWarning, match="'hours' stands where 'age' stood"):
        model(gb.torch.tensor(table.features(["hours", "age", "job"])))


def test_labels_and_embedded_codes_warn(device, table, other):
    embedding, linear = nn.Embedding(3, 2).to(device), nn.Linear(1, 3).to(device)
    for model, x, y in (embedding, "job", "rich"), (linear, ["hours"], "job"):
        train(model, gb.torch.DataLoader([table[x], table[y]], 16))
        with pytest.warns(UserWarning, match="'job' were numbered separately"):
            predict(model, gb.torch.DataLoader([other[x], other[y]], 16))


def test_a_captured_step_warns(device, table, other):
    step = train(nn.Linear(5, 2).to(device), batches(table), gb.torch.capture)
    with pytest.warns(UserWarning, match="not encoded as"):
        step(*next(iter(batches(other))))


@pytest.mark.parametrize("way", ["deepcopy", "checkpoint"])
def test_copied_and_restored_weights_warn(model, table, other, owner, device, way):
    state = copy.deepcopy(model.state_dict())
    if way == "checkpoint":
        gb.torch.save(state, path := owner.path())
        state = gb.torch.load(path, device)
    new = nn.Sequential(nn.Linear(5, 3), nn.Linear(3, 2)).to(device)
    new.load_state_dict(state)
    predict(new, batches(table))
    with pytest.warns(UserWarning, match="not encoded as"):
        predict(new, batches(other))


def test_a_private_run_teaches_and_a_scorer_warns(remote, served, owner):
    table = owner.lend(
        {"x": people(16)["hours"], "y": [0, 1] * 8}, remote, served, epsilon=1, delta=1e-3
    )
    model = nn.Linear(1, 2).to(gb.torch.device(remote))
    x, wider = (table.features(["x"], ranges={"x": (0, top)}) for top in (80, 100))
    optimizer, privacy = torch.optim.SGD(model.parameters(), 0.1), gb.Privacy(1, 1e-3, 1)
    data = [x, table["y"]]
    gb.torch.fit_private(
        model, nn.CrossEntropyLoss(), optimizer, data, batch_size=16, privacy=privacy
    )
    with pytest.warns(UserWarning, match="from two ranges"):
        gb.torch.export_scorer(model, wider, owner.path())
