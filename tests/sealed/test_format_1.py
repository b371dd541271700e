"""Every later version must open these files. Never regenerate them: a new format gets a new folder.

Their key is public, and protects nothing.
"""

from pathlib import Path

import numpy as np
from whole_files import CheckpointReader

from glovebox import owner
from glovebox.sealed.files import read_header, read_owner_key
from glovebox.sealed.grant import Policy
from glovebox.sealed.ledger import Entry, parse_ledger
from glovebox.sealed.owner_table import OwnerTableReader

FOLDER = Path(__file__).parent / "fixtures" / "v1"
KEY = FOLDER / "owner.key"


def assert_opens_as(name, **expected):
    found = owner.open(FOLDER / name, KEY)
    assert list(found) == list(expected)
    for column, array in expected.items():
        np.testing.assert_array_equal(found[column], array, strict=True)


def split(name):
    with (FOLDER / name).open("rb") as stream:
        return read_header(stream), stream.read()


def table_key():
    return read_owner_key(KEY).table_key(split("table.sealed")[0].tables[0])


def test_table():
    assert_opens_as(
        "table.sealed",
        age=np.array([34, 41, 29]),
        hours=np.array([38.5, np.nan, 20.5]),
        member=np.array([True, False, True]),
        town=np.array(["Köln", "", "Ayr"], object),
        point=np.arange(6, dtype=np.float32).reshape(3, 2),
    )
    header, records = split("table.sealed")
    reader = OwnerTableReader(header, table_key())
    reader.feed(records)
    assert reader.statistics[1].tolist() == [29.5, 9]


def test_result():
    score = np.array([0.25, 0.5, 0.75], np.float32)
    assert_opens_as("result.sealed", score=score, count=np.array(3, np.int32))


def test_checkpoint():
    kernel = np.array([[1.5], [-2]], np.float32)
    assert_opens_as("checkpoint.sealed", kernel=kernel, bias=np.array([0.125]), step=np.array(7))
    header, records = split("checkpoint.sealed")
    both = (table_key(), read_owner_key(KEY).table_key(b"\xff" * 32))
    reader = CheckpointReader(header, both)
    reader.feed(records)
    assert [tables for _, tables in reader.finish().values()] == [both, both[:1], ()]


def test_ledger():
    entries = parse_ledger((FOLDER / "owner.key.ledger").read_bytes(), read_owner_key(KEY))
    assert entries == [Entry(table_key().id, Policy(reveal_bytes=size)) for size in (64, 8)]
