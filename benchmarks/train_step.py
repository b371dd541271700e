"""Steps of Keras models on a sealed table, beside plain Keras's on the same rows."""

import argparse
import functools
import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf
from grants import grant
from models import WORKLOADS
from timing import in_turn, machine

import glovebox as gb
from glovebox.core import native
from glovebox.frame.table import Table

# The most that a step may take under an open grant, over the faster Keras's, by batch size.
TARGETS = {"avx2": {32: 0.42, 512: 0.75}, "avx512": {32: 0.35, 512: 0.6}}
# The most that it may take under the default grant, over its time under an open one.
GRANT_TARGET = 1.2


class Case(NamedTuple):
    model: str
    optimizer: str | None  # None for predict.
    batch: int
    steps: int
    has_target: bool = True

    @property
    def name(self) -> str:
        return f"{self.model}, {self.optimizer or 'predict'}, batch {self.batch}"

    @property
    def target(self) -> float | None:
        return TARGETS.get(instruction_set(), {}).get(self.batch) if self.has_target else None


CASES = [
    Case("DeepCrossing", "SGD", 32, 100),
    Case("DeepCrossing", "Adam", 32, 100),
    Case("DeepCrossing", "SGD", 512, 16),
    Case("DeepCrossing", "Adam", 512, 16),
    Case("CNN", "Adam", 32, 40),
    Case("CNN", "Adam", 512, 4),
    Case("LSTM", "Adam", 32, 24),
    Case("LSTM", "Adam", 512, 3),
    Case("Transformer", "Adam", 32, 20),
    Case("Transformer", "Adam", 512, 2),
    Case("DeepCrossing", None, 512, 30, has_target=False),
    Case("Large embedding", "SGD", 512, 10, has_target=False),
]


def instruction_set() -> str:
    """The one whose kernels the enclave picks on this machine."""
    return native.kernels().__name__.rpartition(".")[2] if native.kernels() else "NumPy"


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
    if case.optimizer and case.batch == 512 and case.model == "DeepCrossing":
        runs["floor"] = products_alone(case)
    seconds = in_turn(runs, rounds, warm=case.batch == 512)
    return {name: 1000 * time / case.steps for name, time in seconds.items()}


def _against(ratio: float, target: float | None) -> str:
    return f"**{ratio:.2f}**" if target and round(ratio, 2) > target else f"{ratio:.2f}"


def run(rounds: int, only: str = "") -> dict[Case, float]:
    """Print the table, and return our time under an open grant over the faster Keras's."""
    tf.get_logger().setLevel("ERROR")
    print(f"TensorFlow {tf.__version__}, Keras {keras.__version__}, {instruction_set()} kernels.")
    print("A figure in bold misses its target.\n")
    print(
        "| One step | Default grant, ms | Open grant, ms | Keras, ms | Keras with XLA, ms "
        "| Default over open | Default over Keras | Open over Keras | Target |\n" + "|---" * 9 + "|"
    )
    ratios, floors = {}, []
    with gb.Enclave() as box:
        for case in (case for case in CASES if re.search(only, case.name)):
            found = measure(box, case, rounds)
            rival = min(found["keras"], found["xla"])
            ratios[case] = found["open"] / rival
            cells = [
                *(f"{found[side]:.1f}" for side in ("ours", "open", "keras", "xla")),
                _against(found["ours"] / found["open"], GRANT_TARGET if case.has_target else None),
                f"{found['ours'] / rival:.2f}",
                _against(ratios[case], case.target),
            ]
            print(f"| {case.name} | {' | '.join(cells)} | {case.target or ''} |", flush=True)
            if floor := found.get("floor"):
                shares = f"{floor / rival:.2f} | {found['open'] / floor:.2f}"
                floors.append(f"| {case.name} | {floor:.1f} | {shares} |")
    if floors:
        print("\n| One step | Its products alone, ms | Over Keras | Our open step over that |")
        print("\n".join(["|---" * 4 + "|", *floors]))
    return ratios


def plot(ratios: dict[Case, float], path: str) -> None:
    from matplotlib.figure import Figure

    ratios = {case: ratio for case, ratio in ratios.items() if case.target}
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes, names = figure.subplots(), [case.name for case in ratios]
    axes.bar_label(axes.barh(names, list(ratios.values()), 0.6), fmt="%.2f", padding=3)
    axes.scatter([case.target for case in ratios], names, 160, "C3", "|", label="target")
    axes.axvline(1, color="gray", linestyle=":", label="plain Keras")
    axes.set(xlabel="open grant over the faster of Keras with and without XLA", xlim=(0, 1.4))
    axes.invert_yaxis()
    axes.legend(loc="upper right")
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--only", default="", metavar="REGEX", help='the rows to time, such as "CNN|batch 32"'
    )
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--plot", metavar="PNG", help="draw the ratios")
    options = parser.parse_args()
    if not any(re.search(options.only, case.name) for case in CASES):
        parser.error(f"--only matches none of: {'; '.join(case.name for case in CASES)}")
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    print(machine())
    ratios = run(options.rounds, options.only)
    if options.plot:
        plot(ratios, options.plot)


if __name__ == "__main__":
    main()
