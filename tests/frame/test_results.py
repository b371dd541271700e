"""What a Table prints, and what `decrypt` and `compute` make of it."""

import subprocess
import sys
from xml.etree import ElementTree

import numpy as np
import pytest
from described import declared, numbers, write
from support import record_requests
from tables import assert_same, sealed, visits

import glovebox as gb

FRAME = visits()
SICK = FRAME[FRAME["sick"]]


def granted(owner, served, box, publish=(), **policy):
    path = sealed(owner, FRAME, publish=publish)
    return box.load(path, grant=owner.grant(path, served, **policy))


def test_decrypt_pays_for_the_kept_rows_and_their_number(owner, served, remote):
    table = granted(owner, served, remote, ["ward"], reveal_bytes=1000)
    found = remote.decrypt(table.loc[table["sick"], ["ward", "kg"]])
    assert_same(found, SICK[["ward", "kg"]])
    assert table.budget.reveal_bytes == 1000 - 8 - len(SICK) * (4 + 8)
    left = table.budget.reveal_bytes
    assert remote.decrypt(table.loc[table["age"] < 0, ["who", "seen"]]).shape == (0, 2)
    assert table.budget.reveal_bytes == left - 8


def test_a_refusal_pays_for_no_table(owner, served, remote):
    table = granted(owner, served, remote, reveal_bytes=600)
    with pytest.raises(gb.PolicyError):
        remote.decrypt([table.filter(["age"]), table.filter(["kg"])])
    assert table.budget.reveal_bytes == 600


def test_secret_names_come_as_codes_with_a_warning(owner, served, remote):
    table = granted(owner, served, remote, reveal_bytes=1000)
    with pytest.warns(UserWarning, match="names of 'ward' are secret"):
        codes = remote.decrypt(table.filter(["ward"]))["ward"]
    assert codes.factorize(sort=True)[0].tolist() == FRAME["ward"].factorize(sort=True)[0].tolist()


def test_tables_may_be_nested_among_secrets_and_hold_arrays(owner, box):
    x = np.arange(12.0).reshape(3, 2, 2)
    table = owner.lend({"x": x, "n": np.arange(3)}, box)
    found = box.decrypt({"some": [table[table["n"] > 0], "text"], "sum": table["n"].sum()})
    assert (found["sum"], found["some"][1]) == (3, "text")
    np.testing.assert_array_equal(np.stack(found["some"][0]["x"]), x[1:])


def test_without_pandas_nothing_is_paid(owner, served, remote, monkeypatch):
    table = granted(owner, served, remote, reveal_bytes=1000)
    monkeypatch.setitem(sys.modules, "pandas", None)
    with pytest.raises(gb.UnsupportedError, match="pip install pandas"):
        remote.decrypt(table.filter(["age"]))
    assert table.budget.reveal_bytes == 1000


def test_pandas_is_not_imported_until_it_is_needed():
    code = "import sys, glovebox.api; assert 'pandas' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_compute_keeps_the_table_and_its_values(owner, box, monkeypatch):
    table = box.load(sealed(owner, FRAME), key=owner.key)
    lazy = table[table["sick"]].assign(year=table["seen"].dt.year)
    held = box.compute(lazy)
    assert held.schema == lazy.schema
    assert_same(box.decrypt(held[table["age"] > 9]), box.decrypt(lazy[table["age"] > 9]))
    np.testing.assert_array_equal(*box.decrypt([t.features(["year", "kg"]) for t in (held, lazy)]))
    requests = record_requests(box, monkeypatch)
    box.compute(held)
    assert not [request for request in requests if request["type"] == "run"]


def test_a_table_is_exported_alone(owner, box):
    table = box.load(sealed(owner, FRAME), key=owner.key)
    with pytest.raises(gb.ShapeError, match=r"export\(table, path\)"):
        box.export({"visits": table}, owner.path())


def test_a_table_prints_its_schema_size_and_budget(owner, served, remote):
    table = granted(owner, served, remote, ["ward"], reveal_bytes=2000)
    remote.decrypt(table["age"].sum())
    assert repr(table.loc[table["sick"], ["who", "seen", "kg"]]).splitlines() == [
        "Table(at most 60 rows, 3 columns)",
        "  who   id",
        "  seen  datetime",
        "  kg    float64",
        "Filtered: len() counts dropped rows too, and count() is the secret number kept.",
        "Budget: 1,992 bytes to decrypt.",
    ]
    assert "'north'" in str(table.sort_values("age"))
    assert "1,992 bytes" in str(table.sort_values("age"))
    plain = str(granted(owner, served, remote))
    assert "north" not in plain
    assert plain.endswith("Budget: none, so results can only be exported.")
    remote.close()
    assert "closed" in repr(table)
    assert "closed" in table._repr_html_()


def test_the_owners_text_stays_text(owner, box):
    name, category = "<b>$a$ & \x1b[2J", "</td>\n<script>"
    columns = {name: declared([category], [category]), "n": numbers([1], range=(0, 5))}
    table = box.load(write(owner, **columns), key=owner.key)
    assert all(line.isprintable() for line in repr(table).split("\n"))
    cells = [
        "".join(td.itertext()) for td in ElementTree.fromstring(table._repr_html_()).iter("td")
    ]
    assert cells == [repr(name), "1 category", repr(category), "n", "int64", "0 to 5"]


def test_a_wide_table_prints_its_ends(owner, box):
    lines = repr(owner.lend({f"c{n}" + "x" * n: [n] for n in range(200)}, box)).splitlines()
    assert lines[0] == "Table(1 row, 200 columns)"
    assert (len(lines), "175 more" in lines[21], "c199" in lines[-2]) == (28, True, True)
    assert max(map(len, lines)) <= 80
