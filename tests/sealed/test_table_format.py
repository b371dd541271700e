import io
import random
import struct
from itertools import accumulate, pairwise

import msgpack
import numpy as np
import pytest
from whole_files import seal_arrays

from glovebox.errors import IntegrityError, UnsupportedError
from glovebox.sealed.files import read_header
from glovebox.sealed.header import PREAMBLE_SIZE, Column, header_size, make_header, parse_header
from glovebox.sealed.keys import TableKey
from glovebox.sealed.owner_key import OwnerKey
from glovebox.sealed.owner_table import OwnerTableReader, OwnerTableWriter
from glovebox.sealed.records import RecordCipher
from glovebox.sealed.table import TableWriter

OWNER = OwnerKey.generate()
COLUMNS = (
    Column("flag", "number", "bool"),
    Column("pixels", "number", "float64", (2, 3)),
    Column("job", "category", "int32", (), 3),
)
NAMES = (None, None, ("", "baker", "zoë"))
STATISTICS = np.array([[0.5, 0.5], [-1.0, 2.0], [0.0, 0.0]])


def make_rows(rows):
    rng = np.random.default_rng(0)
    codes = rng.integers(-1, 3, rows, dtype=np.int32)
    return [rng.random(rows) < 0.5, rng.normal(size=(rows, 2, 3)), codes]


def seal(key, rows=20_000, batch=7_001, names=NAMES):
    """The header, then each chunk."""
    arrays = make_rows(rows)
    writer = OwnerTableWriter(key, COLUMNS, rows, names)
    pieces = list(writer.start())
    for start in range(0, rows, batch):
        pieces += writer.write([array[start : start + batch] for array in arrays])
    return [*pieces, *writer.finish(STATISTICS)]


def read(data, key, step=1 << 30):
    stream = io.BytesIO(data)
    reader = OwnerTableReader(read_header(stream), key)
    blocks = []
    while piece := stream.read(step):
        blocks += reader.feed(memoryview(piece))
    reader.finish()
    return reader, [np.concatenate(parts) for parts in zip(*blocks, strict=True)]


@pytest.fixture
def key():
    return OWNER.new_table_key()


@pytest.mark.parametrize(("rows", "step"), [(1, 1), (4946, 999), (4947, 1 << 30), (20_000, 70_001)])
def test_round_trip_in_pieces_of_any_size(key, rows, step):
    reader, arrays = read(b"".join(seal(key, rows)), key, step)
    for found, expected in zip(arrays, make_rows(rows), strict=True):
        np.testing.assert_array_equal(found, expected, strict=True)
    assert reader.category_names == NAMES
    np.testing.assert_array_equal(reader.statistics, STATISTICS)


def test_a_row_may_span_chunks(key):
    row = np.arange(600_000, dtype=np.int32).reshape(1, -1)
    writer = OwnerTableWriter(key, [Column("x", "number", "int32", (600_000,))], 1, (None,))
    data = b"".join([*writer.start(), *writer.write([row]), *writer.finish(np.zeros((1, 2)))])
    np.testing.assert_array_equal(read(data, key)[1][0], row)


def test_any_block_can_be_found_from_the_header_and_opened_alone(key):
    data = b"".join(seal(key))
    header = read_header(io.BytesIO(data))
    cipher = RecordCipher(header, key.key)
    sizes = map(cipher.sealed_size, range(header.records))
    spans = list(pairwise(accumulate(sizes, initial=len(header.raw))))
    assert spans[-1][1] == len(data)
    flags = np.frombuffer(cipher.open(3, data[slice(*spans[3])]), bool, header.block_rows)
    expected = make_rows(20_000)[0][2 * header.block_rows : 3 * header.block_rows]
    np.testing.assert_array_equal(flags, expected)


def test_size_does_not_tell_the_lengths_of_ordinary_names():
    short, long = ("a", "b", "c"), ("a" * 1000, "b" * 1000, "c" * 1000)
    files = [seal(OWNER.new_table_key(), 5, names=(None, None, n)) for n in (short, long)]
    assert [len(piece) for piece in files[0]] == [len(piece) for piece in files[1]]


def flip(data, at):
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


TAMPERING = {
    "flipped names": lambda p, _: [p[0], flip(p[1], 9), *p[2:]],
    "flipped rows": lambda p, _: [*p[:3], flip(p[3], 9), *p[4:]],
    "flipped last tag": lambda p, _: [*p[:-1], flip(p[-1], len(p[-1]) - 1)],
    "cut to the header": lambda p, _: p[:1],
    "cut within the header": lambda p, _: [p[0][:-1]],
    "cut at a chunk": lambda p, _: p[:-1],
    "cut by a byte": lambda p, _: [*p[:-1], p[-1][:-1]],
    "dropped": lambda p, _: [*p[:2], *p[3:]],
    "reordered": lambda p, _: [*p[:2], p[3], p[2], *p[4:]],
    "repeated": lambda p, _: [*p[:3], p[2], *p[4:]],
    "appended chunk": lambda p, _: [*p, p[-1]],
    "appended byte": lambda p, _: [*p, b"\0"],
    "spliced chunk": lambda p, other: [*p[:2], other[2], *p[3:]],
    "spliced header": lambda p, other: [other[0], *p[1:]],
    "renamed column": lambda p, _: [p[0].replace(b"job", b"age"), *p[1:]],
}


@pytest.mark.parametrize("change", TAMPERING)
def test_tampering_is_refused(key, change):
    pieces = TAMPERING[change](seal(key), seal(OWNER.new_table_key()))
    with pytest.raises(IntegrityError):
        read(b"".join(pieces), key)


def test_chunks_are_bound_to_their_header_even_under_one_key(key):
    first, second = seal(key, 20_000), seal(key, 20_001)
    with pytest.raises(IntegrityError):
        read(b"".join([first[0], second[1], *first[2:]]), key)


def test_every_byte_of_the_header_is_protected(key):
    header, *rest = seal(key, 3)
    for at in set(range(len(header))) - {10, 11}:  # these make the version a later one
        with pytest.raises(IntegrityError):
            read(flip(header, at) + b"".join(rest), key)


def test_a_later_version_asks_for_an_upgrade(key):
    with pytest.raises(UnsupportedError, match="Upgrade"):
        header_size(flip(seal(key, 3)[0], 11)[:PREAMBLE_SIZE])


def test_wrong_keys_are_refused(key):
    header = parse_header(seal(key, 3)[0])
    for wrong in (OwnerKey.generate().table_key(key.id), OWNER.new_table_key()):
        with pytest.raises(IntegrityError, match="key"):
            OwnerTableReader(header, wrong)


def test_a_result_does_not_pass_for_a_table(key):
    with pytest.raises(IntegrityError, match="not a table"):
        read(b"".join(seal_arrays("result", {"x": np.ones(3)}, [key])), key)


def test_a_failed_reader_stays_failed(key):
    header, *chunks = seal(key, 3)
    reader = OwnerTableReader(parse_header(header), key)
    with pytest.raises(IntegrityError, match="altered"):
        reader.feed(flip(chunks[0], 0))
    with pytest.raises(IntegrityError, match="already failed"):
        reader.feed(b"".join(chunks))
    with pytest.raises(IntegrityError, match="already failed"):
        reader.finish()


def test_keys_stay_out_of_repr():
    assert "SECRET" not in repr(TableKey(bytes(32), b"SECRET!!" * 4)) + repr(OwnerKey(b"SECRET"))


def body(key, column=None, **changes):
    blank = {"shape": [], "categories": None, "category_names": None}
    columns = [
        {**blank, "name": "b", "kind": "number", "dtype": "bool", **(column or {})},
        {**blank, "name": "c", "kind": "category", "dtype": "int32", "categories": 2},
    ]
    sizes = {"rows": 1, "block_rows": 1, "names_size": 64}
    return {"kind": "table", "tables": [key.id], "columns": columns, **sizes, **changes}


def forge(key, names=(1, 1, b"ab"), block=(1, 0), statistics=(0, 0, 0, 0)):
    header = make_header(body(key), key.key)
    cipher = RecordCipher(header, key.key)
    records = [
        struct.pack("<II56s", *names),
        struct.pack("<Bi", *block),
        struct.pack("<4d", *statistics),
    ]
    return header.raw + b"".join(c for i, r in enumerate(records) for c in cipher.seal(i, r))


@pytest.mark.parametrize(
    "content",
    [
        {"block": (2, 0)},
        {"block": (1, 2)},
        {"block": (1, -2)},
        {"names": (1, 2**32 - 1, b"ab")},
        {"names": (1, 1, b"ba")},
        {"names": (1, 1, b"aa")},
        {"names": (1, 1, b"a\xff")},
        {"names": (1, 1, b"abc")},
        {"statistics": (np.nan, 0, 0, 0)},
        {"statistics": (0, 0, -np.inf, 0)},
        {"statistics": (0, -1, 0, 0)},
        {"statistics": (0, 0, 0, -5e-324)},
    ],
    ids=str,
)
def test_authentic_but_invalid_content_is_refused(key, content):
    assert read(forge(key), key)[0].category_names == (None, ("a", "b"))
    with pytest.raises(IntegrityError, match="forged"):
        read(forge(OWNER.table_key(key.id), **content), key)


@pytest.mark.parametrize(
    "changes",
    [
        {"rows": 0},
        {"rows": True},
        {"rows": 2**63},
        {"block_rows": 0},
        {"block_rows": 2**40},
        {"names_size": 8},
        {"tables": []},
        {"tables": [bytes(32)] * 2},
        {"columns": []},
        {"extra": 1},
        {"column": {"name": "c"}},
        {"column": {"dtype": "object"}},
        {"column": {"shape": [0]}},
        {"column": {"shape": [2**40, 2**40]}},
        {"column": {"shape": [1] * 100}},
        {"column": {"categories": 2}},
    ],
    ids=str,
)
def test_invalid_headers_are_refused(key, changes):
    with pytest.raises(IntegrityError):
        make_header(body(key, **changes), key.key)


def frame(packed):
    return b"GLOVEBOX\0\n" + struct.pack("<HI", 1, len(packed)) + packed + bytes(32)


@pytest.mark.parametrize(
    "packed",
    [b"\x91" * 100_000, b"\xdd\x00\x01\x00\x00" * 20_000, b"\x82\xa1a\x01\xa1a\x01", b"\x80\x80"],
    ids=["deep", "long", "repeated key", "trailing"],
)
def test_hostile_encodings_are_refused(packed):
    with pytest.raises(IntegrityError):
        parse_header(frame(packed))


def test_mutated_headers_parse_or_are_refused(key):
    rng, packed, refused = random.Random(0), msgpack.packb(body(key)), 0
    for _ in range(3000):
        mutant = bytearray(packed)
        mutant[rng.randrange(len(mutant))] = rng.randrange(256)
        try:
            parse_header(frame(bytes(mutant)))
        except IntegrityError:
            refused += 1
    assert refused > 2000


def test_the_enclaves_writer_agrees_with_the_owners():
    key, columns = TableKey.generate(), [Column("x", "number", "float32", (2,))]
    x, statistics = np.arange(20, dtype=np.float32).reshape(10, 2), np.array([[9.5, 2.0]])
    owners_writer = OwnerTableWriter(key, columns, 10, (None,), 32)
    description = owners_writer.header.description
    writers = TableWriter(key, columns, 10, 32, bytes(4096), description=description), owners_writer
    enclaves, owners = (b"".join([*w.start(), *w.write([x])]) for w in writers)
    assert enclaves == owners
    last = b"".join(writers[1].finish(statistics))
    reader, blocks = OwnerTableReader(header := writers[0].header, key), []
    reader.visit(enclaves[len(header.raw) :] + last, blocks.extend)
    reader.finish()
    assert [len(block) for block in blocks] == [4, 4, 2]
    np.testing.assert_array_equal(np.concatenate(blocks), x)
    np.testing.assert_array_equal(reader.statistics, statistics)


def test_generated_table_keys_have_nothing_in_common():
    first, second = TableKey.generate(), TableKey.generate()
    assert len({first.id, first.key, second.id, second.key}) == 4


@pytest.mark.parametrize("cuts", [[], [1], [3, 4, 30], [12, 24], [49]])
def test_the_file_does_not_depend_on_how_rows_are_batched(cuts):
    random = np.random.default_rng(0)
    arrays = [random.random(50) < 0.5, random.random((50, 2)), np.arange(50, dtype=np.int32)]
    columns = [Column(str(i), "number", a.dtype.name, a.shape[1:]) for i, a in enumerate(arrays)]
    key = TableKey.generate()

    def sealed(cuts):
        writer = OwnerTableWriter(key, columns, 50, [None] * 3, block_size=4 * 21)
        batches = zip(*(np.split(array, cuts) for array in arrays), strict=True)
        pieces = [*writer.start(), *(piece for batch in batches for piece in writer.write(batch))]
        return b"".join([*pieces, *writer.finish(np.zeros((3, 2)))])

    assert sealed(cuts) == sealed(range(1, 50))
