"""`score` and `seal --like` read cells as those of the earlier table were read."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scorers import export

import glovebox as gb
from glovebox.sealed.reading import Reading

FLAGS = {"missing": ["-999"], "decimal": ",", "date_order": "ymd"}
# Left to inference, these are a number, a thousands mark or a decimal one, and a day first.
NEW = "pay;seen\n-999;13.01.02\n1,250;13.01.03\n2,500;14.01.03\n"
SECONDS = np.array(["2013-01-02", "2013-01-03", "2014-01-03"], "M8[s]").astype(float)
VALUES = np.c_[[np.nan, 1.25, 2.5], SECONDS]


@pytest.fixture
def sealed(box, owner, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("t.csv").write_text("pay;seen\n-999;10.01.02\n5,5;11.01.02\n")
    Path("new.csv").write_text(NEW)
    gb.owner.seal("t.csv", owner.key, "t.sealed", **FLAGS)
    export(box, box.load("t.sealed", key=owner.key)[["pay", "seen"]], "scorer.sealed")
    return "t.sealed"


def test_score_uses_the_flags_that_the_table_was_sealed_with(sealed, owner, caplog):
    scores = gb.owner.score("scorer.sealed", "new.csv", owner.key)
    np.testing.assert_array_equal(scores["score"], VALUES)
    assert "read with --missing -999 --decimal , --date-order ymd" in caplog.text
    assert "sealed" not in caplog.text
    assert b"-999" not in Path(sealed).read_bytes() + Path("scorer.sealed").read_bytes()


def test_flags_that_are_given_come_first(sealed, owner):
    Path("new.csv").write_text("pay;seen\n-999;02.01.13\n1.25;03.01.13\n-1;03.01.14\n")
    with pytest.raises(gb.TableError, match="--decimal , --date-order ymd, as those of the model"):
        gb.owner.score("scorer.sealed", "new.csv", owner.key)
    flags = {"missing": "-1", "decimal": ".", "date_order": "dmy"}
    scores = gb.owner.score("scorer.sealed", "new.csv", owner.key, **flags)
    np.testing.assert_array_equal(scores["score"], np.c_[[np.nan, 1.25, np.nan], SECONDS])


def test_a_typed_table_is_refused_if_it_has_a_number_that_meant_a_gap(sealed, owner):
    frame = pd.DataFrame({"pay": VALUES[:, 0], "seen": pd.to_datetime(SECONDS, unit="s")})
    scores = gb.owner.score("scorer.sealed", frame, owner.key)
    np.testing.assert_array_equal(scores["score"], VALUES)
    with pytest.raises(gb.TableError, match="'pay' has the number -999, which meant a gap"):
        gb.owner.score("scorer.sealed", frame.fillna(-999), owner.key)
    report = gb.owner.seal(frame.fillna(-999), owner.key, "like.sealed", like=sealed)
    assert "'-999' meant a gap" in report.notes[0]


def test_the_flags_pass_along_a_chain_of_like(sealed, owner):
    for like, output in (sealed, "second.sealed"), ("second.sealed", "third.sealed"):
        gb.owner.seal("new.csv", owner.key, output, like=like)
        opened = gb.owner.open(output, owner.key)
        np.testing.assert_array_equal(np.c_[opened["pay"], opened["seen"]], VALUES)


@pytest.mark.parametrize("spelling", [{}, {"missingValues": ["-9"]}, {"decimalChar": ","}])
def test_a_schema_is_needed_only_if_it_says_how_cells_are_written(sealed, box, owner, spelling):
    Path("n.csv").write_text("pay\n1\n2\n")
    schema = {"fields": [{"name": "pay", "type": "number", **spelling}]}
    gb.owner.seal("n.csv", owner.key, "n.sealed", schema=schema)
    export(box, box.load("n.sealed", key=owner.key)["pay"], "n.scorer")
    notes = gb.owner.seal("n.csv", owner.key, "like.sealed", like="n.sealed").notes
    assert any("--schema" in note for note in notes) == bool(spelling)
    if spelling:
        with pytest.raises(gb.TableError, match="Pass it with --schema"):
            gb.owner.score("n.scorer", "n.csv", owner.key)
    scores = gb.owner.score("n.scorer", "n.csv", owner.key, schema=schema if spelling else None)
    assert list(scores["score"]) == [1, 2]


@pytest.mark.parametrize("bad", [{"missing": [1]}, {"decimal": ";"}, {"schema": 1}])
def test_a_malformed_record_is_refused(bad):
    reading = Reading(("\0",), ",", "dmy")
    assert Reading.decode(reading.encode() + bytes(9)) == reading
    with pytest.raises(gb.IntegrityError):
        Reading.decode(reading._replace(**bad).encode())
