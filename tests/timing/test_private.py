"""Private steps run the same instructions on any cells, sample, random draws and noise."""

import numpy as np
import pytest
from private_runs import advance, paid, table
from timing import tracer
from timing_cases import filled

import glovebox as gb
from glovebox.core.types import TensorType
from glovebox.enclave.dp import noise, sampling
from glovebox.primitives.random import Normal, Uniform

# The rows, the table's width, the rate, and the enclave's memory.
RUNS = {
    "packed rows": (300, 4, 0.1, 1 << 28),
    "a table too large to copy, in microbatches": (2500, 40, 0.1, 1 << 20),
}


class Replay:
    """A generator whose bytes the tracer sets."""

    def __init__(self):
        self.bytes = np.zeros(1 << 16, np.uint8)

    def integers(self, count, dtype):
        return np.resize(self.bytes, count * np.dtype(dtype).itemsize).view(dtype)


def model(weights, index, x, flag, code, weight, count):
    """With an embedding, dropout and noise of its own."""
    seed = gb.astype(weights[0, :2], "int64")
    keep, shake = Uniform((1, 3), "float32")(seed) < 0.7, Normal((1, 3), "float32")(seed)
    hidden = gb.tanh(x[:, :4] @ weights) * keep + gb.nn.embedding_lookup(weights, code) + shake
    loss = gb.sum(hidden * hidden) * gb.sum(gb.where(flag, weight, 1.0)).astype("float32")
    return [*gb.grad(loss, [weights]), loss, count * index]


def cached(weights, index, x, flag, code, weight, count):
    feature = gb.sum(gb.tanh(x) * (count % 3).astype("float32"))
    return [weights * feature, feature]


def job(monkeypatch, program, name, **grant):
    (rows, width, rate, memory), generator = RUNS[name], Replay()
    for module in noise, sampling:
        monkeypatch.setattr(module, "Generator", lambda: generator)
    columns, random = table(rows, width), np.random.default_rng(0)
    rehearsal, mechanism = (
        paid(program, columns, np.arange(rows)[::-1].copy(), rate, 12, memory, **grant)
        for _ in range(2)
    )
    advance(rehearsal, 1)
    # Words of zeros leave every batch empty, and words of ones make every one overflow.
    draws = {"ordinary": random.integers(0, 256, 1 << 16), "zeros": 0, "wild": 255}
    draws["tiny"] = random.integers(0, 2, 1 << 16) * random.integers(0, 256, 1 << 16)
    variants = {
        kind: [
            np.broadcast_to(own, 1 << 16).astype(np.uint8),
            *(filled(kind, TensorType(x.shape, x.dtype), random) for x in columns),
        ]
        for kind, own in draws.items()
    }
    call = lambda: [advance(mechanism, steps) for steps in (1, 2)]  # noqa: E731
    return tracer.Job(name, call, [generator.bytes, *columns], variants)


@pytest.mark.parametrize("program", [model, cached])
@pytest.mark.parametrize("name", RUNS)
def test_private_steps(monkeypatch, name, program):
    tracer.expect_none(tracer.differences([job(monkeypatch, program, name)]))


def test_steps_that_allow_timing_are_flagged(monkeypatch):
    assert tracer.differences([job(monkeypatch, model, "packed rows", allow_timing=True)])
