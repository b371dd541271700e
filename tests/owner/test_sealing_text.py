"""`seal --text`, and scoring new text, against the tokenizer's own padding and truncation."""

import csv
import json
import sys
import tracemalloc
from pathlib import Path

import huggingface_hub
import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_array_equal
from privately import Sums
from scorers import export
from texts import TEXTS, expected, like_bert, like_gpt2, saved, stored
from tokenizers import Tokenizer, models

import glovebox as gb
from glovebox.cli.main import main
from glovebox.owner.reading.typed import parquet_columns
from glovebox.owner.tokenizing import MAX_CHARACTERS

BERT, GPT2 = like_bert(), like_gpt2()
ROWS = list(range(len(TEXTS)))


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    """Works in a folder with a key and two tokenizers. Gives the names that the Hub was asked."""
    monkeypatch.chdir(tmp_path)
    gb.owner.keygen("key")
    saved(BERT, tmp_path / "bert")
    saved(GPT2, tmp_path / "gpt2")
    asked = []

    def download(name, file):
        if name != "acme/tiny":
            raise ConnectionError
        if file != "tokenizer.json":
            raise FileNotFoundError
        asked.append(name)
        return str(tmp_path / "bert" / file)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(huggingface_hub, "get_hf_file_metadata", lambda url: None)
    return asked


def seal(source, output="out", **options):
    options = {"text": "review", "tokenizer": "bert", "max_tokens": 8} | options
    return gb.owner.seal(
        {"review": source} if type(source) is list else source, "key", output, **options
    )


def opened(path="out"):
    return gb.owner.open(path, "key")["review"]


def write_csv(texts=TEXTS, path="t.csv"):
    with open(path, "w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("n", "review"), *enumerate(texts)])
    return path


def write_xlsx(texts):
    book = openpyxl.Workbook()
    for row in [("n", "review"), *enumerate(texts)]:
        book.active.append(row)
    book.save("t.xlsx")
    return "t.xlsx"


def write_parquet(texts):
    pq.write_table(pa.table({"n": ROWS, "review": [text or None for text in texts]}), "t.parquet")
    return "t.parquet"


SOURCES = {
    "csv": write_csv,
    "xlsx": write_xlsx,
    "parquet": write_parquet,
    "frame": lambda texts: pd.DataFrame({"n": ROWS, "review": [text or np.nan for text in texts]}),
    "categorical": lambda texts: pd.DataFrame({"n": ROWS, "review": pd.Categorical(texts)}),
    "dict": lambda texts: {"n": ROWS, "review": [text.replace("\n", "\r\n") for text in texts]},
}
SCHEMA = {
    "fields": [{"name": "n", "type": "integer"}, {"name": "review", "type": "string"}],
    "missingValues": ["", "NA", "?"],
}


@pytest.mark.parametrize("schema", [None, SCHEMA], ids=["inferred", "declared"])
@pytest.mark.parametrize("kind", SOURCES)
def test_every_kind_of_table_gives_the_same_tokens(kind, schema):
    source = SOURCES[kind]([f" {text}\n" if text else "" for text in TEXTS])
    report = seal(source, schema=schema, tokenizer="gpt2", max_tokens=20)
    assert_array_equal(opened(), stored(GPT2, TEXTS, 20))
    assert report.notes == (
        "Column 'review': 1 of 12 texts were cut to 20 tokens, and lost their ends.",
        "Column 'review' lacks 1 of its 12 values.",
    )


def test_a_column_of_numbers_stays_text():
    seal(write_csv(["007", "1.50", "12"]))
    assert_array_equal(opened(), stored(BERT, ["007", "1.50", "12"], 8))
    seal(pd.DataFrame({"review": [10**12, None]}), max_tokens=20)
    assert_array_equal(opened(), stored(BERT, [str(10**12), ""], 20))


def test_accents_are_composed():
    seal(["cafe\u0301"], tokenizer="gpt2")
    assert_array_equal(opened(), stored(GPT2, ["caf\xe9"], 8))


def test_long_cells_in_parquet_are_read_a_few_at_a_time(monkeypatch):
    monkeypatch.setattr("glovebox.owner.reading.typed._PARQUET_STRING_BYTES", 2500)
    _, batches = parquet_columns(Path(write_parquet([f"{row:0900}" for row in ROWS])))
    assert [len(cells) for (cells,) in batches([1])] == [2] * 6


def test_the_flag_settles_which_line_is_the_header():
    Path("t.csv").write_text("review\ngood film\nbad plot\n")
    seal("t.csv")
    assert_array_equal(opened(), stored(BERT, ["good film", "bad plot"], 8))


def test_only_the_owners_own_spellings_are_gaps():
    field = {"name": "review", "glovebox:role": "text", "missingValues": ["bad"]}
    schema = SCHEMA | {"fields": [SCHEMA["fields"][0], field]}
    for options in {"missing": ["bad"]}, {"schema": schema, "text": ()}:
        seal(write_csv(["bad", "NA"]), **options)
        assert_array_equal(opened(), stored(BERT, ["", "NA"], 8))


def test_several_columns_and_a_dropped_one():
    columns = {"title": TEXTS[::-1], "name": TEXTS, "review": TEXTS}
    seal(columns, text=["title", "review"], drop="name")
    found = gb.owner.open("out", "key")
    assert list(found) == ["title", "review"]
    assert_array_equal(found["title"], stored(BERT, TEXTS[::-1], 8))
    assert_array_equal(found["review"], stored(BERT, TEXTS, 8))


def test_nothing_public_depends_on_the_texts(capsys):
    shown = []
    for texts in ["good", "", "bad"], ["good", "plot " * 3000, "\u65e5\u672c"]:
        seal(write_csv(texts))
        assert main(["inspect", "out", "--json"]) == 0
        public = json.loads(capsys.readouterr().out) | {"tables": None}
        shown.append((public, Path("out").stat().st_size, opened()[0].tolist()))
    assert shown[0] == shown[1]
    assert b"bert" not in Path("out").read_bytes()[:600]


@pytest.mark.parametrize(
    ("name", "tokenizer"), [("bert", BERT), ("gpt2", GPT2)], ids=["bert", "gpt2"]
)
def test_a_long_text_has_the_tokens_of_the_whole(name, tokenizer):
    texts = [
        "the good plot " * 900,
        "good" + " " * 9000 + "film",
        "x" * 1590 + " bad" * 9,
        "o" * 5001,
    ]
    notes = seal(texts, tokenizer=name).notes
    assert_array_equal(opened(), stored(tokenizer, texts, 8))
    cut = sum(len(tokenizer.encode(text)) > 8 for text in texts)
    assert f"{cut} of 4 texts were cut" in notes[0]


def test_a_cell_past_the_limit_counts_as_cut(monkeypatch):
    monkeypatch.setattr("glovebox.owner.tokenizing.MAX_CHARACTERS", limit := MAX_CHARACTERS >> 8)
    assert "1 of 1 texts were cut" in seal(["good" + " " * limit + "film"]).notes[0]
    assert_array_equal(opened(), stored(BERT, ["good"], 8))


def test_padding_is_not_held_for_all_rows_at_once():
    seal(["good"])
    tracemalloc.start()
    seal(["good"] * 256, max_tokens=1 << 16)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < Path("out").stat().st_size / 2


def test_a_files_own_settings_are_overridden(tmp_path):
    own = like_gpt2(dropout=0.9)
    own.enable_truncation(3, direction="left")
    own.enable_padding(length=30, direction="left", pad_id=7)
    info = seal(TEXTS, tokenizer=saved(own, tmp_path / "own"), max_tokens=20).schema[0].tokenizer
    assert_array_equal(opened(), stored(GPT2, TEXTS, 20))
    assert info == seal(TEXTS, tokenizer="gpt2").schema[0].tokenizer
    assert info.pad_id == 7


@pytest.mark.parametrize("token", ["good", {"content": "good"}], ids=["string", "object"])
def test_a_folders_settings_name_the_pad_token(token):
    Path("gpt2/tokenizer_config.json").write_text(json.dumps({"pad_token": token}))
    assert seal(TEXTS, tokenizer="gpt2").schema[0].tokenizer.pad_id == GPT2.token_to_id("good")


def test_the_owner_is_warned_of_a_tokenizer_for_another_language():
    assert "WARNING: 2 of the 3 tokens" in seal(["\u65e5\u672c good"]).notes[0]


def test_free_text_that_is_sealed_as_categories_gets_a_hint():
    texts = [f"the plot of film {n // 3 * 2 + n % 2} was good" for n in range(60)]
    (note,) = gb.owner.seal({"review": texts}, "key", "out").notes
    assert "looks like free text" in note
    assert "--text review" in note


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tokenizer": None}, "needs --tokenizer, as in"),
        ({"max_tokens": None}, "needs --max-tokens, as in"),
        ({"text": ()}, "Pass --text COLUMN"),
        ({"max_tokens": 0}, "from 2 to 65,536"),
        ({"max_tokens": 8.5}, "from 2 to 65,536"),
        ({"max_tokens": 1 << 20}, "from 2 to 65,536"),
        ({"max_tokens": 2}, "2 special tokens.*at least 3"),
        ({"text": "reviews", "header": True}, "no column 'reviews'"),
        ({"drop": "review"}, "both --text and --drop"),
        ({"publish": "review"}, "'review' has none"),
        ({"range": {"review": (0, 1)}}, "holds neither"),
        ({"tokenizer": "tokenizer.json"}, "no tokenizer at 'tokenizer.json'"),
        ({"tokenizer": "./acme/tiny"}, "no tokenizer at"),
        ({"tokenizer": "."}, "has no tokenizer.json"),
        ({"tokenizer": "t.csv"}, "t.csv is not a tokenizer.json"),
        ({"tokenizer": "acme/other"}, "could not be fetched"),
    ],
    ids=str,
)
def test_a_mistake_is_named_and_nothing_is_written(options, message):
    with pytest.raises(gb.TableError, match=message):
        seal(write_csv(), **options)
    assert not Path("out").exists()


def test_a_tokenizer_that_fails_does_not_quote_the_cell(tmp_path):
    path = saved(Tokenizer(models.WordLevel({"good": 0}, unk_token="?")), tmp_path / "strict")
    with pytest.raises(gb.TableError, match="failed on a text of column 'review'") as error:
        seal(["good", "diabetes"], tokenizer=path)
    assert "diabetes" not in str(error.value)


def test_the_tokenizer_is_not_overwritten_nor_taken_as_an_object():
    with pytest.raises(FileExistsError):
        seal(TEXTS, "bert/tokenizer.json")
    with pytest.raises(TypeError, match="save_pretrained"):
        seal(TEXTS, tokenizer=BERT)


def test_without_the_package_the_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    with pytest.raises(gb.UnsupportedError, match=r"glovebox-ml\[text\]"):
        seal(TEXTS)


def test_the_commands_from_a_draft_to_inspect(capsys):
    assert main(["schema", write_csv(), "--text", "review", "-o", "s.json"]) == 0
    field = {"name": "review", "type": "string", "glovebox:role": "text", "missingValues": [""]}
    assert json.loads(Path("s.json").read_text())["fields"][1] == field
    flags = ["--schema", "s.json", "--tokenizer", "acme/tiny", "--max-tokens", "8"]
    assert main(["seal", "t.csv", "--key", "key", "-o", "out", *flags]) == 0
    assert_array_equal(opened(), stored(BERT, TEXTS, 8))
    assert "were cut" in capsys.readouterr().out
    assert main(["inspect", "out"]) == 0
    shown = capsys.readouterr().out
    assert "text, as 8 tokens of acme/tiny (digest " in shown
    assert f"vocabulary of {BERT.get_vocab_size()} and pad id 3" in shown
    assert "cut" not in shown


@pytest.mark.parametrize("schema", [None, SCHEMA], ids=["inferred", "declared"])
def test_like_takes_the_tokenizer_and_the_length(schema):
    seal(write_csv(), "first", tokenizer="acme/tiny", schema=schema)
    gb.owner.seal(write_csv(["NA", "1"]), "key", "out", like="first", schema=schema)
    assert_array_equal(opened(), stored(BERT, ["NA", "1"], 8))


def test_like_refuses_another_tokenizer_or_length():
    seal(TEXTS, "first")
    for options, message in [
        ({"tokenizer": None}, "a tokenizer file .* Pass it with --tokenizer"),
        ({"tokenizer": "gpt2"}, "differs from it"),
        ({"max_tokens": 9}, "has 8 tokens for each text"),
        ({"text": (), "categorical": "review"}, "holds categories, but text"),
    ]:
        with pytest.raises(gb.TableError, match=message):
            seal(TEXTS, like="first", **options)


def test_text_is_declared_for_a_private_run(served, remote):
    seal(TEXTS * 100)
    where = {"enclave": served.address, "trust_key": served.fingerprint}
    said = gb.owner.grant("out", "key", "grant", **where, epsilon=1e4, delta=1e-5)
    assert "WARNING" not in said
    assert "the tokenizer and --max-tokens of 'review'" in said
    mask = remote.load("out", grant="grant").tokens("review")["attention_mask"]
    run = Sums(remote, [mask], lambda row: [row[0].astype("f4")], gb.Privacy(1e4, 1e-5, 3))
    np.testing.assert_allclose(run.step()[0], 100 * expected(BERT, TEXTS, 8)[1].sum(0), atol=20)


def scorer(box, weight=1, **options):
    """It gives the ids, plus 1,000 where the mask is 1."""
    seal(write_csv(["good", "bad"], "train.csv"), **options)
    inputs = box.load("out", key="key").tokens("review")
    return export(
        box, inputs, "scorer", lambda x: x["input_ids"] + 1000 * weight * x["attention_mask"]
    )


def scores(texts=TEXTS):
    ids, mask = expected(BERT, texts, 8, pad_id=3)
    return ids + 1000 * mask


@pytest.mark.parametrize("kind", ["csv", "frame"])
@pytest.mark.parametrize("schema", [None, SCHEMA], ids=["inferred", "declared"])
def test_new_text_is_scored_as_it_would_be_sealed(box, caplog, kind, schema):
    path = scorer(box, tokenizer="acme/tiny", schema=schema, missing=["bad"])
    found = gb.owner.score(path, SOURCES[kind](TEXTS), "key", schema=schema)
    assert_array_equal(found["score"], scores(["" if text == "bad" else text for text in TEXTS]))
    assert "texts were cut to 8 tokens" in caplog.text


def test_scoring_needs_the_same_tokenizer(box, hub, capsys):
    command = ["score", scorer(box), write_csv(), "--key", "key", "-o", "s.npz"]
    assert main(command) == main([*command, "--tokenizer", "gpt2"]) == 1
    first, second = capsys.readouterr().err.splitlines()
    assert "Pass it with --tokenizer" in first
    assert "differs from it" in second
    assert main([*command, "--tokenizer", "bert"]) == 0
    assert_array_equal(np.load("s.npz")["score"], scores())
    assert not hub


def test_a_tokenizer_that_changed_on_the_hub_is_refused(box, tmp_path):
    path = scorer(box, tokenizer="acme/tiny")
    saved(GPT2, tmp_path / "bert")
    with pytest.raises(gb.TableError, match="differs from it"):
        gb.owner.score(path, {"review": TEXTS}, "key")


def test_a_name_that_no_key_confirms_is_not_fetched(box, owner, hub):
    weight = box.compute(owner.lend({"one": [1]}, box)["one"][0])
    path = scorer(box, weight, tokenizer="acme/tiny")
    gb.owner.approve(path, "key", "approval")
    hub.clear()
    with pytest.raises(gb.TableError, match="None of your keys confirms"):
        gb.owner.score(path, {"review": TEXTS}, owner.key, approval="approval")
    assert not hub
    found = gb.owner.score(
        path, {"review": TEXTS}, owner.key, approval="approval", tokenizer="bert"
    )
    assert_array_equal(found["score"], scores())
