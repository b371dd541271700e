"""`score` reads a new table as `seal --like` would, and gives the enclave's numbers."""

import csv
import gc
import gzip
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scorers import export
from support import people

import glovebox as gb
from glovebox.cli.main import main
from glovebox.owner.schemas import spool
from glovebox.primitives.random import Normal

COLUMNS = ["age", "hours", "job"]
WEIGHTS = np.array([0.5, -1, 10, 20, 30], "f4")
TRAIN = {"person": [f"P{n}" for n in range(40)], **people()}
NEW = "job,notes,hours,person,age\nnurse,a,38.5,N1,30\nactor,b,41,=2+2,62\nclerk,c,,007,45\n"


def linear(x):
    return x @ WEIGHTS


def expected(frame):
    scaled = [(frame[c] - TRAIN[c].mean()) / TRAIN[c].std() for c in ("age", "hours")]
    jobs = [frame["job"] == job for job in ("clerk", "nurse", "welder")]
    return np.nan_to_num(np.column_stack([*scaled, *jobs]).astype(float)) @ WEIGHTS


@pytest.fixture
def table(box, owner, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("new.csv").write_text(NEW)
    gb.owner.seal(TRAIN, owner.key, "train.sealed", id=["person"])
    table = box.load("train.sealed", key=owner.key)
    export(box, table.features(COLUMNS), "scorer.sealed", linear)
    return table


@pytest.fixture
def run(table, owner, capsys):
    def run(arguments, status=0):
        found = main(["score", "scorer.sealed", *arguments.split(), "--key", str(owner.key)])
        said = "".join(capsys.readouterr())
        assert found == status, said
        return said

    return run


def written(path="out.csv"):
    with open(path, newline="", encoding="utf-8") as stream:
        return {name: cells for name, *cells in zip(*csv.reader(stream), strict=True)}


def assert_right(scores, frame):
    np.testing.assert_allclose(np.array(scores, float), expected(frame), 1e-6, 1e-5)


def test_columns_go_by_name_and_ids_stay_text_beside_the_scores(run):
    said = run("new.csv -o out.csv")
    assert list(written()) == ["person", "score"]
    assert written()["person"] == ["N1", "'=2+2", "007"]
    assert_right(written()["score"], pd.read_csv("new.csv"))
    assert "Scored 3 rows" in said
    assert "Column 'job': 1 of 3 rows have a category that the model's table lacks" in said
    assert "Column 'hours' lacks 1 of its 3 values" in said
    assert Path("out.csv").stat().st_mode & 0o077 == 0


@pytest.mark.parametrize("form", ["gzip", "semicolons", "xlsx", "parquet", "frame", "dict"])
def test_any_table_that_seal_reads_is_scored(table, owner, form):
    frame = pd.read_csv("new.csv", dtype={"person": str}).assign(person=["N1", "N2", "007"])
    source = {"frame": frame.assign(notes=[object()] * 3), "dict": dict(frame.items())}.get(form)
    if form == "gzip":
        Path("t").write_bytes(gzip.compress(frame.to_csv(index=False).encode()))
    elif form == "semicolons":
        Path("t").write_text("Applicants\n" + frame.to_csv(index=False, sep=";", decimal=","))
    elif form == "xlsx":
        frame.to_excel("t.xlsx", index=False)
        source = "t.xlsx"
    elif form == "parquet":
        frame.to_parquet("t")
    scores = gb.owner.score("scorer.sealed", "t" if source is None else source, owner.key)
    assert list(scores) == ["person", "score"]
    assert list(scores["person"]) == ["N1", "N2", "007"]
    assert_right(scores["score"], frame)


def test_outputs_have_the_formats_of_open(box, table, run):
    def model(x):
        return {"person": linear(x)[:, None], "pair": x[:, :2], "class": x[:, 2:].argmax(1)}

    export(box, table.features(COLUMNS), "scorer.sealed", model)
    for suffix in "csv", "parquet", "npz":
        run(f"new.csv -o out.{suffix}")
    assert list(written()) == ["person", "person_", "pair[0]", "pair[1]", "class"]
    for found in pd.read_parquet("out.parquet"), np.load("out.npz"):
        assert list(found["person"]) == ["N1", "=2+2", "007"]
        assert list(found["class"]) == [1, 0, 0]
        assert np.stack(found["pair"]).shape == (3, 2)
        assert_right(found["person_"], pd.read_csv("new.csv"))
    export(box, table.features(COLUMNS), "scorer.sealed", lambda x: x[:, :4].reshape(-1, 2, 2))
    assert "Write a .npz or .parquet file" in run("absent.csv -o cube.csv", 1)


def test_without_ids_each_score_has_its_line_whatever_is_skipped(run):
    text = "Applicants\n\nage,hours,job\n30,38,nurse\n\n,,\n62,41,clerk\n---,---,---\n45,9,welder\n"
    Path("new.csv").write_text(text)
    said = run("new.csv -o out.csv")
    assert written()["line"] == ["4", "7", "9"]
    rows = {"age": [30, 62, 45], "hours": [38, 41, 9], "job": ["nurse", "clerk", "welder"]}
    assert_right(written()["score"], pd.DataFrame(rows))
    assert "lacks the ids in 'person'" in said
    assert "--id COLUMN" in said


def test_id_keeps_any_column_even_one_that_the_model_reads(run):
    run("new.csv -o out.csv --id job --id notes --id hours --drop person")
    assert list(written()) == ["job", "notes", "hours", "score"]
    assert written()["job"] == ["nurse", "actor", "clerk"]
    assert written()["hours"] == ["38.5", "41", ""]
    assert_right(written()["score"], pd.read_csv("new.csv"))


def test_the_known_names_settle_a_header_and_other_columns_are_not_read(box, table, run):
    export(box, table.features(["job"]), "scorer.sealed", lambda x: x @ WEIGHTS[2:])
    Path("new.csv").write_text("person,job\nann,nurse\n")
    run("new.csv -o out.csv")
    assert written() == {"person": ["ann"], "score": ["20.0"]}
    Path("new.csv").write_text("job,n,seen\nnurse,1,01/02/2024\nclerk,2,03/04/2024\n")
    run("new.csv -o out.csv")
    assert written()["score"] == ["20.0", "10.0"]


@pytest.mark.parametrize(
    ("text", "flags", "words"),
    [
        ("ages,hours,job\n30,38,nurse\n", "", "lacks 'age', which the scorer reads. It has 'ages'"),
        ("Age,AGE,hours,job\n30,9,38,nurse\n", "", "lacks 'age'"),
        ("job,person\nnurse,1\nclerk,2\n", "", "lacks 'age', 'hours'"),
        ("30,38,nurse\n31,38,nurse\n", "--no-header", "no header"),
        (NEW, "--drop age", "Leave out that --drop"),
        (NEW, "--id nobody", "no column 'nobody'"),
        (NEW, "--categorical age", "holds categories, but numbers in the model's table"),
        (NEW + "nurse,d,forty,N4,20\n", "", "Line 5, column 'hours'"),
    ],
)
def test_a_table_that_does_not_fit_is_refused_and_nothing_is_written(run, text, flags, words):
    Path("new.csv").write_text(text)
    Path("out.csv").write_text("earlier")
    before = set(Path().iterdir())
    assert words in run(f"new.csv -o out.csv {flags}", 1)
    assert (set(Path().iterdir()), Path("out.csv").read_text()) == (before, "earlier")


def test_a_name_may_differ_in_case(run, owner):
    Path("new.csv").write_text(NEW.replace("person,age", "Person,AGE"))
    assert "Took 'Person', 'AGE' for 'person', 'age'" in run("new.csv -o out.csv")
    frame = pd.read_csv("new.csv")
    for scores in written(), gb.owner.score("scorer.sealed", frame, owner.key):
        assert list(scores) == ["person", "score"]
        assert_right(scores["score"], frame.rename(columns=str.lower))


def test_numbers_in_place_of_dates_must_be_confirmed(box, owner, run):
    seen = owner.lend({"seen": np.array(["2024-01-31"], "M8[D]")}, box)["seen"]
    export(box, seen, "scorer.sealed", lambda seen: seen / 86400)
    Path("new.csv").write_text("seen,person\n172800,A\ninf,B\n")
    assert "holds plain numbers, but dates" in run("new.csv -o out.csv", 1)
    said = run("new.csv -o out.csv --numeric seen")
    assert "WARNING: column 'seen' holds plain numbers" in said
    assert "'seen' is infinite in 1 of its 2 values" in said
    assert written()["score"] == ["2.0", "inf"]
    Path("new.csv").write_text("seen,person\n,A\n")
    assert "plain numbers" not in run("new.csv -o out.csv")


def test_an_input_is_never_overwritten(run):
    assert "also an input" in run("new.csv -o new.csv", 1)


def test_a_table_without_a_header_needs_all_its_columns(box, owner, run):
    Path("train.csv").write_text("1,10,0\n2,30,1\n")
    sealed = box.load(owner.seal("train.csv", header=False), key=owner.key)
    export(box, sealed["column_2"], "scorer.sealed")
    run("train.csv -o out.csv --no-header")
    assert written() == {"line": ["1", "2"], "score": ["10", "30"]}
    Path("new.csv").write_text("10,0\n30,1\n")
    assert "no header to tell which" in run("new.csv -o out.csv --no-header", 1)


FEATURES = {
    "standardised": lambda t: t.features(["age", "flag", "hours"]),
    "ranges": lambda t: t.features(["age", "n"], {"age": (0, 99), "n": (0, 3)}, categorical=["n"]),
    "arithmetic": lambda t: gb.stack([t["age"] * 2 + t["n"], gb.maximum(t["age"], 50)], 1) / 4,
    "matrix": lambda t: t[["age", "n", "flag"]].astype("float32"),
    "choice": lambda t: gb.where(t["age"] > 40, t["age"], t["n"]) / 2,
    "lookup": lambda t: gb.take(np.arange(10.0, 14), t["n"].astype("int32")),
}


@pytest.mark.parametrize("features", FEATURES.values(), ids=FEATURES)
def test_gaps_and_fractions_among_whole_numbers_give_the_enclaves_result(box, owner, features):
    train = people() | {"n": np.arange(40, dtype="i4") % 4, "flag": np.arange(40) > 9}
    new = {"age": [30, None, 62.5, 70], "hours": [1.0] * 4, "n": [1, 2, None, 3]}
    new["flag"] = [True, False, None, True]
    sealed = owner.seal(train)
    scorer = export(box, features(box.load(sealed, key=owner.key)), owner.path())
    in_enclave = box.decrypt(features(box.load(owner.seal(new, like=sealed), key=owner.key)))
    np.testing.assert_allclose(gb.owner.score(scorer, new, owner.key)["score"], in_enclave, 1e-6)


def test_a_gap_leaves_the_models_arithmetic_on_other_rows_whole(box, owner, table):
    factor = 0x1E3779B97F4A7C15
    export(box, table["age"], "scorer.sealed", lambda age: age * factor % 1000)
    scores = gb.owner.score("scorer.sealed", {"age": [30, None, 62]}, owner.key)["score"]
    np.testing.assert_array_equal(scores, np.array([30, np.iinfo("i8").min, 62]) * factor % 1000)


def test_scores_that_are_no_numbers_are_counted(box, owner, table, caplog):
    export(box, table["hours"], "scorer.sealed", lambda hours: 1 / (hours - 41))
    gb.owner.score("scorer.sealed", "new.csv", owner.key)
    assert "'score' is NaN in 1 of 3 rows" in caplog.text
    assert "'score' is infinite in 1 of 3 rows" in caplog.text


def test_a_schema_reads_the_cells_as_it_did_for_sealing(box, owner, table, caplog):
    fields = [
        {"name": "person", "type": "string", "glovebox:role": "id"},
        {"name": "pay", "type": "number", "missingValues": ["-999"]},
        {"name": "size", "type": "string", "categories": ["small", "large"]},
        {"name": "seen", "type": "date", "format": "%d/%m/%Y"},
        {"name": "label", "type": "integer"},
    ]
    Path("t.csv").write_text("person,pay,size,seen,label\nA,5,small,01/02/2024,0\n")
    sealed = box.load(owner.seal("t.csv", schema={"fields": fields}), key=owner.key)
    export(box, sealed[["pay", "size", "seen"]], "scorer.sealed")
    Path("new.csv").write_text("seen,size,x,pay,person\n02/01/1970,large,1,-999,B\n,huge,2,7,C\n")
    frame = pd.read_csv("new.csv")
    for source in "new.csv", frame:
        scores = gb.owner.score("scorer.sealed", source, owner.key, schema={"fields": fields})
        assert list(scores["person"]) == ["B", "C"]
        np.testing.assert_array_equal(scores["score"], [[np.nan, 1, 86400], [7, -1, np.nan]])
    assert "--schema" not in caplog.text
    assert "sealed" not in caplog.text
    for source in "new.csv", frame:
        with pytest.raises(gb.TableError, match="Pass it with --schema"):
            gb.owner.score("scorer.sealed", source, owner.key)
    with pytest.raises(gb.TableError, match="lacks 'pay', which the scorer reads"):
        gb.owner.score(
            "scorer.sealed", frame.drop(columns="pay"), owner.key, schema={"fields": fields}
        )
    fields[2]["categories"].reverse()
    with pytest.raises(gb.TableError, match="other categories"):
        gb.owner.score("scorer.sealed", "new.csv", owner.key, schema={"fields": fields})


def test_random_numbers_differ_from_row_to_row_and_are_pointed_out(box, owner, table, caplog):
    def noisy(x):
        return x * 0 + Normal(x.shape, "float64")(box.encrypt(np.array([1, 2])))

    with pytest.warns(UserWarning, match="draws random numbers"):
        export(box, table["hours"], "scorer.sealed", noisy)
    scores = gb.owner.score("scorer.sealed", {"hours": np.ones(5000)}, owner.key)["score"]
    assert len(set(scores)) == 5000
    assert abs(scores.std() - 1) < 0.05
    assert "draws random numbers" in caplog.text


def test_many_rows_are_scored_in_bounded_memory(box, owner, table, monkeypatch):
    monkeypatch.setattr(spool, "_HELD_BYTES", 1 << 16)
    monkeypatch.setattr("glovebox.owner.writing.BATCH_BYTES", 1 << 20)
    rows, scale = 20_011, np.arange(500.0)
    export(box, table["hours"], "scorer.sealed", lambda hours: hours[:, None] * scale)
    lines = (f"P{row},{row}.5\n" for row in range(rows))
    Path("new.csv").write_text("person,hours\n" + "".join(lines))
    gc.collect()
    tracemalloc.start()
    try:
        gb.owner.score("scorer.sealed", "new.csv", owner.key, "out.npz")
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < rows * scale.nbytes / 2
    found = np.load("out.npz")
    assert list(found["person"]) == [f"P{row}" for row in range(rows)]
    np.testing.assert_array_equal(found["score"], (np.arange(rows) + 0.5)[:, None] * scale)
