import io
from dataclasses import replace

import msgpack
import numpy as np
import pytest
from whole_files import CheckpointReader, seal_arrays, seal_checkpoint

from glovebox.errors import IntegrityError, UnsupportedError
from glovebox.sealed.files import read_header
from glovebox.sealed.header import make_header
from glovebox.sealed.keys import TableKey, combine
from glovebox.sealed.owner_key import OwnerKey
from glovebox.sealed.owner_result import ResultReader

FIRST, SECOND = (OwnerKey.generate().table_key(bytes([n]) * 32) for n in (1, 2))
ARRAYS = {"w": np.arange(6, dtype=np.float32).reshape(2, 3), "m": np.ones(2), "step": np.array(4)}
TABLES = {"w": [SECOND, FIRST, SECOND], "m": [SECOND], "step": []}
DATA = b"".join(seal_checkpoint(ARRAYS, TABLES))


def read(data, tables):
    stream = io.BytesIO(data)
    reader = CheckpointReader(read_header(stream), tables)
    reader.feed(stream.read())
    return reader.finish()


def test_each_array_comes_back_with_its_own_tables():
    found = read(DATA, [SECOND, FIRST])
    assert [tables for _, tables in found.values()] == [(FIRST, SECOND), (SECOND,), ()]
    for name, array in ARRAYS.items():
        np.testing.assert_array_equal(found[name][0], array, strict=True)


@pytest.mark.parametrize("tables", [[], [SECOND], [TableKey(FIRST.id, bytes(32)), SECOND]])
def test_opening_takes_every_key(tables):
    with pytest.raises(IntegrityError):
        read(DATA, tables)


@pytest.mark.parametrize("key", [bytes(32), b"\xff" * 32], ids=["lower", "higher"])
def test_two_tables_with_one_id_share_their_labels(key):
    twin = TableKey(FIRST.id, key)
    data = b"".join(seal_checkpoint(ARRAYS, {"w": [FIRST], "m": [twin], "step": [SECOND]}))
    assert read_header(io.BytesIO(data)).labels == ((0, 1), (0, 1), (2,))
    found = [set(tables) for _, tables in read(data, [FIRST, twin, SECOND]).values()]
    assert found == [{FIRST, twin}, {FIRST, twin}, {SECOND}]
    with pytest.raises(IntegrityError):
        read(data, [twin, SECOND])


def test_a_checkpoint_that_tells_two_tables_with_one_id_apart_still_opens():
    twin = TableKey(FIRST.id, bytes(32))
    data = b"".join(seal_arrays("checkpoint", ARRAYS, [FIRST, twin], labels=[[1], [0], []]))
    assert [tables for _, tables in read(data, [FIRST, twin]).values()] == [(FIRST,), (twin,), ()]


def test_an_edited_label_is_noticed():
    before, after = msgpack.packb([[0, 1], [1], []]), msgpack.packb([[], [1], [0, 1]])
    assert DATA.count(before) == 1
    with pytest.raises(IntegrityError, match="altered"):
        read(DATA.replace(before, after), [FIRST, SECOND])


@pytest.mark.parametrize(
    "labels", [[[0, 1]], [[0], [2], [1]], [[1, 0], [], []], [[0, 0], [1], []], [[0], [], []], None]
)
def test_malformed_labels_are_refused(labels):
    body = msgpack.unpackb(read_header(io.BytesIO(DATA)).raw[16:-32])
    with pytest.raises(IntegrityError, match="labels"):
        make_header({**body, "labels": labels}, bytes(32))


def test_results_and_checkpoints_do_not_pass_for_each_other():
    with pytest.raises(IntegrityError, match="checkpoint, not a result"):
        ResultReader(read_header(io.BytesIO(DATA)), [FIRST, SECOND])
    raw, *records = seal_arrays("result", {"x": np.ones(2)}, [FIRST])
    with pytest.raises(IntegrityError, match="result, not a checkpoint"):
        read(raw + b"".join(records), [FIRST])

    # The records are bound to their header, so even a new one under the right key fails.
    body = {**msgpack.unpackb(raw[16:-32]), "kind": "checkpoint", "labels": [[0]]}
    header = make_header(body, combine([FIRST], body["salt"]))
    with pytest.raises(IntegrityError, match="record 1"):
        read(header.raw + b"".join(records), [FIRST])
    with pytest.raises(IntegrityError, match="altered"):
        CheckpointReader(replace(header, raw=header.raw[:-32] + raw[-32:]), [FIRST])


def test_arrays_without_a_table_are_refused_at_the_call():
    with pytest.raises(UnsupportedError, match="no sealed table"):
        seal_checkpoint({"x": np.ones(1)}, {"x": [], "absent": [FIRST]})
