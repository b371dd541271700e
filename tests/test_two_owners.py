"""The guide to two owners and its example run, on made-up people."""

import re
from pathlib import Path

import keras
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score
from support import ROOT, run_script

import glovebox as gb
from glovebox.cli.main import main


@pytest.fixture
def example(monkeypatch, tmp_path):
    """Its functions. Its two tables are in the current folder."""
    monkeypatch.syspath_prepend(ROOT / "examples")
    monkeypatch.chdir(tmp_path)
    keras.utils.set_random_seed(0)
    names = run_script(ROOT / "examples" / "two_owners.py")
    names["write_tables"](tmp_path)
    return names


def assert_scores_the_join(scores):
    both = pd.read_csv("bank.csv").merge(pd.read_csv("shop.csv"), on="customer")
    found = scores[["customer", "score"]].merge(both, on="customer", validate="1:1")
    assert len(found) == len(scores) == pytest.approx(len(both) / 5, rel=0.15)
    # Either owner's columns alone reach about 0.8.
    assert roc_auc_score(found["repaid"], found["score"]) > 0.93


def test_in_the_example_both_owners_open_the_same_scores(example):
    by_bank, by_shop = example["main"]()
    pd.testing.assert_frame_equal(by_bank, by_shop)
    assert_scores_the_join(by_bank)


def test_the_guides_commands_and_code_run(example, served):
    page = (ROOT / "docs" / "two-owners.md").read_text()
    page = page.replace("HOST:PORT", served.address).replace("FINGERPRINT", served.fingerprint)
    lending, analysis, approving, opening = re.findall(r"```\w+\n(.*?)```", page, re.DOTALL)

    def run(commands):
        return [main(line.split()[1:]) for line in commands.splitlines()]

    assert not any(run(lending + lending.replace("bank", "shop")))
    where = {"address": served.address, "fingerprint": served.fingerprint}
    exec(analysis, {"gb": gb, "keras": keras, **where})
    assert run(opening.replace("--approval bank.approval", "")) == [1]
    assert not Path("scores.csv").exists()
    assert run(approving + opening) == [0, 0]
    assert_scores_the_join(pd.read_csv("scores.csv"))
