"""Uses the op of docs/adding-an-op.md. Run as a script, with a folder, where `cube` exists."""

import sys
from pathlib import Path

import numpy as np
from privately import Sums
from streamed import MEMORY, Cramped, X

import glovebox as gb
from glovebox.core.secret import node_of
from glovebox.primitives.elementwise import cube


def streams(server):
    assert X.nbytes > MEMORY
    with server.connect() as box:
        x = server.load(box, open=True)["x"]
        assert node_of(x).streamed
        found = box.decrypt(gb.sum(cube(x), 0))
    np.testing.assert_allclose(found, np.sum(X.astype(float) ** 3, 0), 1e-5)


def trains_privately(server):
    """Gradient descent on y = (w * x) ** 3. Each step is a private run on a grant's budget."""
    x = np.random.default_rng(0).uniform(-1, 1, 20_000).astype("f4")
    weight, columns = np.float32(0.5), {"x": x, "y": (0.8 * x) ** 3}

    def gradient(x, y):
        w = box.encrypt(weight)
        return [gb.grad(gb.sum(gb.square(cube(w * x) - y)), w)]

    with server.connect() as box:
        # The core was built without the opcode, so only the NumPy kernel is there.
        table = server.owner.lend(columns, box, server, epsilon=5, delta=1e-4, allow_timing=True)
        for _ in range(8):
            (total,) = Sums(
                box, [table["x"], table["y"]], gradient, gb.Privacy(0.5, 1e-5, 1)
            ).step()
            weight = np.float32(weight - total / len(x))
    assert abs(weight - 0.8) < 0.02, weight


if __name__ == "__main__":
    with Cramped(Path(sys.argv[1])) as server:
        streams(server)
        trains_privately(server)
