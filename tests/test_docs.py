"""The README's example runs, and the docs agree with the code."""

import re
import runpy
import subprocess
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
from support import ROOT

import glovebox as gb

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def test_the_readme_example_learns(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    keras.utils.set_random_seed(0)
    (example,) = examples("README.md")
    exec(example, names := {})
    assert names["accuracy"] > 0.9


def test_generated_pages_are_current():
    for name, page in runpy.run_path(ROOT / "docs" / "generate.py")["PAGES"].items():
        assert (ROOT / "docs" / name).read_text() == page(), "run python docs/generate.py"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        text = (page.parent / (path or page.name)).read_bytes().decode(errors="ignore")
        titles = re.findall(r"^#+ (.*)", text, re.MULTILINE)
        anchors = [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]
        assert not anchor or anchor in anchors


def test_the_digits_example_learns():
    assert runpy.run_path(ROOT / "examples" / "digits_cnn.py")["main"]() > 0.95


def test_the_op_in_the_architecture_page_works():
    imports = """
import numpy as np
from typing import Any
from glovebox import Secret, grad
from glovebox.core.function import function
from glovebox.core.lower import interpret, lower
from glovebox.core.op import Op, Shares
from glovebox.core.types import Array, TensorType, require
from glovebox.ops._operands import floating
"""
    use = "x = floating(2); y = cube(x, 5); print(*interpret(*lower([y, grad(y, x)])))"
    code = "\n".join([imports, *examples("docs/architecture.md"), use])
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "40.0 60.0\n"


def test_the_examples_of_the_tensorflow_page_run(box):
    names = {"box": box, "gb": gb, "keras": keras, "np": np, "tf": tf}
    for example in examples("docs/tensorflow.md"):
        exec(example, names)
    assert names["gradient"].shape == (3, 2)
    first, *_, last = names["history"].history["loss"]
    assert last < first
