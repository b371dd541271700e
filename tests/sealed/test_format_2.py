"""Every later version must open these files. Never regenerate them: a new format gets a new folder.

Their key is public, and protects nothing.
"""

import hashlib
from pathlib import Path

import numpy as np
import pytest

from glovebox import owner
from glovebox.cli.main import main

FOLDER = Path(__file__).parent / "fixtures" / "v2"
KEY = FOLDER / "owner.key"
CUT = "C0031-an..." + hashlib.blake2b(b"C0031-and-more", digest_size=16).hexdigest()


def as_csv(name, tmp_path):
    owner.open(FOLDER / name, KEY, tmp_path / "out.csv")
    return (tmp_path / "out.csv").read_text("utf-8").splitlines()


def test_table(tmp_path):
    assert as_csv("table.sealed", tmp_path) == [
        "customer,size,town,age,since,seen,opens,wait",
        "C0030,large,Köln,34.0,2024-01-31,2024-01-31 09:30:00.250000,09:30:00,26:00:00",
        f"{CUT},small,,41.0,,1969-12-31 23:59:59,00:00:00,00:01:00",
        ",large,Ayr,,9999-12-31,,,",
    ]


def test_result(tmp_path):
    assert as_csv("result.sealed", tmp_path) == [
        "customer,town,since,score",
        ",Ayr,9999-12-31,17.0",
        "C0030,Köln,2024-01-31,20.5",
        ",,,",
    ]


def test_what_anyone_can_read(capsys):
    main(["inspect", str(FOLDER / "table.sealed")])
    *lines, id, _ = capsys.readouterr().out.splitlines()
    assert lines == [
        "A sealed table of format 2, with 3 rows and 8 columns:",
        "  customer  id",
        "  size      3 categories: small, large, (missing)",
        "  town      3 categories",
        "  age       float64, from 0 to 120",
        "  since     date, as float64 seconds",
        "  seen      datetime, as float64 seconds",
        "  opens     time, as float64 seconds",
        "  wait      duration, as float64 seconds",
    ]
    main(["inspect", str(FOLDER / "like.sealed")])
    assert f"Sealed like the table whose id starts {id.split()[-1][:16]}" in capsys.readouterr().out


@pytest.mark.filterwarnings("error")
def test_the_tables_load_with_their_meanings(box):
    table, like = (box.load(FOLDER / f"{name}.sealed", key=KEY) for name in ("table", "like"))
    assert box.decrypt(table["customer"] == "C0031-and-more").tolist() == [False, True, False]
    assert box.decrypt(table["town"][2] == like["town"]).tolist() == [True, False]
    found = box.decrypt([table.features(["size", "age"], "schema"), like.features(["age"])])
    expected = [[0, 1, 0, 34 / 120], [1, 0, 0, 41 / 120], [0, 1, 0, 0.5]]
    np.testing.assert_allclose(found[0], expected, rtol=1e-6)
    np.testing.assert_allclose(found[1][:, 0], [12.5 / 3.5, -5], rtol=1e-6)
