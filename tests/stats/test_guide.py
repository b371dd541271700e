"""A reader who follows docs/first-look.md and docs/mock.md gets what the pages promise."""

import os
import re
import shlex

import keras
import numpy as np
import pytest
from sklearn.metrics import roc_auc_score
from support import ROOT, run_script

import glovebox as gb
from glovebox.cli.main import main

STAYS = run_script(ROOT / "examples" / "hospital_stays.py")


def follow(page, served, capsys):
    """The page's variables. A `text` block right after an `sh` block is that one's output."""
    text = (ROOT / "docs" / page).read_text().replace("127.0.0.1:7000", served.address)
    names = {}
    for language, code, shown in re.findall(
        r"```(sh|python)\n(.*?)```(?:\n\n```text\n(.*?)```)?", text, re.DOTALL
    ):
        capsys.readouterr()
        if language == "python":
            exec(code, names)
            continue
        for line in os.path.expandvars(code.replace("\\\n", "")).splitlines():
            if line == "python hospital_stays.py":
                STAYS["main"]()
            else:
                assert main(shlex.split(line.removeprefix("glovebox "))) == 0, line
        assert not shown or capsys.readouterr().out == shown
    return names


@pytest.fixture(autouse=True)
def _in_an_empty_folder(served, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FINGERPRINT", served.fingerprint)


def test_the_analyst_of_the_guide_spends_the_budget_and_keeps_a_good_model(served, capsys):
    keras.utils.set_random_seed(0)
    names = follow("first-look.md", served, capsys)
    assert (names["final"].epsilon, names["final"].delta) == pytest.approx((0.7, 7e-7))
    assert capsys.readouterr().out == "0.0\n"

    rows = STAYS["simulate"](5000, seed=1)
    scaled = [np.interp(rows[name], ends, (0, 1)) for name, ends in names["ranges"].items()]
    x = np.column_stack([*scaled, *(rows["ward"] == ward for ward in STAYS["WARDS"])])
    model = keras.saving.load_model("readmission.keras")
    # The noise has no seed. In ten runs this lay between 0.816 and 0.822, and with the widest
    # ranges that the quantiles could give, between 0.758 and 0.775.
    assert roc_auc_score(rows["readmitted"], model(x)) > 0.65


def test_the_examples_of_the_page_on_mock_rows_run(owner, served, capsys):
    table = {"age": [30, 40, 50], "job": ["a", "b", "a"]}
    gb.owner.seal(table, owner.key, "census.sealed", publish="job")
    names = follow("mock.md", served, capsys)
    names["box"].close()
    edited = gb.owner.open("edited.sealed", "mock.key")
    assert {name: list(edited[name]) for name in table} == names["frame"].to_dict("list")
