"""The mechanism in this process, on a table with a column of every dtype."""

import numpy as np

from glovebox.core.lower import lower
from glovebox.core.program import check
from glovebox.core.secret import placeholder
from glovebox.core.types import FLOAT32, INT64, TensorType
from glovebox.enclave import policy
from glovebox.enclave.dp.mechanism import DPParams, Mechanism
from glovebox.enclave.dp.per_example import PerExampleProgram
from glovebox.enclave.memory import Memory, MemoryPool
from glovebox.enclave.store import Store, Value
from glovebox.sealed.grant import Grant, Policy
from glovebox.sealed.keys import TableKey

WEIGHTS = np.linspace(-1, 1, 12, dtype="f4").reshape(4, 3)


def table(rows, width=4):
    random = np.random.default_rng(0)
    x, code = random.normal(size=(rows, width)), random.integers(0, 4, rows)
    return [x.astype("f4"), x[:, 0] > 0, code.astype("i4"), x[:, 1].copy(), np.arange(rows)]


def paid(row_program, columns, rows, rate, steps, memory=1 << 28, **grant):
    """`row_program(weights, index, *columns)` gives the row's vector and then its exact values."""
    types = [TensorType((1, *x.shape[1:]), x.dtype) for x in columns]
    types = [TensorType(WEIGHTS.shape, FLOAT32), TensorType((1,), INT64), *types]
    inputs = list(map(placeholder, types))
    program, sources = lower(row_program(*inputs), inputs)
    row, outputs = range(1, len(inputs)), program.outputs
    example = PerExampleProgram(program, check(program), row, outputs[:1], outputs[1:])
    granted = Grant(bytes(16), TableKey.generate(), Policy(epsilon=9.0, delta=1e-3, **grant))
    label, store = frozenset([policy.Accounts().find(granted)]), Store(MemoryPool(Memory(memory)))
    values = [Value(x, label, is_column=True) for x in columns]
    params = DPParams(9.0, 1e-3, 1.0, rate, steps)
    mechanism = Mechanism(example, params, rows, values, sources[len(inputs) :], store)
    mechanism.calibrate(), mechanism.pay()
    return mechanism


def advance(mechanism, steps, release=lambda sums: None):
    mechanism.spend(steps)
    return mechanism.run([WEIGHTS], release)
