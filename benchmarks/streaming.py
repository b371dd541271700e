"""Time and memory of training on a sealed table of 2 GB, and how soon a second call starts.

It needs Linux, and 4 GB in the temporary folder.
"""

import argparse
import re
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import keras
import numpy as np
import pyarrow as pa
from grants import grant
from timing import machine

import glovebox as gb

# With the label and the category, a row takes 500 bytes.
ROWS, WIDTH, TOWNS, CLASSES = 4_000_000, 123, 50, 10
OPTIONS = {"batch_size": 512, "verbose": 0}


def seal(rows: int, key: Path, path: Path) -> None:
    """A table sorted by label. Its rows overlap in memory, so making it takes little."""
    random = np.random.default_rng(0)
    numbers = random.standard_normal(rows + WIDTH - 1, np.float32)
    towns = [f"town {number}" for number in range(TOWNS)]
    columns = {
        "x": np.lib.stride_tricks.sliding_window_view(numbers, WIDTH),
        "town": pa.DictionaryArray.from_arrays(random.integers(TOWNS, size=rows), towns),
        "label": (np.arange(rows) * CLASSES // rows).astype(np.int32),
    }
    gb.owner.seal(columns, key, path)


def wrapped(box: gb.Enclave) -> gb.keras.SecretModel:
    hidden, last = keras.layers.Dense(64, "relu"), keras.layers.Dense(CLASSES, "softmax")
    model = keras.Sequential([keras.Input((WIDTH + TOWNS,)), hidden, last])
    model.compile("adam", "sparse_categorical_crossentropy")
    return gb.keras.SecretModel(model, box)


def timed(call: Callable[..., object], *args: object, **options: object) -> float:
    start = time.perf_counter()
    call(*args, **options)
    return time.perf_counter() - start


def megabytes(pid: int | str, field: str = "VmHWM") -> float:
    status = Path(f"/proc/{pid}/status").read_text()
    return int(re.search(rf"{field}:\s+(\d+)", status)[1]) * 1024 / 1e6


def passes(key: Path, path: Path, rounds: int) -> list[str]:
    """Seconds for each kind of pass, and the peaks after the epochs and after all."""
    with gb.Enclave() as box:
        granted, start = grant(box, path, key), time.perf_counter()
        table = box.load(path, grant=granted)
        load, net = time.perf_counter() - start, wrapped(box)
        x, y = table.features(["x", "town"]), table["label"]
        net.fit(x[:1024], y[:1024], **OPTIONS)
        Path("/proc/self/clear_refs").write_text("5")  # The host's peak starts again.
        before = megabytes("self", "VmRSS")
        epoch = statistics.median(timed(net.fit, x, y, **OPTIONS) for _ in range(rounds))
        peak, host = megabytes(box._child.process.pid), megabytes("self") - before
        part = table.split(0.8, seed=0)[1]
        held_out = part.features(["x", "town"]), part["label"]
        evaluate = timed(net.evaluate, *held_out, decrypt=False, **OPTIONS)
        result = path.with_name("result.sealed")
        export = timed(lambda: box.export({"score": net.predict(x, **OPTIONS)}, result))
        return [
            *(f"{seconds:.2f} s" for seconds in (load, epoch)),
            *(f"{size:.0f} MB" for size in (peak, host)),
            *(f"{seconds:.2f} s" for seconds in (evaluate, export)),
            f"{megabytes(box._child.process.pid):.0f} MB",
        ]


def fifty_epochs(key: Path, path: Path) -> None:
    ends, sizes = [time.perf_counter()], []
    with gb.Enclave() as box:
        table = box.load(path, grant=grant(box, path, key))

        def note(*_: object) -> None:
            ends.append(time.perf_counter())
            sizes.append(megabytes(box._child.process.pid, "VmRSS"))

        data = table.features(["x", "town"]), table["label"]
        callbacks = [keras.callbacks.LambdaCallback(on_epoch_end=note)]
        wrapped(box).fit(*data, epochs=50, callbacks=callbacks, **OPTIONS)
    seconds = np.diff(ends)
    print(f"\n| {len(table):,} streamed rows | Median time | Enclave's memory after |")
    print("|---|---|---|")
    for first, last in (2, 2), (50, 50), (2, 11), (41, 50):
        name = f"epoch {first}" if first == last else f"epochs {first} to {last}"
        print(
            f"| {name} | {np.median(seconds[first - 1 : last]):.2f} s | {sizes[last - 1]:.0f} MB |"
        )


def second_calls(key: Path, path: Path) -> None:
    print("\n| Whole call, on a few batches | `fit` | `predict` |\n|---|---|---|")
    with gb.Enclave() as box:
        table, net = box.load(path, grant=grant(box, path, key)), wrapped(box)
        x, y = table.features(["x", "town"]), table["label"]
        for name, rows in {
            "first": slice(1024),
            "the same rows again": slice(1024),
            "other rows, and more": slice(2048, 4096),
            "a last batch of a new size": slice(1100),
        }.items():
            fit = timed(net.fit, x[rows], y[rows], **OPTIONS)
            predict = timed(net.predict, x[rows], **OPTIONS)
            print(f"| {name} | {1000 * fit:.0f} ms | {1000 * predict:.0f} ms |")


def run(rounds: int) -> None:
    """An epoch is timed up to 3 times, as the large ones are long."""
    print(f"Streaming, batch {OPTIONS['batch_size']}, on {machine()}\n")
    print(
        "| Sealed table | `load` | Epoch | Enclave's peak | Host's growth | `evaluate`, a random "
        "fifth | `predict` and `export` | Enclave's peak after all |\n" + "|---" * 8 + "|"
    )
    with tempfile.TemporaryDirectory() as folder:
        key, path = Path(folder, "owner.key"), Path(folder, "table.sealed")
        gb.owner.keygen(key)
        for rows in ROWS, ROWS // 10:
            seal(rows, key, path)
            size = f"{path.stat().st_size / 1e6:,.0f} MB, {rows:,} rows"
            print(f"| {' | '.join([size, *passes(key, path, min(rounds, 3))])} |", flush=True)
        fifty_epochs(key, path)
        second_calls(key, path)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=1)
    run(parser.parse_args().rounds)
