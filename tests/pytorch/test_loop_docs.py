import re

import numpy as np
import torch
from support import ROOT, people, run_script

import glovebox as gb


def test_the_table_example_learns(monkeypatch, capsys):
    monkeypatch.syspath_prepend(ROOT / "examples")
    assert run_script(ROOT / "examples" / "torch_table.py")["main"]() > 0.9
    assert "does not let the analyst" in capsys.readouterr().out


def test_the_examples_of_the_loops_page_run(box, device, owner, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = torch.nn.Linear(5, 2).to(device)
    names = {"gb": gb, "torch": torch, "box": box, "device": device, "model": model}
    names["table"] = owner.lend(people(200), box)
    names["optimizer"] = torch.optim.SGD(model.parameters(), 0.1)
    page = (ROOT / "docs" / "pytorch-loops.md").read_text()
    for example in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(example, names)
    np.testing.assert_array_equal(owner.open("scores.sealed")["score"], names["scores"].cpu())
    assert names["total"].item() > 0
