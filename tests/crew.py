"""Workers for tests, and an enclave that hands them products small enough to be quick."""

import contextlib
import pickle

import numpy as np
from support import ROOT, Served

from glovebox.enclave.shares import arithmetic, outliers, passes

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


def whole(split):
    shares = split.whole()
    return sum(shares.expand(i) for i in range(len(shares.parts)))


def rounded_product(a, b, parts=2, order="C"):
    """One tile as the enclave makes it, with the workers' part done here."""
    a, b = map(arithmetic.in_order, (a, b))
    right, scales = arithmetic.split_right(b, *([1] if parts == 2 else [3, a]))
    left, bounds, kept = arithmetic.split_left(a, scales, parts)
    right = whole(right)
    exact = (whole(left).astype(float) @ right).astype(np.int64)
    assert np.abs(exact).max() < 2**31
    out, answer = np.empty(exact.shape, np.float32, order), exact.astype(np.int32, order)
    local = outliers.product(a, b, kept, passes.is_transposed(out))
    found = arithmetic.combine([answer], bounds, scales, local, False, out)
    assert np.array_equal(found, left.checksums)
    return out
