"""A PyTorch model's scorer gives PyTorch's outputs, without PyTorch."""

import copy
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import small_models as models
import texts
import torch
from small_models import COLUMNS, Net, plain_columns
from support import people
from torch import nn

import glovebox as gb

WITHOUT_TORCH = "import sys; sys.modules['torch'] = None; import glovebox.cli.main as m; m.main()"


def test_a_table_model_with_secret_weights_is_scored_without_torch(owner, remote, served, tmp_path):
    table, new = owner.lend(people(), remote, served), pd.DataFrame(people(seed=1))
    layers = nn.Linear(5, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.ReLU(), nn.Linear(8, 1)
    plain, x = nn.Sequential(*layers), table.features(["age", "hours", "job"])
    model = copy.deepcopy(plain).to(gb.torch.device(remote))
    model(gb.torch.tensor(x)).square().mean().backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    generator = torch.get_rng_state()
    gb.torch.export_scorer(model, x, scorer := owner.path())
    assert model[2].training
    assert torch.equal(generator, torch.get_rng_state())

    new.to_csv(source := tmp_path / "new.csv", index=False)
    flags = "--key", owner.key, "-o", (scores := tmp_path / "scores.csv")
    subprocess.run(
        [sys.executable, "-c", WITHOUT_TORCH, "score", scorer, source, *flags], check=True
    )
    gb.torch.save(model.state_dict(), saved := owner.path())
    arrays, old = owner.open(saved), pd.DataFrame(people())[["age", "hours"]]
    plain.load_state_dict({name: torch.from_numpy(arrays[name]) for name in plain.state_dict()})
    scaled = (new[["age", "hours"]] - old.mean()) / old.std(ddof=0)
    features = torch.tensor(np.hstack([scaled, pd.get_dummies(new["job"])]).astype("f4"))
    expected = plain.eval()(features).detach()[:, 0]
    np.testing.assert_allclose(pd.read_csv(scores)["score"], expected, 0, 1e-5)


@pytest.mark.parametrize(
    ("build", "column"),
    [(models.frozen_batch_norm, "image"), (models.lstm, "series"), (models.encoder, "ids")],
)
def test_a_model_on_the_cpu_gives_pytorchs_scores(box, owner, build, column):
    model, table = build(), owner.lend(COLUMNS, box)
    gb.torch.export_scorer(model, table[table["y"] > 0][column], scorer := owner.path())
    scores = gb.owner.score(scorer, COLUMNS, owner.key)["score"]
    np.testing.assert_allclose(scores, model.eval()(plain_columns()[column]).detach(), 0, 1e-5)


def test_a_text_encoder_scores_raw_text(box, device, owner, tmp_path):
    tokenizer = texts.like_bert()
    options = {"text": ["review"], "tokenizer": texts.saved(tokenizer, tmp_path), "max_tokens": 8}
    table = box.load(owner.seal({"review": texts.TEXTS[:4]}, **options), key=owner.key)
    plain, scorer = models.bert(tokenizer.get_vocab_size()).eval(), owner.path()
    gb.torch.export_scorer(copy.deepcopy(plain).to(device), table.tokens("review"), scorer)
    new = {"review": texts.TEXTS}
    scores = gb.owner.score(scorer, new, owner.key, tokenizer=options["tokenizer"])
    ids, mask = map(torch.tensor, texts.expected(tokenizer, texts.TEXTS, 8, pad_id=3))
    np.testing.assert_allclose(scores["logits"], plain(ids, mask).logits.detach(), 0, 1e-5)


def test_several_inputs_and_outputs_keep_their_order(box, owner):
    table, model = owner.lend(COLUMNS, box), Net(lambda net, x, y: (x.argmax(1) + y, x.sum(1)))
    gb.torch.export_scorer(model, [table["x"], table["y"]], scorer := owner.path())
    scores = gb.owner.score(scorer, COLUMNS, owner.key)
    np.testing.assert_array_equal(scores["score_0"], COLUMNS["x"].argmax(1) + COLUMNS["y"])
    np.testing.assert_allclose(scores["score_1"], COLUMNS["x"].sum(1), 0, 1e-5)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda net, x: x - x.mean(0), "depends on the rest of its batch"),
        (lambda net, x: x if x.sum() > 0 else -x, "torch.where"),
        (lambda net, x: x.sum(), "start with the batch axis"),
        (lambda net, x: "yes", "returns tensors"),
    ],
)
def test_a_model_that_cannot_score_one_row_is_refused(box, owner, function, message):
    with pytest.raises(gb.Error, match=message):
        gb.torch.export_scorer(Net(function), owner.lend(COLUMNS, box)["x"], path := owner.path())
    assert not path.exists()
