"""The demo's model, trained once in the enclave and once by plain Keras."""

import math
import time
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from glovebox.cli.deep_crossing import deep_crossing
from glovebox.cli.display import counted
from glovebox.client.enclave import Enclave
from glovebox.client.table import Table
from glovebox.core.secret import Secret
from glovebox.errors import TableError
from glovebox.keras import SecretModel

_BATCH = 32
_MAX_CLASSES = 100
# Training stops after about this many steps: the model soon learns a small table by heart.
_STEPS = 120


class Task:
    """A table as inputs and classes, with a fifth of its rows held out."""

    def __init__(self, box: Enclave, table: Table, label: str) -> None:
        others = [column for name, column in table.schema.items() if name != label]
        if not others:
            raise TableError(f"The table has no column besides {label!r} to learn from.")
        self._categories = {c.name: c.categories for c in others if c.categories}
        self._numbers = [column.name for column in others if not column.categories]
        self._label = label
        self._classes = np.unique(box.decrypt(table[label]))
        if np.isnan(self._classes).any():
            raise TableError(f"Some rows have no {label!r}. Remove them, or pick another --label.")
        if not 2 <= len(self._classes) <= _MAX_CLASSES:
            raise TableError(
                f"The demo predicts 2 to {_MAX_CLASSES} classes, and {label!r} has "
                f"{counted(len(self._classes), 'distinct value')}. Pick another --label."
            )
        training, held_out = table.split(0.8, seed=0)
        self.training, self.held_out = self._tensors(training), self._tensors(held_out)
        self.epochs = max(1, _STEPS // math.ceil(len(training) / _BATCH))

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


def compare(box: Enclave, task: Task) -> None:
    tf.get_logger().setLevel("ERROR")
    data = task.training, task.held_out
    sides = {
        "Glovebox, sealed": (SecretModel(task.model(), box), data),
        "Keras, plaintext": (task.model(), box.decrypt(data)),
    }
    for place, (name, (model, (training, held_out))) in enumerate(sides.items()):
        start = time.perf_counter()
        model.fit(*training, batch_size=_BATCH, epochs=task.epochs, shuffle=False, verbose=0)
        seconds = time.perf_counter() - start
        scores = model.evaluate(*held_out, batch_size=512, verbose=0, return_dict=True)
        if not place:
            titles = [f"held-out {metric}" for metric in sorted(scores)] + ["training time"]
            print(" " * 19 + "".join(f"{title:>19}" for title in titles))
        cells = [f"{scores[metric]:.4f}" for metric in sorted(scores)] + [f"{seconds:.1f} s"]
        print(f"   {name}" + "".join(f"{cell:>19}" for cell in cells), flush=True)
