"""The examples of docs/pytorch.md run."""

import re

from support import ROOT


def test_the_first_model_learns(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = (ROOT / "docs" / "pytorch.md").read_text()
    exec("".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), names := {})
    names["box"].close()
    assert names["accuracy"] > 0.9
