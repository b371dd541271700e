"""What the demo does and says. This process plays the owner and the host, in turn."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from glovebox import owner
from glovebox.cli.display import counted, printable
from glovebox.errors import EnclaveError, PolicyError
from glovebox.host import Enclave
from glovebox.sealed.temp_files import removing


def run_demo(source: Any, label: str | None, reading: dict[str, Any]) -> None:
    name = source
    if label is None:
        name, source, label = "scikit-learn's breast cancer data", _breast_cancer(), "diagnosis"
    with _temp_folder() as folder:
        key, sealed = folder / "owner.key", folder / "table.sealed"
        owner.keygen(key)
        report = owner.seal(source, key, sealed, **reading)
        size = f"{counted(report.rows, 'row')}, {counted(len(report.schema), 'column')}"
        print(f"1. The owner seals {name}: {size}.")
        for note in report.notes:
            print(f"   Note: {printable(note)}")
        print("\n2. The host holds this file. Past the public column names, it is all ciphertext:")
        _show_bytes(sealed)
        with (
            _served_enclave() as (address, fingerprint),
            Enclave.connect(address, trust_key=fingerprint) as box,
        ):
            print(f"\n3. An enclave starts at {address}, and the owner grants it the table:")
            enclave_options: dict[str, Any] = {"enclave": address, "trust_key": fingerprint}
            summary = owner.grant(sealed, key, folder / "host.grant", **enclave_options)
            print(f"   {summary.splitlines()[0]}")
            table = box.load(sealed, grant=folder / "host.grant")
            print(f"\n4. The host asks for the first rows of {label!r}, and is refused:")
            try:
                box.decrypt(table[label][:5])
            except PolicyError as refusal:
                print(f"   PolicyError: {refusal}", flush=True)

            from glovebox.cli import demo_training as training

            # The owner's own view, to name the classes and to train plain Keras on the same rows.
            owner.grant(sealed, key, folder / "owner.grant", **enclave_options, open=True)
            visible = box.load(sealed, grant=folder / "owner.grant")
            classes = training.classes_of(box.decrypt(visible[label]), label)
            dataset = training.DemoDataset(table, label, classes)
            print(f"\n5. The host trains DeepCrossing blind: {dataset}.", flush=True)
            seconds = training.train_sealed(box, dataset, folder)
            print("   It exports the held-out scores and metrics, which it cannot open.\n")
            print("6. The owner opens them, and trains plain Keras to compare:\n", flush=True)
            curve = owner.open(folder / "curve.sealed", key)
            plain = training.train_plain(box, training.DemoDataset(visible, label, classes))
        training.print_table({"Glovebox, sealed": (curve, seconds), "Keras, plaintext": plain})
        output_folder = Path(tempfile.mkdtemp(prefix="glovebox-demo-"))
        owner.open(folder / "scores.sealed", key, output_folder / "scores.csv")
        _plot_losses(curve, plain[0], output_folder / "curve.png")
    print(
        "\nBoth sides start from equal weights and see the same batches. Times include tracing.\n"
        "Embeddings make the metrics differ a little: Keras's Adam does not first sum the\n"
        "gradients of an id that occurs twice in a batch, and ours does.\n"
        "All three parties ran on this machine, so nothing was really hidden from you.\n\n"
        f"The owner's scores: {output_folder / 'scores.csv'}\n"
        f"The training curve: {output_folder / 'curve.png'}"
    )


@contextmanager
def _temp_folder() -> Iterator[Path]:
    """A temporary folder. Even a demo that is killed leaves nothing there that opens the table."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        with removing(folder / "owner.key", folder / "owner.grant", secret=True):
            yield folder


@contextmanager
def _served_enclave() -> Iterator[tuple[str, str]]:
    # Unlike the embedded enclave, this one outlives a demo that is killed outright.
    command = [sys.executable, "-m", "glovebox", "serve"]
    without_token = {name: value for name, value in os.environ.items() if name != "GLOVEBOX_TOKEN"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=without_token) as server:
        try:
            assert server.stdout is not None
            words = server.stdout.readline().split()
            if len(words) != 5:
                raise EnclaveError("`glovebox serve` did not start; run it by hand to see why.")
            yield words[2], words[4]
        finally:
            server.kill()


def _breast_cancer() -> dict[str, Any]:
    from sklearn.datasets import load_breast_cancer

    data = load_breast_cancer()
    columns = dict(zip(map(str, data.feature_names), data.data.T, strict=True))
    return {**columns, "diagnosis": data.target_names[data.target]}


def _show_bytes(path: Path) -> None:
    size = path.stat().st_size
    with path.open("rb") as stream:
        stream.seek(size // 32 * 16)
        for _ in range(4):
            offset, line = stream.tell(), stream.read(16)
            text = "".join(chr(byte) if 32 <= byte < 127 else "." for byte in line)
            print(f"   {offset:08x}  {line.hex(' ')}  {text}")
    print(f"   ... {size:,} bytes in all")


def _plot_losses(sealed: Mapping[str, Any], plain: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6, 3.5), layout="constrained")
    axes, epochs = figure.subplots(), range(len(sealed["loss"]))
    axes.plot(epochs, sealed["loss"], "o-", label="Glovebox, sealed")
    axes.plot(epochs, plain["loss"], "x--", label="Keras, plaintext")
    axes.set(xlabel="epochs trained", ylabel="held-out loss", ylim=(0, None))
    axes.xaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg,unused-ignore]
    axes.legend()
    figure.savefig(path, dpi=120)
