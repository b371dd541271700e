"""Large products in the enclave, and handed to workers on the same machine. Needs Linux."""

import contextlib
import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from timing import machine

import glovebox as gb

HEADLINE = (1024, 4096, 4096)
# Around the break-even. These leave even where the planner would keep them.
SMALLER = [(1024, 512, 512), (1024, 1024, 1024), (2048, 2048, 2048), (32, 4096, 4096)]
EAGER = """
import sys
from glovebox.cli.main import main
from glovebox.enclave.planner.sharing import Product
Product.pays = lambda *_: True
main(sys.argv[1:])
"""


class Server(NamedTuple):
    pid: int
    address: str
    key: str

    def processor_time(self) -> float:
        """Seconds in all its threads, the kernel's part included. This is clock_getcpuclockid."""
        return time.clock_gettime(~self.pid << 3 | 2)


@contextlib.contextmanager
def started(*arguments: str, **environment: str) -> Iterator[Server]:
    command, pipe = [sys.executable, *arguments], subprocess.PIPE
    with subprocess.Popen(command, stdout=pipe, text=True, env=os.environ | environment) as process:
        try:
            assert process.stdout
            _, _, address, _, key = process.stdout.readline().split()
            yield Server(process.pid, address, key)
        finally:
            process.kill()


class Side:
    """An enclave, and an owner who lends it matrices and names these workers."""

    def __init__(self, server: Server, workers: list[Server], folder: Path) -> None:
        self.server, self._keys = server, [worker.key for worker in workers]
        self.box = gb.Enclave.connect(server.address, trust_key=server.key)
        self._paths = (folder / f"{server.pid}-{n}" for n in itertools.count())
        gb.owner.keygen(key := next(self._paths))
        self._key = key

    def lend(self, values: Any) -> gb.Secret:
        sealed, grant = next(self._paths), next(self._paths)
        gb.owner.seal({"x": values}, self._key, sealed)
        where = {"enclave": self.server.address, "trust_key": self.server.key}
        # The bytes are for checking results. The kernels are the default grant's.
        gb.owner.grant(sealed, self._key, grant, **where, reveal_bytes=2**40, workers=self._keys)
        return self.box.compute(self.box.load(sealed, grant=grant)["x"])

    def timed(self, call: Callable[[], object]) -> tuple[float, float]:
        """The enclave's processor time, and the wall time."""
        used, start = self.server.processor_time(), time.perf_counter()
        call()
        wall = time.perf_counter() - start
        time.sleep(0.05)  # Threads that spin before they sleep count too.
        return self.server.processor_time() - used, wall


def error(found: Any, exact: Any) -> float:
    return float(np.linalg.norm(found - exact) / np.linalg.norm(exact))


def products(home: Side, away: Side, shape: tuple[int, int, int], rounds: int) -> None:
    (m, k, n), random = shape, np.random.default_rng(0)
    x, w = (random.standard_normal(size, np.float32) for size in [(m, k), (k, n)])
    rows, plain, secret = away.lend(x), away.box.encrypt(w), away.lend(w)
    own, fresh = (home.lend(x), home.box.encrypt(w)), itertools.count(2)
    sides: dict[str, tuple[Side, Callable[[], tuple[gb.Secret, Any]]]] = {
        "in the enclave": (home, lambda: own),
        "2 workers": (away, lambda: (rows, plain)),
        "3 workers": (away, lambda: (rows, secret)),
    }
    if shape == HEADLINE:
        sides["2 workers, new weight"] = away, lambda: (rows, away.box.encrypt(w * next(fresh)))
        sides["2 workers, same NumPy weight again"] = away, lambda: (rows, w)
    times: dict[str, list[tuple[float, float]]] = {name: [] for name in sides}
    errors, exact = {}, x.astype(float) @ w
    for _ in range(rounds + 1):
        for name, (side, operands) in sides.items():
            (a, b), kept = operands(), []
            times[name].append(side.timed(lambda: kept.append(side.box.compute(a @ b))))  # noqa: B023
            if name not in errors and "new" not in name:
                errors[name] = f"{error(side.box.decrypt(kept[0]), exact):.1e}"
    medians = {
        name: [statistics.median(column) for column in zip(*found[1:], strict=True)]
        for name, found in times.items()
    }
    for name, (used, wall) in medians.items():
        ratio = used / medians["in the enclave"][0]
        print(
            f"| [{m}, {k}] x [{k}, {n}] | {name} | {1000 * used:,.0f} | {ratio:.2f} "
            f"| {1000 * wall:,.0f} | {errors.get(name, '')} |",
            flush=True,
        )


def models(home: Side, away: Side) -> None:
    """Two hidden layers of 2,048, and one step of SGD on 2,048 rows."""
    import keras

    random = np.random.default_rng(0)
    x, y = (random.standard_normal((2048, width), np.float32) for width in (2048, 1))
    print("\n| Activation | Predictions | Weights after a step | That step's change |")
    print("|---|---|---|---|")
    for activation in ("tanh", "relu"):
        found = []
        for side in (home, away):
            keras.utils.set_random_seed(0)
            hidden = [keras.layers.Dense(2048, activation) for _ in range(2)]
            model = keras.Sequential([keras.Input([2048]), *hidden, keras.layers.Dense(1)])
            model.compile(keras.optimizers.SGD(0.1), "mse")
            net, rows, before = (
                gb.keras.SecretModel(model, side.box),
                side.lend(x),
                model.get_weights(),
            )
            predicted = side.box.decrypt(net.predict(rows, batch_size=2048, verbose=0))
            net.fit(rows, y, batch_size=2048, shuffle=False, verbose=0)
            after = net.to_keras().get_weights()[:4:2]
            found.append([[predicted], after, list(map(np.subtract, after, before[:4:2]))])
        worst = [max(map(error, shared, local)) for local, shared in zip(*found, strict=True)]
        print(f"| {activation} | " + " | ".join(f"{value:.1e}" for value in worst) + " |")


def run(rounds: int) -> None:
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        threads = str(max(1, (os.cpu_count() or 1) // 3))
        workers = [
            stack.enter_context(started("-m", "glovebox", "worker", OPENBLAS_NUM_THREADS=threads))
            for _ in range(3)
        ]
        flags = [word for worker in workers for word in ("--worker", worker.address)]
        home, away, eager = (
            Side(stack.enter_context(started(*command)), workers, folder)
            for command in (
                ["-m", "glovebox", "serve"],
                ["-m", "glovebox", "serve", *flags],
                ["-c", EAGER, "serve", *flags],
            )
        )
        print("| Product | Where | Enclave's CPU, ms | Of local | Wall, ms | Relative error |")
        print("|---|---|---|---|---|---|")
        products(home, away, HEADLINE, rounds)
        for shape in SMALLER:
            products(home, eager, shape, rounds)
        models(home, away)


if __name__ == "__main__":
    print(machine())
    run(int(sys.argv[1]) if sys.argv[1:] else 5)
