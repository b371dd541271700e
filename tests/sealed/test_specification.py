"""A second implementation, written from docs/formats.md. Glovebox only writes the files."""

import datetime
import hashlib
import math
import struct

import msgpack
import numpy as np
import pytest
from cryptography.hazmat.primitives import hashes, hmac, hpke
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from whole_files import seal_arrays, seal_checkpoint

from glovebox import owner
from glovebox.sealed.grant import Policy
from glovebox.sealed.ledger import Entry, encode_ledger
from glovebox.sealed.owner_grant import seal_grant
from glovebox.sealed.owner_key import OwnerKey

LETTERS = {"bool": "?", "int32": "i", "int64": "q", "float32": "f", "float64": "d"}


def hkdf(secret, salt, purpose):
    return HKDF(hashes.SHA256(), 32, salt, b"glovebox/1 " + purpose).derive(secret)


def split(data):
    magic, version, size = struct.unpack_from("<10sHI", data)
    assert magic == b"GLOVEBOX\x00\n"
    assert version in (1, 2, 3)
    return msgpack.unpackb(data[16 : 16 + size]), 16 + size


def decrypt(data, file_key, sizes):
    at = split(data)[1]
    mac, tag = hmac.HMAC(hkdf(file_key, b"", b"header"), hashes.SHA256()), data[at : at + 32]
    mac.update(data[:at])
    mac.verify(tag)
    cipher, at, records = AESGCM(hkdf(file_key, tag, b"chunks")), at + 32, []
    for index, size in enumerate(sizes):
        count, record = max(1, math.ceil(size / 2**20)), b""
        for part in range(count):
            last = index == len(sizes) - 1 and part == count - 1
            nonce = index.to_bytes(7, "little") + part.to_bytes(4, "little") + bytes([last])
            length = min(2**20, size - len(record)) + 16
            record += cipher.decrypt(nonce, data[at : at + length], b"")
            at += length
        records.append(record)
    assert at == len(data)
    return records


def joint_key(data, keys):
    """`keys` are those of the header's tables, in its order. It checks the tags too."""
    header, end = split(data)
    digest = hkdf(data[: end - 32 * len(keys)], b"", b"digest")
    pairs = zip(header["tables"], keys, strict=True)
    shares = [hkdf(id + key, digest, b"share") for id, key in pairs]
    tags = [hkdf(share, b"", b"tag") for share in shares]
    assert (data[10:12], header["tags"]) == (b"\3\0", b"".join(tags))
    joined = b"".join(share for _, share in sorted(zip(tags, shares, strict=True)))
    return hkdf(joined, header["salt"], b"joint"), shares


def layout(item, rows=1):
    return struct.Struct(f"<{rows * math.prod(item['shape'])}{LETTERS[item['dtype']]}")


@pytest.fixture
def secret(tmp_path):
    owner.keygen(tmp_path / "key")
    label, digits = (tmp_path / "key").read_text().split()
    assert label == "glovebox-owner-key/1"
    return bytes.fromhex(digits)


def test_table(tmp_path, secret):
    table = {"n": np.arange(60_000).reshape(-1, 2), "town": ["Köln", "Ayr", None] * 10_000}
    owner.seal(table, tmp_path / "key", tmp_path / "table")
    data = (tmp_path / "table").read_bytes()

    header, _ = split(data)
    columns, rows, step = header["columns"], header["rows"], header["block_rows"]
    counts = [min(step, rows - start) for start in range(0, rows, step)]
    row_size = sum(layout(column).size for column in columns)
    sizes = [header["names_size"], *(n * row_size for n in counts), 16 * len(columns)]
    names, *blocks, statistics = decrypt(data, hkdf(secret, header["tables"][0], b"table"), sizes)
    values = {column["name"]: [] for column in columns}
    for count, block in zip(counts, blocks, strict=True):
        for column in columns:
            values[column["name"]] += layout(column, count).unpack_from(block)
            block = block[layout(column, count).size :]

    assert len(blocks) > 1
    assert values == {"n": list(range(60_000)), "town": [2, 1, 0] * 10_000}
    text = (struct.pack("<3I", 0, 3, 5) + "AyrKöln".encode()).ljust(4096 + 3 * 32, b"\0")
    hashes = [hashlib.blake2b(x.encode(), digest_size=16).digest() for x in ("Ayr", "Köln")]
    assert names == text + struct.pack("<16sI16sI16sI", b"", 0, hashes[0], 1, hashes[1], 2)
    assert struct.unpack("<4d", statistics) == pytest.approx((29_999.5, table["n"].std(), 0, 0))


def test_descriptions_ids_and_legends(tmp_path, secret, box):
    cells = {"id": ["C0030"], "day": [datetime.date(1970, 1, 3)], "town": ["Ayr"], "n": [5]}
    key, paths = tmp_path / "key", [tmp_path / name for name in ("first", "second", "result")]
    owner.seal(cells, key, paths[0], id=["id"])
    owner.seal(cells, key, paths[1], like=paths[0], range={"n": (0, 9)})
    loaded = box.load(paths[1], key=key)
    box.export({name: loaded[name] for name in cells}, paths[2])
    files = [path.read_bytes() for path in paths]
    first, table, result = (split(data)[0] for data in files)

    assert [data[10:12] for data in files] == [b"\2\0"] * 3
    assert msgpack.unpackb(table["description"]) == {
        "columns": [
            ["id", None, False],
            ["date", None, False],
            [None, None, False],
            [None, [0, 9], False],
        ],
        "like": [first["tables"][0][:8]],
    }
    assert msgpack.unpackb(result["description"]) == {
        "arrays": ["id", "date", [[4, 1031, 1]], None, "legend"]
    }
    (id,), sizes = result["tables"], [layout(array).size for array in result["arrays"]]
    result_key = hkdf(id + hkdf(secret, id, b"table"), result["salt"], b"combined")
    ids, days, codes, _, legend = decrypt(files[2], result_key, sizes)
    assert ids == hashlib.blake2b(b"C0030", digest_size=16).digest() + b"C0030".ljust(48, b"\0")
    assert (days, codes) == (struct.pack("<q", 2 * 86400), bytes(4))
    assert legend == b"Ayr".ljust(4 * 1031, b"\0") + struct.pack("<2I", 0, 3)


def test_result(secret):
    tables = [OwnerKey(secret).new_table_key() for _ in range(2)]
    arrays = {"loss": np.array(0.25, np.float32), "ids": np.arange(200_000)}
    data = b"".join(seal_arrays("result", arrays, tables))

    header, _ = split(data)
    key, _ = joint_key(data, [hkdf(secret, id, b"table") for id in header["tables"]])
    layouts = [layout(array) for array in header["arrays"]]
    records = decrypt(data, key, [x.size for x in layouts])

    assert [array["name"] for array in header["arrays"]] == ["loss", "ids"]
    assert layouts[0].unpack(records[0]) == (0.25,)
    assert layouts[1].unpack(records[1]) == tuple(range(200_000))


def test_approval(tmp_path, secret):
    mine = OwnerKey(secret).table_key(bytes(32))
    theirs = OwnerKey.generate().new_table_key()
    header, *records = seal_arrays("result", {"x": np.ones(1)}, [theirs, mine])
    (tmp_path / "result").write_bytes(header + b"".join(records))
    owner.approve(tmp_path / "result", tmp_path / "key", tmp_path / "approval")
    data = (tmp_path / "approval").read_bytes()

    _, (share, _) = joint_key(header, [mine.key, theirs.key])
    assert data[:20] == b"glovebox-approval/1\n"
    assert msgpack.unpackb(data[20:]) == {
        "file": hashlib.sha256(header).digest(),
        "tables": [{"id": mine.id, "share": share}],
    }


def test_grant(secret):
    enclave, table = X25519PrivateKey.generate(), OwnerKey(secret).new_table_key()
    public = enclave.public_key().public_bytes_raw()
    data = seal_grant(table, Policy(open=True), public)

    assert data[:17] == b"glovebox-grant/1\n"
    suite = hpke.Suite(hpke.KEM.X25519, hpke.KDF.HKDF_SHA256, hpke.AEAD.AES_256_GCM)
    body = msgpack.unpackb(suite.decrypt(data[17:], enclave, info=data[:17]))

    assert len(body.pop("id")) == 16
    key = hkdf(secret, table.id, b"table")
    assert body == {"table": table.id, "key": key, "policy": {"open": True}}


def test_checkpoint(secret):
    first, second = (OwnerKey(secret).table_key(bytes([n]) * 32) for n in (1, 2))
    arrays = {"both": np.array(0.5), "one": np.array(7), "none": np.array(True)}
    tables = {"both": [second, first], "one": [second], "none": []}
    data = b"".join(seal_checkpoint(arrays, tables))

    header, _ = split(data)
    key, _ = joint_key(data, [hkdf(secret, id, b"table") for id in header["tables"]])
    records = decrypt(data, key, [8, 8, 1])

    assert (header["kind"], header["labels"]) == ("checkpoint", [[0, 1], [1], []])
    assert struct.unpack("<dq?", b"".join(records)) == (0.5, 7, True)


def test_ledger(secret):
    entry = Entry(bytes(32), Policy(reveal_bytes=8))
    data = encode_ledger([entry], OwnerKey(secret))

    mac = hmac.HMAC(hkdf(secret, b"", b"ledger"), hashes.SHA256())
    mac.update(data[:-32])
    mac.verify(data[-32:])

    assert data[:18] == b"glovebox-ledger/1\n"
    grants = [{"table": bytes(32), "policy": {"reveal_bytes": 8}}]
    assert msgpack.unpackb(data[18:-32]) == {"grants": grants}
