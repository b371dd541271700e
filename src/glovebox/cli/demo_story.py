"""What the demo does and says. One process plays both the owner and the host."""

import tempfile
from pathlib import Path
from typing import Any

from glovebox import owner
from glovebox.cli.display import counted, printable
from glovebox.client.enclave import Enclave


def tell(source: Any, label: str | None, reading: dict[str, Any]) -> None:
    name = source
    if label is None:
        name, source, label = "scikit-learn's breast cancer data", _breast_cancer(), "diagnosis"
    with tempfile.TemporaryDirectory() as folder:
        key, sealed = Path(folder, "owner.key"), Path(folder, "table.sealed")
        owner.keygen(key)
        report = owner.seal(source, key, sealed, **reading)
        size = f"{counted(report.rows, 'row')}, {counted(len(report.schema), 'column')}"
        print(f"1. The owner seals {name}: {size}.")
        for note in report.notes:
            print(f"   Note: {printable(note)}")
        print("\n2. The host holds this file. Past the public column names, it is all ciphertext:")
        _show_bytes(sealed)
        print(flush=True)
        with Enclave() as box:
            table = box.load(sealed, key=key)
            table[label]  # A misspelt label is refused before TensorFlow's slow import.
            from glovebox.cli.demo_training import Task, compare

            task = Task(box, table, label)
            print(f"\n3. Training DeepCrossing to predict {label!r}: {task}.\n", flush=True)
            compare(box, task)
    print(
        "\nBoth sides start from equal weights and see the same batches. Times include tracing.\n"
        "Embeddings make the figures differ a little: Keras's Adam does not first sum the\n"
        "gradients of an id that occurs twice in a batch, and ours does.\n"
        "The demo holds the owner's key, so its policy is open and it may print these figures."
    )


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
