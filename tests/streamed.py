"""A table that is larger than the enclave that serves it."""

import numpy as np
from support import Owner, Served

MEMORY = 4 << 20
ROWS, WIDTH, CLASSES = 24_000, 48, 4


def sorted_by_label():
    random = np.random.default_rng(0)
    label = np.sort(random.integers(0, CLASSES, ROWS))
    x = random.normal(size=(ROWS, WIDTH)) + 0.3 * random.normal(size=(CLASSES, WIDTH))[label]
    return {
        "x": x.astype(np.float32),
        "label": label,
        "row": np.arange(ROWS),
        "town": np.array([f"town {n:03}" for n in range(100)])[random.integers(0, 100, ROWS)],
        "flag": random.random(ROWS) < 0.5,
    }


COLUMNS = sorted_by_label()
X, LABEL = COLUMNS["x"], COLUMNS["label"]
TOWN = np.unique(COLUMNS["town"], return_inverse=True)[1]


class Cramped(Served):
    """The enclave, with the table's owner and its sealed file."""

    def __init__(self, folder):
        super().__init__("--memory", str(MEMORY))
        self.owner = Owner(folder)
        self.sealed = self.owner.seal(COLUMNS)
        assert self.sealed.stat().st_size > MEMORY

    def load(self, box, sealed=None, **policy):
        sealed = sealed or self.sealed
        return box.load(sealed, grant=self.owner.grant(sealed, self, **policy))

    def exported(self, box, **values):
        box.export(values, path := self.owner.path())
        return self.owner.open(path)


def split_rows(fraction, seed):
    order = np.random.RandomState(seed).permutation(ROWS)
    return np.split(order, [round(ROWS * fraction)])
