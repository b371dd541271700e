"""Steps of Keras models on a sealed table, beside plain Keras's on the same rows."""

import functools
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf
from grants import grant
from models import WORKLOADS
from timing import in_turn

import glovebox as gb
from glovebox.frame.table import Table


class Case(NamedTuple):
    model: str
    optimizer: str | None  # None for predict.
    batch: int
    steps: int
    target: float | None

    @property
    def name(self) -> str:
        return f"{self.model}, {self.optimizer or 'predict'}, batch {self.batch}"


CASES = [
    Case("DeepCrossing", "SGD", 32, 150, 0.7),
    Case("DeepCrossing", "Adam", 32, 150, 0.7),
    Case("DeepCrossing", "SGD", 512, 30, 1.0),
    Case("DeepCrossing", "Adam", 512, 30, 1.0),
    Case("DeepCrossing", None, 512, 60, 1.0),
    Case("CNN", "Adam", 128, 30, 1.0),
    Case("LSTM", "Adam", 32, 40, 1.0),
    Case("Transformer", "Adam", 32, 30, 1.0),
    Case("Large embedding", "SGD", 512, 20, None),
]


def sealed_tables(box: gb.Enclave, columns: dict[str, np.ndarray]) -> list[Table]:
    """Under the default grant, and under an open one."""
    with tempfile.TemporaryDirectory() as folder:
        key, sealed = Path(folder, "owner.key"), Path(folder, "table.sealed")
        gb.owner.keygen(key)
        gb.owner.seal(columns, key, sealed)
        return [box.load(sealed, grant=grant(box, sealed, key)), box.load(sealed, key=key)]


def compiled(case: Case, xla: bool = False) -> keras.Model:
    keras.utils.set_random_seed(0)
    model = WORKLOADS[case.model].build()
    model.compile(case.optimizer or "SGD", WORKLOADS[case.model].loss, jit_compile=xla)
    return model


def products_alone(case: Case) -> Callable[[], None]:
    """The three products of each dense layer, by NumPy's BLAS."""
    random, products = np.random.default_rng(0), []
    for layer in compiled(case).layers:
        if isinstance(layer, keras.layers.Dense):
            w = layer.kernel.numpy()
            x, g = (random.random((case.batch, width), "f4") for width in w.shape)
            products += [(a, b, a @ b) for a, b in ((x, w), (g, w.T), (x.T, g))]

    def run() -> None:
        for a, b, out in products * case.steps:
            np.matmul(a, b, out=out)

    return run


def measure(box: gb.Enclave, case: Case, rounds: int) -> dict[str, float]:
    """Each side's milliseconds for one step."""
    workload = WORKLOADS[case.model]
    columns = workload.columns(np.random.default_rng(0), case.batch * case.steps)
    secret, opened = (
        [workload.inputs(table), table["label"]][: 2 if case.optimizer else 1]
        for table in sealed_tables(box, columns)
    )
    plain = box.decrypt(opened)
    sides = {
        "ours": (gb.keras.SecretModel(compiled(case), box), secret),
        "open": (gb.keras.SecretModel(compiled(case), box), opened),
        "keras": (compiled(case), plain),
        "xla": (compiled(case, xla=True), plain),
    }
    runs = {
        name: functools.partial(
            net.fit if case.optimizer else net.predict, *data, batch_size=case.batch, verbose=0
        )
        for name, (net, data) in sides.items()
    }
    if case.optimizer and case.batch == 512 and case.target:
        runs["floor"] = products_alone(case)
    return {name: 1000 * time / case.steps for name, time in in_turn(runs, rounds).items()}


def run(rounds: int, only: str = "") -> dict[Case, float]:
    """Print the table, and return our time over the faster Keras's."""
    tf.get_logger().setLevel("ERROR")
    print(f"TensorFlow {tf.__version__}, Keras {keras.__version__}\n")
    print(
        "| One step | Glovebox, ms | Open grant, ms | Keras, ms | Keras with XLA, ms | Over open "
        "| Over Keras | Target |\n" + "|---" * 8 + "|"
    )
    ratios, floors = {}, []
    with gb.Enclave() as box:
        for case in (case for case in CASES if only in case.name):
            found = measure(box, case, rounds)
            ratios[case] = found["ours"] / min(found["keras"], found["xla"])
            cells = [f"{found[side]:.1f}" for side in ("ours", "open", "keras", "xla")]
            cells += [f"{found['ours'] / found['open']:.2f}", f"{ratios[case]:.2f}"]
            print(f"| {case.name} | {' | '.join(cells)} | {case.target or ''} |", flush=True)
            if floor := found.get("floor"):
                floors.append(f"| {case.name} | {floor:.1f} | {found['ours'] / floor:.2f} |")
    if floors:
        print("\n| One step | Its matrix products alone, ms | Our step over that |\n|---|---|---|")
        print("\n".join(floors))
    return ratios


def plot(ratios: dict[Case, float], path: str) -> None:
    from matplotlib.figure import Figure

    ratios = {case: ratio for case, ratio in ratios.items() if case.target}
    figure = Figure(figsize=(7, 3.4), layout="constrained")
    axes, names = figure.subplots(), [case.name for case in ratios]
    axes.bar_label(axes.barh(names, list(ratios.values()), 0.6), fmt="%.2f", padding=3)
    axes.scatter([case.target for case in ratios], names, 160, "C3", "|", label="target")
    axes.axvline(1, color="gray", linestyle=":", label="plain Keras")
    axes.set(xlabel="our time over the faster of Keras with and without XLA", xlim=(0, 1.4))
    axes.invert_yaxis()
    axes.legend(loc="upper right")
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    run(5)
