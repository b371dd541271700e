"""A scorer comes from the host, which may have written anything."""

import contextlib
import json
import random
from pathlib import Path

import msgpack
import numpy as np
import pytest
from scorers import Parts, export, words
from support import Owner, people

import glovebox as gb
from glovebox.cli.main import main
from glovebox.sealed.arrays import begin_arrays
from glovebox.sealed.header import ArraySpec

NEW = people(5, seed=1)


@pytest.fixture(scope="module")
def made(box, tmp_path_factory):
    owner = Owner(tmp_path_factory.mktemp("scorer"))
    sealed = owner.seal(people())
    x = box.load(sealed, key=owner.key).features(["age", "job"])
    return owner, sealed, export(box, x, owner.path(), lambda x: gb.tanh(x @ np.ones((4, 1), "f4")))


def refusal(made, path, folder, key=None):
    before = set(folder.iterdir())
    with pytest.raises((gb.IntegrityError, gb.UnsupportedError)) as caught:
        gb.owner.score(path, NEW, key or made[0].key, folder / "out.csv")
    assert set(folder.iterdir()) == before
    return str(caught.value)


def test_a_scorer_that_is_sealed_again_unchanged_runs(made, tmp_path):
    owner, _, scorer = made
    again = Parts(scorer, owner.key).seal(tmp_path / "again")
    first, second = (gb.owner.score(path, NEW, owner.key)["score"] for path in (scorer, again))
    np.testing.assert_array_equal(first, second)


def test_a_damaged_scorer_is_refused(made, tmp_path):
    whole, path = made[2].read_bytes(), tmp_path / "damaged"
    for place in [*range(0, len(whole), 97), len(whole) - 1]:
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :])
        assert refusal(made, path, tmp_path).startswith(str(path))
    for data, words_said in (whole[:-1], "cut short"), (whole + b"0", "after its end"):
        path.write_bytes(data)
        assert words_said in refusal(made, path, tmp_path)


def test_another_key_or_another_kind_of_file_is_refused(box, made, owner, tmp_path):
    assert "another key" in refusal(made, made[2], tmp_path, owner.key)
    assert "a sealed table, not a scorer" in refusal(made, made[1], tmp_path)
    box.export({"age": box.load(made[1], key=made[0].key)["age"]}, tmp_path / "result")
    assert "a sealed result, not a scorer" in refusal(made, tmp_path / "result", tmp_path)
    assert "not a sealed file" in refusal(made, made[0].key, tmp_path)


def test_an_oversized_scorer_is_refused_from_its_header(made, tmp_path):
    parts = Parts(made[2], made[0].key)
    specs = [ArraySpec(name, a.dtype.name, a.shape) for name, a in parts.arrays.items()]
    specs.append(ArraySpec("weight 9", "float32", (1 << 40,)))
    description = msgpack.packb(parts.description)
    header, _ = begin_arrays("result", specs, parts.tables, description=description)
    (tmp_path / "large").write_bytes(header.raw)
    assert "the limit is 2,147,483,648" in refusal(made, tmp_path / "large", tmp_path)


def repeated(parts, count, *instruction):
    for _ in range(count):
        parts.then(*instruction)
    return parts


def spread(parts, *shape):
    return parts.then("reshape", [[1] * len(shape)]).then("broadcast", [list(shape)])


LIES = {
    "later version": (lambda p: p.description.update(scorer=2), "Upgrade"),
    "unknown op": (lambda p: p.then("exec", ["import os"]), "an op that this Glovebox lacks"),
    "planner's op": (lambda p: p.then("oblivious_gather", [], 0), "an op that this Glovebox"),
    "wrong shape": (lambda p: p.then("reshape", [[7]]), "bad program"),
    "undefined value": (lambda p: p.outputs.__setitem__(0, 10**6), "bad program"),
    "no row": (lambda p: p.then("reshape", [[]]), "bad program"),
    "features": (lambda p: p.code.update(features=10**6), "bad program"),
    "absent column": (lambda p: p.description.update(columns=["age", "pay"]), "bad columns"),
    "other column": (lambda p: p.description.update(columns=["hours", "job"]), "bad program in"),
    "no column": (lambda p: p.description.update(columns=[]), "bad names"),
    "more names": (lambda p: p.description.update(outputs=["a", "b"]), "bad program outputs"),
    "same names": (lambda p: p.description.update(outputs=["a", "a"]), "bad names"),
    "long name": (lambda p: p.description.update(outputs=["a" * 201]), "1 to 200 printable"),
    "escape": (lambda p: p.description.update(outputs=["\x1b[2J"]), "1 to 200 printable"),
    "outputs": (lambda p: p.description.update(outputs=list(map(str, range(1025)))), "outputs"),
    "constants": (lambda p: p.arrays.update(constants=words(b"")), "bad constants"),
    "weights": (lambda p: p.arrays.update({"weight 0": np.ones(3)}), "bad program inputs"),
    "no table": (lambda p: p.arrays.pop("table"), "bad arrays"),
    "cut names": (lambda p: p.arrays.update(table=p.arrays["table"][:-9]), "damaged"),
    "values": (lambda p: repeated(p, 250_000, "abs", []), "values in its program"),
    "elements": (lambda p: spread(p, 1, 1 << 40).then("sum", [[1]]), "elements in one value"),
    "scores": (lambda p: spread(p, 1, 1 << 21), "scores for each row"),
    "axes": (lambda p: p.then("reshape", [[1] * 32]), "axes in one value"),
    "work": (
        lambda p: repeated(spread(p, 1, 1 << 20), 5000, "tanh", []),
        "units of work for each row",
    ),
    "memory": (
        lambda p: spread(p, 1, 1 << 29).then("cumsum", [1]).then("sum", [[1]]),
        "working memory for each row",
    ),
}


@pytest.mark.parametrize(("change", "words_said"), LIES.values(), ids=LIES)
def test_a_scorer_beyond_the_format_or_its_limits_is_refused(made, tmp_path, change, words_said):
    change(parts := Parts(made[2], made[0].key))
    assert words_said in refusal(made, parts.seal(tmp_path / "forged"), tmp_path)


@pytest.mark.parametrize(
    ("code", "words_said"),
    [
        (b"\xdd\xff\xff\xff\xff", "bad program"),
        (b"\x91" * 100_000, "bad program"),
        (b"\x90" * (1 << 23 | 1), "bytes in its program"),
    ],
    ids=["long", "deep", "large"],
)
def test_bytes_that_are_no_program_are_refused(made, tmp_path, code, words_said):
    forged = Parts(made[2], made[0].key).seal(tmp_path / "forged", code)
    assert words_said in refusal(made, forged, tmp_path)


def test_the_schema_is_that_of_a_table_that_the_scorer_is_sealed_under(made, tmp_path):
    owner, _, scorer = made
    parts = Parts(scorer, owner.key)
    renamed = parts.arrays["table"].tobytes().replace(b"hours", b"wages")
    for table, said in (owner.seal(people()).read_bytes(), "bad legend"), (renamed, "altered"):
        parts.arrays["table"] = words(table)
        assert said in refusal(made, parts.seal(tmp_path / "forged"), tmp_path)


def test_a_program_with_random_changes_is_refused_or_runs(made, tmp_path):
    parts, dice, ran = Parts(made[2], made[0].key), random.Random(0), 0
    for _ in range(300):
        code = bytearray(msgpack.packb(parts.code))
        code[dice.randrange(len(code))] = dice.choice([0, 1, 2, 3, 9, 255, dice.randrange(256)])
        with contextlib.suppress(gb.IntegrityError, gb.UnsupportedError):
            scores = gb.owner.score(parts.seal(tmp_path / "forged", bytes(code)), NEW, made[0].key)
            assert len(scores["score"]) == 5
            ran += 1
    assert 0 < ran < 100


def test_inspect_and_open_say_what_a_scorer_is(made, tmp_path, capsys):
    owner, _, scorer = made
    assert main(["inspect", str(scorer)]) == 0
    assert "reads  age, job\n  gives  score" in capsys.readouterr().out
    assert main(["inspect", "--json", str(scorer)]) == 0
    summary = json.loads(capsys.readouterr().out)
    assert (summary["kind"], summary["columns"]) == ("scorer", ["age", "job"])
    assert main(["open", str(scorer), "--key", str(owner.key), "-o", f"{tmp_path}/o.npz"]) == 1
    assert "Run it on a table with `glovebox score`" in capsys.readouterr().err
    assert not list(Path(tmp_path).iterdir())


def test_a_scorer_and_a_result_do_not_replace_each_other(box, made, tmp_path):
    age = box.load(made[1], key=made[0].key)["age"]
    with pytest.raises(FileExistsError, match="a sealed scorer"):
        box.export({"age": age}, made[2])
    box.export({"age": age}, tmp_path / "result")
    with pytest.raises(FileExistsError, match="a sealed result"):
        export(box, age, tmp_path / "result")
