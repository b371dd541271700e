"""A reader who follows docs/tutorial.md sees what the page shows, and gets good scores.

The page's code blocks are run in order. A `python` block is saved where the sentence before it
says, an `sh` block is typed into a shell, and a `text` block is that shell's output. The example
in docs/private-training.md continues the tutorial, and is followed in the same way.
"""

import csv
import os
import re
import runpy
import signal
import subprocess
import sys
import tomllib
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
from support import ROOT

PAGE = (ROOT / "docs" / "tutorial.md").read_text()
SEQUEL = (ROOT / "docs" / "private-training.md").read_text()
BLOCK = re.compile(r"([^\n]*)\n\n```(\w+)\n(.*?)```(?:\n\n```text\n(.*?)```)?", re.DOTALL)
LISTENING = re.compile(r"listening on (127\.0\.0\.1:\d+) key ([0-9a-f]{64})\n")
# These need the network. The environment that runs the tests stands in for the one they make.
INSTALLING = re.compile(r"^(python3 -m venv|pip install) .*\n", re.MULTILINE)


class Reader:
    """Follows the page in a home folder of its own, with the enclave on a free port."""

    def __init__(self, home, cleanup):
        self.home, self.cleanup = home, cleanup
        self.server = None
        self.replacements = {}  # The page's address and fingerprint, to the real ones.
        self.outputs = []  # (commands, what the page shows, what they printed)
        self.terminal = home / "terminal"  # The first terminal's variables and folder.
        self.terminal.write_text("")
        self.environment = {k: v for k, v in os.environ.items() if not k.startswith("GLOVEBOX_")}
        self.environment["HOME"] = str(home)

    def follow(self, page):
        for sentence, language, code, shown in BLOCK.findall(page):
            for theirs, ours in self.replacements.items():
                code = code.replace(theirs, ours)
            if language == "python":
                (path,) = re.findall(r"Save .* as `~/(.*)`:", sentence)
                (self.home / path).write_text(code)
            elif "glovebox serve" in code:
                self.serve(code, shown)
            else:
                assert language == "sh"
                self.type(code, shown)

    def type(self, commands, shown):
        for folder in re.findall(r"python3 -m venv ~/(.*)", commands):
            activate = self.home / folder / "bin" / "activate"
            activate.parent.mkdir(parents=True)
            activate.write_text(f'export PATH="{Path(sys.executable).parent}:$PATH"\n')
        remember = f'{{ export -p; echo "cd \'$PWD\'"; }} > "{self.terminal}"'
        script = f'source "{self.terminal}"\n{INSTALLING.sub("", commands)}{remember}'
        done = subprocess.run(
            ["bash", "-e", "-o", "pipefail", "-c", script],
            cwd=self.home,
            env=self.environment,
            capture_output=True,
            text=True,
            timeout=600,
        )
        assert done.returncode == 0, f"{commands}{done.stderr}"
        # The page warns that TensorFlow prints lines of its own.
        errors = "" if re.search("python (train_|predict)", commands) else done.stderr
        self.outputs.append((commands, shown, done.stdout + errors))

    def serve(self, commands, shown):
        address, fingerprint = LISTENING.fullmatch(shown).groups()
        assert address in commands
        commands = commands.replace(address, "127.0.0.1:0")
        self.server = subprocess.Popen(
            ["bash", "-e", "-c", commands.replace("glovebox serve", "exec glovebox serve")],
            cwd=self.home,
            env=self.environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        self.cleanup.enter_context(self.server)
        self.cleanup.callback(self.server.kill)
        printed = self.server.stdout.readline()
        listening = LISTENING.fullmatch(printed)
        assert listening, printed
        self.replacements = {address: listening[1], fingerprint: listening[2]}

    def rows(self, name):
        with open(self.home / "glovebox-tutorial" / "owner" / name) as file:
            return list(csv.DictReader(file))


@pytest.fixture(scope="module")
def reader(tmp_path_factory):
    with ExitStack() as cleanup:
        reader = Reader(tmp_path_factory.mktemp("home"), cleanup)
        reader.follow(PAGE)
        reader.follow(SEQUEL)
        yield reader


def steady(commands, output):
    """The output without what differs from run to run: the table's id, and trained numbers."""
    if "glovebox open" in commands:
        return re.sub(r"\b\d\.\d+(e-\d+)?\b", "TRAINED", output)
    return re.sub(r"(?<=Table id: )[0-9a-f]{64}\b", "RANDOM", output)


@pytest.mark.parametrize("page", [PAGE, SEQUEL], ids=["tutorial", "private training"])
def test_every_block_of_the_page_is_followed(page):
    assert sum(2 if shown else 1 for *_, shown in BLOCK.findall(page)) * 2 == page.count("```")


def test_the_page_installs_what_its_scripts_import():
    (extra,) = re.findall(r"^pip install --quiet '\.\[(\w+)\]'$", PAGE, re.MULTILINE)
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    installed = " ".join(project["optional-dependencies"][extra])
    assert "scikit-learn" in installed
    assert "[tensorflow]" in installed


def test_each_command_prints_what_the_page_shows(reader):
    for commands, shown, printed in reader.outputs:
        assert steady(commands, printed) == steady(commands, shown), commands


def test_the_opened_scores_tell_malignant_from_benign(reader):
    truth = {row["sample"]: row["diagnosis"] == "malignant" for row in reader.rows("biopsies.csv")}
    scores = {row["sample"]: float(row["score"]) for row in reader.rows("scores.csv")}
    assert (len(truth), len(scores)) == (569, 114)
    accuracy = sum((score > 0.5) == truth[sample] for sample, score in scores.items()) / len(scores)
    assert accuracy > 0.9
    (metrics,) = reader.rows("metrics.csv")
    assert float(metrics["accuracy"]) == pytest.approx(accuracy)


def test_the_neural_network_learns(reader):
    (metrics,) = reader.rows("keras_metrics.csv")
    assert float(metrics["accuracy"]) > 0.9


def test_the_private_model_learns(reader):
    # The noise has no seed. In 200 runs the accuracy lay between 0.87 and 0.97.
    (metrics,) = reader.rows("private_metrics.csv")
    assert float(metrics["accuracy"]) > 0.75


def test_plain_rows_are_scaled_as_the_enclave_scales_sealed_ones(reader, owner, box):
    page = runpy.run_path(reader.home / "glovebox-tutorial" / "analyst" / "scaling.py")
    ranges = page["RANGES"]
    rows = np.array([[float(row[name]) for name in ranges] for row in reader.rows("biopsies.csv")])
    rows[:3] = [[np.nan], [-1e6], [1e6]]
    table = owner.lend(dict(zip(ranges, rows.T, strict=True)), box)
    features = box.decrypt(table.features(list(ranges), ranges=ranges))
    np.testing.assert_allclose(page["scale"](rows), features, atol=1e-6)


def test_the_analyst_ends_with_no_key_and_no_plain_data(reader):
    files = {path.name for path in (reader.home / "glovebox-tutorial" / "analyst").iterdir()}
    others = {name for name in files if not name.endswith((".sealed", ".grant", ".py"))}
    assert others - {"__pycache__"} == {"model.keras"}


def test_ctrl_c_stops_the_enclave_quietly(reader):
    reader.server.send_signal(signal.SIGINT)
    assert reader.server.wait(20) == 0
    assert reader.server.stdout.read() == ""
