import re
import tempfile

import numpy as np
import pytest

from glovebox.cli.main import main


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))


def scores(output):
    """The metrics of our line and of Keras's, without the times."""
    lines = [line for line in output.splitlines() if re.match(r" +(Glovebox|Keras), ", line)]
    return [[float(number) for number in re.findall(r"\d\.\d{4}", line)] for line in lines]


def test_the_default_demo_learns_as_well_as_plain_keras(capsys, tmp_path):
    assert main(["demo"]) == 0
    output = capsys.readouterr().out
    ours, plain = scores(output)
    assert ours[0] > 0.9
    np.testing.assert_allclose(ours, plain, atol=0.03)
    assert re.search(r"( [0-9a-f]{2}){16}", output)
    assert "PolicyError" in output
    (kept,) = tmp_path.glob("glovebox-demo-*")
    assert (kept / "curve.png").read_bytes().startswith(b"\x89PNG")
    truth, score = np.loadtxt(kept / "scores.csv", delimiter=",", skiprows=1).T
    assert np.mean(truth == (score > 0.5)) == pytest.approx(ours[0], abs=1e-4)


@pytest.fixture
def table(tmp_path):
    lines = [f"{'abc'[row % 3]};{row % 7};{row % 3 * 5};{row}" for row in range(400)]
    (path := tmp_path / "table.csv").write_text("\n".join(["kind;noise;grade;id", *lines]))
    return str(path)


def test_a_users_table_with_three_classes(table, capsys):
    assert main(["demo", table, "--label", "grade"]) == 0
    assert [line[0] for line in scores(capsys.readouterr().out)] == [1, 1]


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [([], "--label"), (["--label", "Grade"], "did you mean 'grade'"), (["--label", "id"], "400")],
)
def test_a_bad_label_is_explained(table, capsys, flags, complaint):
    assert main(["demo", table, *flags]) == 1
    assert complaint in capsys.readouterr().err
