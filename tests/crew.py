"""Workers for tests, and an enclave that hands them products small enough to be quick."""

import contextlib
import pickle

import numpy as np
from support import ROOT, Served

EAGER = """
import sys
from glovebox.cli.main import main
from glovebox.enclave.planner import sharing
sharing.Product.pays = lambda product, plain: min(product.tile) >= 32
sharing.TILE = 256
main(["serve", *sys.argv[1:]])
"""


class Spy(Served):
    """A real worker process that can record what it is sent, or misbehave."""

    def __init__(self, folder, *flags):
        self.folder = folder
        self.act("honest")
        super().__init__(folder, *flags, command=[ROOT / "tests" / "shares" / "spy.py"])

    def act(self, mode):
        (self.folder / "next").write_text(mode)
        (self.folder / "next").replace(self.folder / "mode")

    def seen(self):
        """The requests that it has recorded since the last call."""
        found, path = [], self.folder / "requests"
        with contextlib.suppress(FileNotFoundError, EOFError), path.open("rb") as file:
            path.unlink()
            while True:
                found.append(pickle.load(file))
        return found


def serving(addresses, *flags, patch=""):
    named = [word for address in addresses for word in ("--worker", address)]
    return Served(*named, *flags, command=("-c", patch + EAGER))


def keys(workers):
    return [worker.fingerprint for worker in workers]


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def error(found, exact):
    return np.linalg.norm(found - exact) / np.linalg.norm(exact)
