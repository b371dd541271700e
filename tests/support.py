"""The other parties of a test: an owner with a key, and an enclave run from the command line."""

import itertools
import runpy
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

import glovebox as gb
from glovebox.client.session import Handle
from glovebox.core.secret import node_of
from glovebox.wire.codec import NoRoomError

ROOT = Path(__file__).parents[1]


def run_script(path):
    """Its global names. A Path as its `__file__` would break `inspect`, and so `import torch`."""
    return runpy.run_path(str(path))


class Served:
    def __init__(self, *flags, command=("-m", "glovebox", "serve")):
        self.process = subprocess.Popen(
            [sys.executable, *command, *flags], stdout=subprocess.PIPE, stderr=subprocess.PIPE
        )
        self.first_line = self.process.stdout.readline().decode()
        assert self.first_line, self.process.stderr.read().decode()
        _, _, self.address, _, self.fingerprint = self.first_line.split()

    def connect(self, **options):
        return gb.Enclave.connect(self.address, trust_key=self.fingerprint, **options)

    def stop(self):
        """Everything else that the server printed."""
        self.process.kill()
        return b"".join(self.process.communicate())

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        if self.process.returncode is None:
            self.stop()


class Owner:
    def __init__(self, folder):
        folder.mkdir(exist_ok=True)
        self._names = (folder / f"file{number}" for number in itertools.count())
        self.key = self.path()
        gb.owner.keygen(self.key)

    def path(self):
        return next(self._names)

    def seal(self, columns, **options):
        gb.owner.seal(columns, self.key, path := self.path(), **options)
        return path

    def grant(self, sealed, served, **policy):
        where = {"enclave": served.address, "trust_key": served.fingerprint}
        gb.owner.grant(sealed, self.key, path := self.path(), **where, **policy)
        return path

    def lend(self, columns, box, served=None, **policy):
        """Seal a table and load it: by key, or under a grant for `served`."""
        sealed = self.seal(columns)
        if served is None:
            return box.load(sealed, key=self.key)
        return box.load(sealed, grant=self.grant(sealed, served, **policy))

    def open(self, path):
        return gb.owner.open(path, self.key)


def statistics_of(table):
    """The means and deviations that were sealed with a table."""
    return next(iter(table._facts.values())).scale.statistics


def source_of(table):
    return node_of(statistics_of(table)).op.source


def people(rows=40, seed=0):
    random = np.random.default_rng(seed)
    return {
        "age": random.integers(18, 90, rows),
        "hours": random.normal(40, 10, rows),
        "job": np.resize(["nurse", "clerk", "welder"], rows)[random.permutation(rows)],
        "rich": random.integers(0, 2, rows),
    }


def eventually(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
    return condition()


def fill(box):
    """Handles that hold all the memory that `box` can have, to within a few thousand bytes."""
    held, size, connection = [], box._session.sizes.limit // 2, box._session.connection
    while size:
        handle = Handle(box._session)
        spool = {"types": [("bool", [size])], "rows": 1, "block_size": 1}
        try:  # Straight to the connection, which does not wait. A spool keeps room for a row.
            connection.request({"type": "spool", "id": handle.id, **spool})
            held.append(handle)
        except NoRoomError:
            size //= 2
    return held


def record_requests(box, monkeypatch):
    """A list that gains each request that `box` sends from now on."""
    requests, connection = [], box._session.connection
    send = connection.request
    monkeypatch.setattr(connection, "request", lambda m: requests.append(m) or send(m))
    return requests
