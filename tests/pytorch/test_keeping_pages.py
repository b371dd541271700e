"""The examples of the pages on saving, scoring and private training, under real grants."""

import re

import numpy as np
import pandas as pd
import pytest
import torch
from support import ROOT, people

import glovebox as gb


@pytest.fixture
def run(owner, remote, served, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "owner.key").symlink_to(owner.key)

    def run(page, columns, **policy):
        names = {"box": remote, "table": owner.lend(columns, remote, served, **policy)}
        text = (ROOT / "docs" / page).read_text()
        for example in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
            exec(example, names)
        return names

    return run


def test_the_owners_weights_and_the_scorer_agree(run):
    names, rows = run("pytorch-saving.md", people()), pd.DataFrame(people())
    numbers = rows[["age", "hours"]]
    scaled = (numbers - numbers.mean()) / numbers.std(ddof=0)
    x = torch.tensor(np.hstack([scaled, pd.get_dummies(rows["job"])]).astype("f4"))
    scores = gb.owner.score("scorer.sealed", rows, key="owner.key")["score"]
    np.testing.assert_allclose(scores, names["plain"](x).softmax(1).detach(), 0, 1e-5)


def test_the_private_model_learns(run):
    rows = people(4000)
    rows["rich"] = (rows["age"] > 54).astype(int)
    names = run("pytorch-private.md", rows, epsilon=1, delta=1e-5)
    young_and_old = torch.tensor([[0.1, 0.5, 1, 0, 0], [0.9, 0.5, 1, 0, 0]])
    assert names["model"](young_and_old).argmax(1).tolist() == [0, 1]
    losses = gb.owner.open("losses.sealed", key="owner.key")["loss"]
    assert losses[-1] < losses[0] / 2
    assert names["table"].budget.epsilon == 0
