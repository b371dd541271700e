"""Every later Glovebox must open the tables of format 4. Never write these fixtures again."""

import hashlib
import io
import json
import struct
from pathlib import Path

import msgpack
import pytest

import glovebox as gb
from glovebox.sealed.files import read_header

FOLDER = Path(__file__).parent / "fixtures" / "v4"
TABLE, KEY = FOLDER / "table.sealed", FOLDER / "owner.key"
TOKENS = [[1, 4, 6, 2, -1], [1, 2, -1, -1, -1], [1, 8, 7, 9, 2]]


def parts():
    """The header's map and its description."""
    data = TABLE.read_bytes()
    version, size = struct.unpack_from("<HI", data, 10)
    assert version == 4
    body = msgpack.unpackb(data[16 : 16 + size])
    return body, msgpack.unpackb(body["description"])


def parse(body, description, version=4):
    packed = msgpack.packb(body | {"description": msgpack.packb(description)})
    start = b"GLOVEBOX\0\n" + struct.pack("<HI", version, len(packed))
    return read_header(io.BytesIO(start + packed + bytes(32)))


def test_the_table_opens_and_loads(box):
    assert gb.owner.open(TABLE, KEY)["review"].tolist() == TOKENS
    ids = box.decrypt(box.load(TABLE, key=KEY).tokens("review")["input_ids"])
    assert ids.tolist() == [[3 if id < 0 else id for id in row] for row in TOKENS]


def test_its_tokenizer_still_fits(tmp_path):
    texts = {"review": ["good film", None, "the plot was bad"]}
    gb.owner.seal(texts, KEY, tmp_path / "new", like=TABLE, tokenizer=FOLDER)
    assert gb.owner.open(tmp_path / "new", KEY)["review"].tolist() == TOKENS


def test_the_description_is_as_documented():
    file = json.loads((FOLDER / "tokenizer.json").read_bytes())
    names = "added_tokens", "model", "normalizer", "post_processor", "pre_tokenizer"
    text = json.dumps({name: file[name] for name in names}, sort_keys=True, separators=(",", ":"))
    digest = hashlib.sha256(text.encode()).digest()
    assert parts()[1] == {
        "columns": [["text", None, True], [None, None, False]],
        "like": [],
        "tokenizer": {
            "name": None,
            "digest": digest,
            "vocab_size": 116,
            "pad_id": 3,
            "empty": [1, 2],
        },
    }


@pytest.mark.parametrize(
    "change",
    [
        lambda body, own: own.pop("tokenizer"),
        lambda body, own: own["tokenizer"].update(name="/home/ann/tokenizer.json"),
        lambda body, own: own["tokenizer"].update(name="acme/tiny\n"),
        lambda body, own: own["tokenizer"].update(digest=b"short"),
        lambda body, own: own["tokenizer"].update(pad_id=116),
        lambda body, own: own["tokenizer"].update(empty=[1] * 5),
        lambda body, own: own.update(columns=[[None, None, False]] * 2),
        lambda body, own: own.update(columns=[["text", None, True]] * 2),
        lambda body, own: own["columns"].__setitem__(0, ["text", [0, 1], True]),
        lambda body, own: body["columns"][0].update(dtype="float32"),
        lambda body, own: body["columns"][0].update(shape=[5, 5]),
    ],
)
def test_a_malformed_header_is_refused(change):
    body, description = parts()
    assert parse(body, description).columns[0].kind == "text"
    change(body, description)
    with pytest.raises(gb.IntegrityError):
        parse(body, description)


def test_only_a_table_of_format_4_has_text():
    with pytest.raises(gb.IntegrityError):
        parse(*parts(), version=2)
    arrays = [{"name": "x", "dtype": "bool", "shape": []}]
    result = {"kind": "result", "tables": [bytes(32)], "salt": bytes(32), "arrays": arrays}
    assert parse(result, {"arrays": [None]}, version=2).kind == "result"
    with pytest.raises(gb.IntegrityError):
        parse(result, {"arrays": [None]})
