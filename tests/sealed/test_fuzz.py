"""Seeded mutations of every kind of file end in a Glovebox error or a value, in little memory.

A host can make files under keys of its own, so mutants are also authenticated again: otherwise
they would all stop at the MAC.
"""

import io
import random
import struct
import tracemalloc
from collections import Counter
from pathlib import Path

import msgpack
import pytest
from cryptography.hazmat.primitives import hashes, hmac, hpke
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from whole_files import CheckpointReader

from glovebox.errors import Error
from glovebox.owner.opening import convert
from glovebox.sealed.files import read_header, read_owner_key
from glovebox.sealed.grant import open_grant
from glovebox.sealed.header import DTYPES, MAGIC, make_header, parse_header
from glovebox.sealed.keys import combine, derive
from glovebox.sealed.ledger import parse_ledger
from glovebox.sealed.owner_result import ResultReader
from glovebox.sealed.owner_table import OwnerTableReader
from glovebox.sealed.records import RecordCipher, RecordReader

FOLDER = Path(__file__).parent / "fixtures" / "v1"
OWNER = read_owner_key(FOLDER / "owner.key")
ENCLAVE = X25519PrivateKey.from_private_bytes(bytes(range(32)))
KINDS = ["table", "result", "checkpoint"]
ROUNDS = 300
MAX_MEMORY = 16 << 20

EDGES = [0, 1, 2, -1, 2**24, 2**31 - 1, 2**32, 2**48, 2**63, 2**64 - 1, -(2**63)]
WORDS = [*DTYPES, *KINDS, "number", "category", "object", ""]
ODD = [None, True, 0.5, b"", bytes(32), [], {}, [[]], [0], [2**48, 0], [1] * 33, {b"k": 1}]
# Lengths with nothing behind them, deep nesting, extension types, and bytes that are not UTF-8.
SNIPPETS = [b"\xdd\x7f\xff\xff\xff", b"\xdf\xff\xff\xff\xff", b"\xc6\xff\xff\xff\xff"]
SNIPPETS += [b"\x91" * 2000, b"\xd6\xff\0\0\0\0", b"\xd4\x05\0", b"\xa1\xff", b"\xff\xff\xff\x7f"]


def mutate_bytes(data, rng):
    at = rng.randrange(min(len(data), rng.choice([24, 600, len(data)])) or 1)
    new = rng.choice([b"", rng.randbytes(1), rng.randbytes(4), rng.choice(SNIPPETS)])
    return data[:at] + new + data[at + rng.choice([0, 1, len(new), len(data)]) :]


def mutate_value(value, rng):
    if not isinstance(value, dict | list) or not value or rng.random() < 0.08:
        alike = {int: EDGES, str: WORDS}.get(type(value), ODD)
        return rng.choice(alike if rng.random() < 0.7 else EDGES + WORDS + ODD)
    copy = value.copy()
    place = rng.choice(list(copy) if isinstance(copy, dict) else range(len(copy)))
    if rng.random() < 0.9:
        copy[place] = mutate_value(copy[place], rng)
    elif isinstance(copy, list) and rng.random() < 0.5:
        copy.append(copy[place])
    else:
        del copy[place]
    return copy


def mutate_map(packed, rng):
    if rng.random() < 0.25:
        return mutate_bytes(packed, rng)
    return msgpack.packb(mutate_value(msgpack.unpackb(packed), rng))


def with_mac(signed, key):
    mac = hmac.HMAC(key, hashes.SHA256())
    mac.update(signed)
    return signed + mac.finalize()


def outcomes(attempt):
    """How many of the seeded attempts were accepted, and how many refused."""
    counts = Counter()
    tracemalloc.start()
    try:
        for seed in range(ROUNDS):
            try:
                attempt(random.Random(seed))
                counts["accepted"] += 1
            except Error:
                counts["refused"] += 1
            assert tracemalloc.get_traced_memory()[1] < MAX_MEMORY, f"seed {seed}"
    finally:
        tracemalloc.stop()
    return counts


def keys_of(header):
    tables = [OWNER.table_key(id) for id in header.tables]
    return tables, tables[0].key if header.kind == "table" else combine(tables, header.salt)


def read(data):
    stream = io.BytesIO(data)
    header = read_header(stream)
    tables, _ = keys_of(header)
    if header.kind == "table":
        reader = OwnerTableReader(header, tables[0])
    else:
        kind = ResultReader if header.kind == "result" else CheckpointReader
        reader = kind(header, tables)
    reader.feed(stream.read())
    reader.finish()


def refuses_every_change(parse, data):
    def attempt(rng):
        while (mutant := mutate_bytes(data, rng)) == data:
            pass
        parse(mutant)

    parse(data)
    return outcomes(attempt) == {"refused": ROUNDS}


@pytest.mark.parametrize("kind", KINDS)
def test_damaged_files(kind):
    assert refuses_every_change(read, (FOLDER / f"{kind}.sealed").read_bytes())


@pytest.mark.parametrize("part", ["header", "records"])
@pytest.mark.parametrize("kind", KINDS)
def test_authentic_nonsense(kind, part):
    with (FOLDER / f"{kind}.sealed").open("rb") as stream:
        original, records = read_header(stream), []
        reader = RecordReader(original, keys_of(original)[1])
        reader.feed(stream.read(), lambda _, plain: records.append(plain))

    def attempt(rng):
        body, plains = original.raw[16:-32], records.copy()
        if part == "header":
            body = mutate_map(body, rng)
        else:
            index = rng.randrange(len(plains))
            plains[index] = mutate_bytes(plains[index], rng)
        signed = MAGIC + struct.pack("<HI", 1, len(body)) + body
        _, key = keys_of(parse_header(signed + bytes(32)))
        header = parse_header(with_mac(signed, derive(key, b"", "header")))
        cipher, pieces = RecordCipher(header, key), [header.raw]
        for index in range(min(header.records, 8)):
            if (size := header.record_size(index)) > 1 << 16:
                break
            pieces += cipher.seal(index, plains[index % len(plains)][:size].ljust(size, b"\0"))
        read(b"".join(pieces))

    counts = outcomes(attempt)
    assert counts["accepted"]
    assert counts["refused"] or (part == "records" and kind != "table")


@pytest.mark.parametrize("kind", ["table", "result"])
def test_damaged_files_of_format_2(kind):
    assert refuses_every_change(read, (FOLDER.with_name("v2") / f"{kind}.sealed").read_bytes())


@pytest.mark.parametrize(
    ("kind", "part"), [("table", "description"), ("result", "description"), ("result", "records")]
)
def test_authentic_nonsense_of_format_2_opens_or_is_refused(kind, part, tmp_path):
    with (FOLDER.with_name("v2") / f"{kind}.sealed").open("rb") as stream:
        original, records = read_header(stream), []
        _, key = keys_of(original)
        RecordReader(original, key).feed(stream.read(), lambda _, plain: records.append(plain))

    def attempt(rng):
        body, plains = msgpack.unpackb(original.raw[16:-32]), records.copy()
        if part == "description":
            body["description"] = mutate_map(original.description, rng)
        else:
            size = len(plains[index := rng.randrange(len(plains))])
            plains[index] = mutate_bytes(plains[index], rng)[:size].ljust(size, b"\xff")
        cipher = RecordCipher(header := make_header(body, key), key)
        chunks = [chunk for at, plain in enumerate(plains) for chunk in cipher.seal(at, plain)]
        (tmp_path / "file").write_bytes(b"".join([header.raw, *chunks]))
        output = tmp_path / f"out.{rng.choice(['csv', 'parquet', 'npz'])}"
        convert(tmp_path / "file", FOLDER / "owner.key", output, in_order=rng.random() < 0.5)

    # The first Parquet file imports more than the limit on memory allows.
    convert(FOLDER / "table.sealed", FOLDER / "owner.key", tmp_path / "out.parquet")
    assert set(outcomes(attempt)) == {"accepted", "refused"}


def test_grants():
    line, table = b"glovebox-grant/1\n", OWNER.table_key(bytes(32))
    suite = hpke.Suite(hpke.KEM.X25519, hpke.KDF.HKDF_SHA256, hpke.AEAD.AES_256_GCM)
    policy = {"open": False, "reveal_bytes": 8}
    body = msgpack.packb({"id": bytes(16), "table": table.id, "key": table.key, "policy": policy})

    def encrypt(plain):
        return line + suite.encrypt(plain, ENCLAVE.public_key(), info=line)

    assert refuses_every_change(lambda blob: open_grant(blob, ENCLAVE), encrypt(body))
    counts = outcomes(lambda rng: open_grant(encrypt(mutate_map(body, rng)), ENCLAVE))
    assert set(counts) == {"accepted", "refused"}


def test_ledgers():
    data, key = (FOLDER / "owner.key.ledger").read_bytes(), derive(OWNER.secret, b"", "ledger")

    def attempt(rng):
        parse_ledger(with_mac(data[:18] + mutate_map(data[18:-32], rng), key), OWNER)

    assert refuses_every_change(lambda mutant: parse_ledger(mutant, OWNER), data)
    assert set(outcomes(attempt)) == {"accepted", "refused"}
