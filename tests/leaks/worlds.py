"""Two served enclaves, and sealed tables that differ between them in all that is secret."""

import contextlib
import os
import select
import socket
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
import pyarrow as pa
from crew import Spy
from kernel_cases import ordinary, wild
from leaks.sight import Line
from support import Served

from glovebox.core.types import INT32, TensorType, named_dtype
from glovebox.owner.ids import encode_ids, id_column
from glovebox.sealed.grant import Policy
from glovebox.sealed.header import Column, Header
from glovebox.sealed.keys import TableKey
from glovebox.sealed.owner_table import OwnerTableWriter
from glovebox.sealed.table import UNSEEN
from glovebox.wire import codec

MEMORY = 8 << 20
TOKEN = "the-token-of-both-worlds"
HELLO = {"protocol": codec.PROTOCOL, "token": TOKEN}
_LETTERS = ["a", "Z", "0", " ", "é", "語", "\U0001f9e4"]


class World(Served):
    """Nothing that the host sees may follow the heap, so its layout and its sweeps differ too."""

    def __init__(self, number, workers, fault=""):
        self.number, self.workers = number, workers
        setup = f"import gc; gc.{['disable()', 'set_threshold(50, 2, 5)'][number]}\n{fault}"
        addresses = [*(worker.address for worker in workers), workers.nobody]
        flags = [word for address in addresses for word in ("--worker", address)]
        command = ["-u", Path(__file__).with_name("world_server.py"), setup]
        with mock.patch.dict(os.environ, PYTHONHASHSEED=str(1 + number), GLOVEBOX_TOKEN=TOKEN):
            super().__init__("--memory", str(MEMORY), *flags, command=command)
        self._pipes = [self.process.stdout.fileno(), self.process.stderr.fileno()]
        with contextlib.closing(Line(self.address)) as line:
            line.send(*codec.encode(HELLO))
            self.grant_key = line.receive()["grant_key"]

    def printed(self):
        """Its output since the last call."""
        return [os.read(pipe, 1 << 20) for pipe in select.select(self._pipes, [], [], 0)[0]]


class Crew(list):
    """Workers, and the address of one that is down."""

    nobody: str


@contextlib.contextmanager
def three_workers(folder):
    """They are the host's, so both worlds use the same ones, and the host sees all they get."""
    with contextlib.ExitStack() as stack:
        for name in "abc":
            (folder / name).mkdir()
        crew = Crew(stack.enter_context(Spy(folder / name)) for name in "abc")
        for worker in crew:
            worker.act("record")
        deaf = stack.enter_context(socket.socket())
        deaf.bind(("127.0.0.1", 0))
        crew.nobody = f"127.0.0.1:{deaf.getsockname()[1]}"
        yield crew


class Table(NamedTuple):
    key: TableKey
    header: Header
    file: bytes
    policy: Policy
    is_hosts: bool
    persons: np.ndarray  # Whose each row is. Only a grant that protects persons brings this.


def draw_tables(dice, seed, world):
    """`dice` decides what is public, and so rolls the same in both worlds."""
    shared, secret = (np.random.default_rng([seed, n]) for n in (2, world.number))
    allowed = dice.choice([0, 2, 3, 3])
    workers = tuple(sorted(worker.fingerprint for worker in world.workers[:allowed]))
    owners = [
        Policy(workers=workers),
        Policy(),
        Policy(epsilon=1.0, delta=1e-5, workers=workers),
        Policy(epsilon=1.0, delta=1e-5),
        Policy(epsilon=1.0, delta=1e-5, person="c0", max_rows=dice.choice([1, 3])),
        Policy(reveal_bytes=dice.choice([1, 8, 100]), workers=workers),
        Policy(reveal_bytes=8, epsilon=0.5, delta=1e-5),
        Policy(open=True, workers=workers),
    ]
    tables = []
    for policy in [
        dice.choices(owners[:5], [3, 1, 3, 1, 2])[0],
        *dice.sample(owners, dice.randint(0, 2)),
    ]:
        # An open grant gives the cells and the names away, but not the key.
        key = TableKey(dice.randbytes(32), bytes([1 + 200 * world.number]) + secret.bytes(31))
        tables.append(_seal(dice, key, shared if policy.open else secret, policy, False))
    for _ in range(dice.choice([0, 1, 1, 2])):
        # A key in the middle sorts before the owner's in one world, and after it in the other.
        id = dice.choice([dice.randbytes(32), *(table.key.id for table in tables)])
        key = TableKey(id, dice.choice([b"\x80", b"\x80", b"\0"]) + dice.randbytes(31))
        malformed = dice.choice([Policy(open=True, reveal_bytes=1), Policy(workers=("x",))])
        policy = dice.choice([*owners, *[owners[-1]] * 6, malformed])
        tables.append(_seal(dice, key, shared, policy, True))
    return tables


def _seal(dice, key, cells, policy, is_hosts):
    rows = dice.choice([1, 2, 7, 16, 33, 100])
    columns = [_column(dice, f"c{place}") for place in range(dice.randint(1, 4))]
    named = [c.category_names or (c.categories and _names(cells, c.categories)) for c in columns]
    block_size, like = dice.choice([4 * rows, 40 * rows, 1 << 18]), [dice.randbytes(8)]
    writer = OwnerTableWriter(key, columns, rows, named, block_size, dice.choice([[], like]))
    arrays = [_cells(cells, column, rows) for column in columns]
    statistics = cells.choice([0, 5e-324, 0.3, 1, 1e300], (len(columns), 2))
    with contextlib.ExitStack() as stack:
        if is_hosts and dice.random() < 0.15:  # No such statistic, boolean or category.
            statistics[0] = dice.choice([np.nan, 0, 0])
            for array in arrays:
                codec.raw(array)[0] = 99
            stack.enter_context(mock.patch("glovebox.sealed.table.encode_array", codec.raw))
        pieces = [*writer.start(), *writer.write(arrays), *writer.finish(statistics)]
    persons = _persons(cells, rows, policy.max_rows)
    if is_hosts and dice.random() < 0.5:  # No such person, or not one for each row.
        persons = wild(TensorType((dice.choice([rows, rows - 1]),), INT32), cells)
    return Table(key, writer.header, b"".join(pieces), policy, is_hosts, persons)


def _persons(random, rows, most):
    """Up to `most` rows for each person, and any number of rows that are left out."""
    numbers = random.permutation(rows) // random.integers(1, most + 1)
    return np.where(random.random(rows) < random.choice([0, 0.3, 1]), -1, numbers).astype(INT32)


def with_many_names(table, seed):
    """The header and the file of another table under the same key, with over 2 MiB of names."""
    count, random = 70_000, np.random.default_rng(seed)
    column = Column("c0", "category", "int32", (), count)
    names = [f"{code}{_LETTERS[seed] * (1 + 9 * seed)}" for code in range(count)]
    writer = OwnerTableWriter(table.key, [column], 3, [names])
    pieces = [*writer.start(), *writer.write([_cells(random, column, 3)])]
    return writer.header, b"".join([*pieces, *writer.finish(np.zeros((1, 2)))])


def _column(dice, name):
    dtype = dice.choice(["category", "bool", "int32", "int64", "float32", "float32", "float64"])
    if dice.random() < 0.2:
        return dice.choice(
            [
                id_column(name, 16),
                Column(name, "number", "float64", temporal="date", range=(0, 1e9), declared=True),
                Column(name, "category", "int32", (), 2, ("low", "high"), declared=True),
            ]
        )
    if dtype == "category":
        return Column(name, "category", "int32", (), dice.choice([1, 3, 20]))
    return Column(name, "number", dtype, dice.choice([(), (), (3,), (4, 4), (40,)]))


def _names(random, count):
    letter, lengths = random.choice(_LETTERS), random.integers(0, random.integers(1, 12), count)
    return tuple(f"{code:02}{letter * length}" for code, length in enumerate(lengths.tolist()))


def _cells(random, column, rows):
    type = TensorType((rows, *column.shape), named_dtype(column.dtype))
    if column.kind == "id":
        texts = np.array(["", *_names(random, 5)])[random.integers(0, 6, rows)]
        return encode_ids(pa.array(texts), column)
    if column.categories:
        return random.integers(UNSEEN, random.integers(column.categories) + 1, rows, np.int32)
    match random.integers(6):
        case 0:
            return ordinary(type, random)
        case 1:
            return np.sort(ordinary(type, random), 0)
        case 2:
            return np.zeros(*type)
        case 3:
            return np.full(type.shape, wild(type, random).flat[0])
    odd = random.random(type.shape) < random.choice([0.05, 1])
    return np.where(odd, wild(type, random), ordinary(type, random))
