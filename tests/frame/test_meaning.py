"""An exported id, category or date opens as the owner wrote it. What is computed does not."""

import csv
import datetime
import logging

import numpy as np
import pyarrow.parquet as pq
import pytest
from described import ids, numbers, write
from support import Owner

import glovebox as gb
from glovebox.cli import open as command
from glovebox.cli.main import main

same = np.testing.assert_array_equal
NAN, DAY = np.nan, 86400
IDS = np.array(["C0030", "Zoë", "", "=cmd", "00123456"], object)
JOBS = np.array(["nurse", "clerk", "", "welder", "clerk"], object)
DAYS = np.array(["2024-01-31", "1969-12-31", "NaT", "9999-12-31", "0001-01-01"], "M8[D]")
SCORES = np.array([0.5, 0.125, 0.75, 0.25, 1.0])
ORDER = SCORES.argsort()


@pytest.fixture
def table(owner, box):
    names, codes = np.unique(JOBS, return_inverse=True)
    job = gb.owner.seal({"job": JOBS}, owner.key, owner.path()).schema[0]
    seconds = np.where(np.isnat(DAYS), NAN, DAYS.astype("M8[s]").astype(np.int64))
    path = write(
        owner,
        id=ids(IDS),
        job=(job, codes.astype(np.int32), tuple(names)),
        day=numbers(seconds, temporal="date"),
        score=numbers(SCORES),
    )
    return box.load(path, key=owner.key)


@pytest.fixture
def exported(owner, box):
    def export(**values):
        box.export(values, path := owner.path())
        return path

    return export


@pytest.mark.parametrize("large", [False, True])
def test_every_output_shows_ids_names_and_dates(
    table, exported, owner, tmp_path, monkeypatch, capsys, large
):
    monkeypatch.setattr(command, "_IN_MEMORY_BYTES", 0 if large else 1 << 20)
    result = exported(**{name: table[name] for name in table})
    expected = {"id": IDS, "job": JOBS, "day": DAYS, "score": SCORES}
    for suffix in "csv", "parquet", "npz":
        output = str(tmp_path / f"out.{suffix}")
        assert main(["open", str(result), "--key", str(owner.key), "-o", output]) == 0
        assert "day    date [5], 1 of 5 missing\n" in capsys.readouterr().out

    assert (tmp_path / "out.csv").read_text().splitlines() == [
        "id,job,day,score",
        "C0030,nurse,2024-01-31,0.5",
        "Zoë,clerk,1969-12-31,0.125",
        ",,,0.75",
        "'=cmd,welder,9999-12-31,0.25",
        "00123456,clerk,0001-01-01,1.0",
    ]
    lists = {name: array.tolist() for name, array in expected.items()}
    assert pq.read_table(tmp_path / "out.parquet").to_pydict() == lists
    with np.load(tmp_path / "out.npz") as arrays:
        assert {name: array.tolist() for name, array in arrays.items()} == lists
    opened = owner.open(result)
    assert list(opened) == list(expected)
    for name, array in expected.items():
        same(opened[name], array, strict=True)
    assert b"welder" not in result.read_bytes()


MOVES = {
    "slice": lambda x, order, xp: x[1::2],
    "one row": lambda x, order, xp: x[3],
    "no rows": lambda x, order, xp: x[:0],
    "plain rows": lambda x, order, xp: x[[4, 0, -1]],
    "plain mask": lambda x, order, xp: x[SCORES > 0.3],
    "secret order": lambda x, order, xp: x[order][::-1][:3],
    "take": lambda x, order, xp: xp.take(x, order),
    "flip": lambda x, order, xp: np.flip(x, 0),
    "new axis": lambda x, order, xp: x[order][:, None],
    "concatenate": lambda x, order, xp: xp.concatenate([x[order], x[:2]]),
    "stack": lambda x, order, xp: xp.stack([x, x[order]], 1),
}


@pytest.mark.parametrize("move", MOVES.values(), ids=MOVES)
def test_moving_rows_keeps_the_meaning(table, exported, owner, move):
    expected, order = {"id": IDS, "job": JOBS, "day": DAYS}, gb.argsort(table["score"])
    opened = owner.open(exported(**{name: move(table[name], order, gb) for name in expected}))
    for name, array in expected.items():
        same(opened[name], np.asarray(move(array, ORDER, np), array.dtype), strict=True)


def test_so_do_split_compute_and_sort(table, box, exported, owner):
    part, rows = table.split(0.6, seed=1)[0], np.random.RandomState(1).permutation(5)[:3]
    held = box.compute({name: gb.stop_gradient(part[name]) for name in ("id", "job")})
    opened = owner.open(exported(**held, day=box.compute(gb.sort(table["day"]))))
    same(opened["id"], IDS[rows])
    same(opened["job"], JOBS[rows])
    same(opened["day"], np.sort(DAYS))


def test_where_can_blank_rows(table, exported, owner):
    keep = table["score"] > 0.3
    result = exported(
        id=gb.where(keep, table["id"], 0),
        job=gb.where(keep, table["job"], table["job"][gb.argsort(table["score"])]),
        day=gb.where(keep, table["day"], NAN),
    )
    opened = owner.open(result)
    same(opened["id"], np.where(SCORES > 0.3, IDS, ""))
    same(opened["job"], np.where(SCORES > 0.3, JOBS, JOBS[ORDER]))
    same(opened["day"], np.where(SCORES > 0.3, DAYS, np.datetime64("NaT", "D")))


def test_a_secret_index_out_of_range_opens_as_missing(owner, box, exported):
    sealed = write(owner, id=ids(["a", "b"]), day=numbers([DAY, 0], temporal="date"))
    table, jobs = box.load(sealed, key=owner.key), owner.lend({"job": ["x", "y"]}, box)
    rows, columns = box.encrypt([1, 7, 0]), {**{n: table[n] for n in table}, "job": jobs["job"]}
    taken = {name: gb.concatenate([x[rows], x[:1]])[::-1] for name, x in columns.items()}
    opened = {name: array.tolist() for name, array in owner.open(exported(**taken)).items()}
    first, second = datetime.date(1970, 1, 2), datetime.date(1970, 1, 1)
    assert opened == {
        "id": ["a", "a", "", "b"],
        "day": [first, first, None, second],
        "job": ["x", "x", "", "y"],
    }
    assert box.decrypt(taken["job"]).tolist() == [0, 0, 0, 1]


COMPUTED = {
    "code plus zero": lambda t: t["job"] + 0,
    "code as a float": lambda t: t["job"].astype("float32"),
    "code there and back": lambda t: t["job"].astype("int64").astype("int32"),
    "largest code": lambda t: t["job"].max(),
    "order of codes": lambda t: gb.argsort(t["job"]).astype("int32"),
    "looked up by code": lambda t: gb.take(np.arange(4, dtype=np.int32), t["job"]),
    "code or a number": lambda t: gb.where(t["score"] > 0.3, t["job"], 2),
    "codes and numbers": lambda t: gb.concatenate([t["job"], np.int32([1])]),
    "padded codes": lambda t: gb.pad(t["job"], 1),
    "codes and dates": lambda t: t[["job", "day"]],
    "features": lambda t: t.features(["job", "day"]),
    "a gap in days": lambda t: (t["day"] - t["day"][0]) / DAY,
    "mean date": lambda t: t["day"][:2].mean(),
    "date as an integer": lambda t: t["day"].astype("int64"),
    "date or a score": lambda t: gb.where(t["score"] > 0.3, t["day"], t["score"]),
    "gradient": lambda t: gb.grad((t["day"] ** 2).sum(), [t["day"]])[0],
    "part of an id": lambda t: t["id"][:, :2],
    "reversed id": lambda t: t["id"][:, ::-1],
    "transposed ids": lambda t: t["id"][:3].T,
    "joined ids": lambda t: gb.concatenate([t["id"], t["id"]], 1),
    "mixed words": lambda t: gb.where(t["score"][None, :3] > 0.3, t["id"][:3], t["id"][2:]),
    "a word of each id": lambda t: t["id"][0][np.array([2, 1, 0])],
}


@pytest.mark.parametrize("compute", COMPUTED.values(), ids=COMPUTED)
def test_what_is_computed_opens_as_numbers(table, box, exported, owner, compute):
    value = compute(table)
    same(owner.open(exported(x=value))["x"], box.decrypt(value), strict=True)


def test_each_column_has_its_own_names(owner, box, exported):
    first = owner.seal({"a": ["x", "y"], "b": ["q", "p"]})
    second = box.load(owner.seal({"b": ["p", "new"]}, like=first), key=owner.key)
    first, other = box.load(first, key=owner.key), owner.lend({"a": ["m", "n"]}, box)
    values = {"legend 4": first["a"], "b": gb.concatenate([second["b"], first["b"]])}
    opened = owner.open(exported(**values, other=other["a"], both=first[["a", "b"]]))
    assert {name: array.tolist() for name, array in opened.items()} == {
        "legend 4": ["x", "y"],
        "b": ["p", "(unseen)", "q", "p"],
        "other": ["m", "n"],
        "both": [[0, 1], [1, 0]],
    }


def test_times_of_every_kind(owner, box, exported, tmp_path):
    sealed = write(
        owner,
        whole=numbers([1706693400, -1], temporal="datetime"),
        fine=numbers([1706693400.000001, 1706693400], temporal="datetime"),
        clock=numbers([34200, 0], temporal="time"),
        lapse=numbers([-95400.25, NAN], temporal="duration"),
    )
    table = box.load(sealed, key=owner.key)
    moment = datetime.datetime(2024, 1, 31, 9, 30)
    for path in sealed, exported(**{name: table[name] for name in table}):
        gb.owner.open(path, owner.key, tmp_path / "out.csv")
        assert (tmp_path / "out.csv").read_text().splitlines()[1:] == [
            "2024-01-31 09:30:00,2024-01-31 09:30:00.000001,09:30:00,'-26:30:00.250000",
            "1969-12-31 23:59:59,2024-01-31 09:30:00,00:00:00,",
        ]
        gb.owner.open(path, owner.key, tmp_path / "out.parquet")
        assert pq.read_table(tmp_path / "out.parquet").to_pylist()[0] == {
            "whole": moment,
            "fine": moment.replace(microsecond=1),
            "clock": moment.time(),
            "lapse": datetime.timedelta(seconds=-95400.25),
        }
    assert owner.open(sealed)["whole"].tolist() == [1706693400, -1]
    joined = owner.open(exported(x=gb.concatenate([table["whole"], table["fine"]])))["x"]
    assert joined.tolist()[::3] == [moment, moment]


def test_streamed_columns_keep_their_meaning(cramped, small):
    rows = 150_000
    texts = np.array([f"C{n:06}" for n in range(rows)], object)
    days = numbers(np.arange(rows) * DAY, temporal="date")
    # These names alone take more than the enclave's memory.
    paths = write(cramped.owner, id=ids(texts), day=days), cramped.owner.seal({"name": texts})
    first, second = (cramped.load(small, path).split(0.9, seed=0)[0] for path in paths)
    with pytest.warns(UserWarning, match="all 150,000 category names of 'name'"):
        opened = cramped.exported(small, id=first["id"], day=first["day"], name=second["name"])
    order = np.random.RandomState(0).permutation(rows)[: len(first)]
    same(opened["id"], texts[order])
    same(opened["name"], texts[order])
    same(opened["day"], order.astype("M8[D]"))


def test_a_result_is_sealed_under_the_table_of_its_names(owner, box, exported, tmp_path):
    own, other = (
        owner.lend({"job": ["a"]}, box),
        Owner(tmp_path / "other").lend({"job": ["b"]}, box),
    )
    own["job"]._node.meaning = other["job"]._node.meaning
    with pytest.raises(gb.Error, match="2 tables"):
        owner.open(exported(job=own["job"]))


def test_another_key_reads_no_names(table, exported, tmp_path):
    with pytest.raises(gb.IntegrityError, match="does not open"):
        Owner(tmp_path / "other").open(exported(job=table["job"]))


@pytest.mark.parametrize(
    ("temporal", "bounds", "shown"),
    [
        ("date", (-DAY, 1706659200), "1969-12-31 to 2024-01-31"),
        ("datetime", (0, 1e18), "1970-01-01 00:00:00 to 1e+18"),
        ("time", (0, 34200), "0:00:00 to 9:30:00"),
        ("duration", (-60, 60), "-0:01:00 to 0:01:00"),
    ],
)
def test_inspect_shows_a_range_of_times_as_times(owner, capsys, temporal, bounds, shown):
    main(["inspect", str(write(owner, x=numbers([0], temporal=temporal, range=bounds)))])
    assert f"seconds, from {shown}\n" in capsys.readouterr().out


def test_inspect_shows_what_a_result_holds_and_no_legend(table, exported, capsys):
    main(["inspect", str(exported(job=table["job"], score=table["score"]))])
    assert capsys.readouterr().out.splitlines()[:3] == [
        "A sealed result of format 2, with 2 arrays:",
        "  job    int32 [5] (category)",
        "  score  float64 [5]",
    ]


@pytest.mark.parametrize("output", ["out.csv", "out.parquet", "out.npz"])
def test_open_counts_what_is_not_finite(table, exported, owner, tmp_path, capsys, caplog, output):
    x = table["score"]
    result = exported(fine=x, loss=x * NAN, odd=gb.log(x - 0.25))
    main(["open", str(result), "--key", str(owner.key), "-o", str(tmp_path / output)])
    assert capsys.readouterr().out.splitlines()[1:] == [
        "  fine  float64 [5]",
        "  loss  float64 [5], 5 of 5 NaN",
        "  odd   float64 [5], 1 of 5 NaN, 1 of 5 infinite",
    ]
    with caplog.at_level(logging.WARNING, "glovebox"):
        gb.owner.open(result, owner.key, tmp_path / output)
    assert "'loss' has 5 of 5 NaN; 'odd' has 1 of 5 NaN" in caplog.text


def test_a_formula_stays_text_wherever_a_spreadsheet_splits(owner, tmp_path):
    texts = ["a;=1+1", "b\t@x", "c\r\n+d", "e-f;-5", "g;h"]
    gb.owner.open(write(owner, id=ids(texts)), owner.key, tmp_path / "out.csv")
    with (tmp_path / "out.csv").open(newline="") as stream:
        cells = [row[0] for row in csv.reader(stream)]
    assert cells[1:] == ["a;'=1+1", "b\t'@x", "c\r\n'+d", "e-f;-5", "g;h"]


@pytest.mark.parametrize("common", ["ok", "x" * 5000])
def test_npz_refuses_to_pad_every_text_to_a_long_one(owner, tmp_path, common):
    notes = np.array([common] * 2000 + ["x" * 5000], object)
    sealed = owner.seal({"note": notes})
    with pytest.raises(gb.UnsupportedError, match=r"'note' has a text of 5,000 .* Parquet"):
        gb.owner.open(sealed, owner.key, tmp_path / "out.npz")
    assert not (tmp_path / "out.npz").exists()
    gb.owner.open(sealed, owner.key, tmp_path / "out.parquet")
    assert pq.read_table(tmp_path / "out.parquet")["note"].to_pylist() == notes.tolist()


def test_npz_takes_texts_that_are_all_long(owner, tmp_path):
    notes = [f"{n:4}" * 1250 for n in range(1000)]
    gb.owner.open(owner.seal({"note": notes}), owner.key, tmp_path / "out.npz")
    with np.load(tmp_path / "out.npz") as arrays:
        assert arrays["note"].tolist() == notes
