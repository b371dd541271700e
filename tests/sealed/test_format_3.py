"""Every later version must open these files. Never regenerate them: a new format gets a new folder.

Their keys are public, and protect nothing. Version 0.1 wrote those of `joint1`.
"""

from pathlib import Path

import msgpack
import numpy as np
import pytest
from whole_files import CheckpointReader

from glovebox import IntegrityError, UnsupportedError, owner
from glovebox.sealed.files import read_header, read_owner_key
from glovebox.sealed.header import make_header
from glovebox.sealed.keys import combine

FOLDER = Path(__file__).parent / "fixtures" / "v3"
OLD = FOLDER.with_name("joint1")
A, B = FOLDER / "a.key", FOLDER / "b.key"


@pytest.mark.parametrize(("key", "approval"), [([A, B], None), (B, FOLDER / "result.approval")])
def test_result(key, approval):
    found = owner.open(FOLDER / "result.sealed", key, approval=approval)
    assert {name: list(map(str, array)) for name, array in found.items()} == {
        "id": ["n1", "n2"],
        "day": ["2020-01-31", "1999-12-31"],
        "job": ["welder", "nurse"],
        "sum": ["11.5", "22.5"],
    }


def test_an_approval_is_written_as_it_was(tmp_path):
    owner.approve(FOLDER / "result.sealed", A, tmp_path / "approval")
    assert (tmp_path / "approval").read_bytes() == (FOLDER / "result.approval").read_bytes()


def test_scorer():
    new, approval = {"job": ["nurse", "welder"]}, FOLDER / "scorer.approval"
    scores = owner.score(FOLDER / "scorer.sealed", new, B, approval=approval)
    assert scores["score"].tolist() == [115, 215]


@pytest.mark.parametrize("folder", [FOLDER, OLD], ids=["format 3", "format 1"])
def test_checkpoint(folder):
    assert owner.open(folder / "checkpoint.sealed", [B, A])["w"].tolist() == [1.5, -2]
    with (folder / "checkpoint.sealed").open("rb") as stream:
        header = read_header(stream)
        keys = map(read_owner_key, (A, B))
        tables = tuple(key.table_key(id) for key, id in zip(keys, header.tables, strict=True))
        (reader := CheckpointReader(header, tables)).feed(stream.read())
    assert [label for _, label in reader.finish().values()] == [tables, tables[1:]]


def test_a_joint_result_of_format_1_opens_with_both_keys_and_takes_no_approval(tmp_path):
    path = OLD / "result.sealed"
    for keys in [A, B], [B, A]:
        np.testing.assert_array_equal(owner.open(path, keys)["x"], [0.25, 0.5])
    with pytest.raises(IntegrityError, match=r"depends on 3 tables.*--key for each owner"):
        owner.open(path, A)
    with pytest.raises(UnsupportedError, match="would give yours away"):
        owner.approve(path, A, tmp_path / "approval")
    assert not list(tmp_path.iterdir())


def test_too_many_ways_to_share_out_the_tables_of_format_1_are_not_tried(tmp_path):
    tables = [read_owner_key([A, B][n % 2]).table_key(bytes([n]) * 32) for n in range(17)]
    body = {"kind": "result", "tables": [table.id for table in tables], "salt": bytes(32)}
    body["arrays"] = [{"name": "x", "dtype": "bool", "shape": []}]
    (tmp_path / "many").write_bytes(make_header(body, combine(tables, bytes(32))).raw)
    with pytest.raises(UnsupportedError, match="too many ways"):
        owner.open(tmp_path / "many", [A, B])


@pytest.mark.parametrize(
    "change",
    [
        lambda body: body | {"tags": body["tags"][:32]},
        lambda body: body | {"tags": body["tags"][:32], "tables": body["tables"][:1]},
        lambda body: {"tags": body["tags"]} | body,
        lambda body: body | {"description": b"\x80"},
        lambda body: {key: value for key, value in body.items() if key != "description"},
    ],
    ids=["a tag short", "one table", "tags first", "a description", "no description"],
)
def test_a_malformed_header_is_refused(change):
    with (FOLDER / "checkpoint.sealed").open("rb") as stream:
        body = msgpack.unpackb(read_header(stream).raw[16:-32])
    make_header(body, bytes(32))
    with pytest.raises(IntegrityError):
        make_header(change(body), bytes(32))
