"""The demo's model, trained once in the enclave and once by plain Keras."""

import math
import time
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from glovebox.cli.deep_crossing import deep_crossing
from glovebox.cli.display import counted
from glovebox.core.secret import Secret
from glovebox.core.types import Array
from glovebox.errors import TableError
from glovebox.frame.table import Table
from glovebox.host import Enclave
from glovebox.keras import SecretModel
from glovebox.ops.shape import stack

_BATCH_SIZE = 32
_MAX_CLASSES = 100
# Training stops after about this many steps: the model soon overfits a small table.
_STEPS = 120


def classes_of(labels: Array, label: str) -> Array:
    classes = np.unique(labels)
    if np.isnan(classes).any():
        raise TableError(f"Some rows have no {label!r}. Remove them, or pick another --label.")
    if not 2 <= len(classes) <= _MAX_CLASSES:
        raise TableError(
            f"The demo predicts 2 to {_MAX_CLASSES} classes, and {label!r} has "
            f"{counted(len(classes), 'distinct value')}. Pick another --label."
        )
    return classes


class DemoDataset:
    """A table as inputs and classes, with a fifth of its rows held out."""

    def __init__(self, table: Table, label: str, classes: Array) -> None:
        others = [column for name, column in table.schema.items() if name != label]
        if not others:
            raise TableError(f"The table has no column besides {label!r} to learn from.")
        self._categories = {c.name: c.categories for c in others if c.categories}
        self._numbers = [column.name for column in others if not column.categories]
        self._label, self._classes = label, classes
        training, held_out = table.split(0.8, seed=0)
        self.training, self.held_out = self._tensors(training), self._tensors(held_out)
        self.epochs = max(1, _STEPS // math.ceil(len(training) / _BATCH_SIZE))

    def __str__(self) -> str:
        rows = f"{counted(len(self.training[1]), 'row')}, {len(self.held_out[1]):,} held out"
        return f"{counted(self.epochs, 'epoch')} over {rows}"

    def _tensors(self, table: Table) -> tuple[list[Secret], Secret]:
        inputs = [table[name] for name in self._categories]
        if self._numbers:
            inputs.append(table.features(self._numbers))
        return inputs, (table[self._label][:, None] > self._classes).sum(axis=1)

    def model(self) -> Any:
        keras.utils.set_random_seed(0)
        classes = len(self._classes)
        model = deep_crossing(list(self._categories.values()), len(self._numbers), classes)
        if classes == 2:
            model.compile("adam", "binary_crossentropy", metrics=["accuracy", "auc"])
        else:
            model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
        return model


def _train(
    model: Any, training: Any, held_out: Any, epochs: int, **options: Any
) -> tuple[Any, float]:
    """Each held-out metric before training and after each epoch, and the seconds of training."""
    tf.get_logger().setLevel("ERROR")
    points, seconds = [], 0.0
    for epoch in range(epochs + 1):
        start = time.perf_counter()
        if epoch:
            model.fit(*training, batch_size=_BATCH_SIZE, shuffle=False, verbose=0)
        seconds += time.perf_counter() - start
        points.append(model.evaluate(*held_out, 512, verbose=0, return_dict=True, **options))
    return {name: [point[name] for point in points] for name in points[0]}, seconds


def train_sealed(box: Enclave, dataset: DemoDataset, folder: Path) -> float:
    """Writes curve.sealed and scores.sealed."""
    net = SecretModel(dataset.model(), box)
    curve, seconds = _train(net, dataset.training, dataset.held_out, dataset.epochs, decrypt=False)
    box.export({name: stack(points) for name, points in curve.items()}, folder / "curve.sealed")
    inputs, truth = dataset.held_out
    scores = net.predict(inputs, 512, verbose=0).T
    named = {f"score_{code + (len(scores) == 1)}": score for code, score in enumerate(scores)}
    box.export({"class": truth, **named}, folder / "scores.sealed")
    return seconds


def train_plain(box: Enclave, dataset: DemoDataset) -> tuple[Any, float]:
    training, held_out = box.decrypt([dataset.training, dataset.held_out])
    return _train(dataset.model(), training, held_out, dataset.epochs)


def print_table(runs: dict[str, tuple[Any, float]]) -> None:
    for index, (name, (curve, seconds)) in enumerate(runs.items()):
        if not index:
            titles = [f"held-out {metric}" for metric in sorted(curve)] + ["training time"]
            print(" " * 19 + "".join(f"{title:>19}" for title in titles))
        cells = [f"{curve[metric][-1]:.4f}" for metric in sorted(curve)] + [f"{seconds:.1f} s"]
        print(f"   {name}" + "".join(f"{cell:>19}" for cell in cells))
