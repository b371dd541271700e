"""Sampling persons runs the same instructions whoever has which rows, and whichever are drawn."""

import numpy as np
from timing import tracer

from glovebox.enclave.dp import sampling
from glovebox.enclave.stopping import Stop

ROWS, STEPS, SLOTS = 300, 3, 40


class Words:
    """A generator whose words the tracer sets."""

    def __init__(self):
        self.words = np.zeros(3 * STEPS * SLOTS, np.int64)

    def integers(self, count, dtype):
        return self.words


def job(monkeypatch, guarded):
    generator, random, numbers = Words(), np.random.default_rng(0), np.zeros(ROWS, np.int32)
    monkeypatch.setattr(sampling, "Generator", lambda: generator)
    sampler = sampling.Sampler(ROWS, 0.1, STEPS, SLOTS, guarded, numbers)
    sampler.draw(Stop())
    persons = {
        "ordinary": random.integers(-1, 60, ROWS),
        "one person": np.zeros(ROWS),
        "a row each": random.permutation(ROWS),
        "all left out": np.full(ROWS, -1),
    }
    variants = {
        name: [random.integers(2**63, size=generator.words.size), own.astype(np.int32)]
        for name, own in persons.items()
    }
    return tracer.Job("persons", lambda: sampler.draw(Stop()), [generator.words, numbers], variants)


def test_sampling_persons(monkeypatch):
    tracer.expect_none(tracer.differences([job(monkeypatch, True)]))


def test_a_sampler_that_allows_timing_is_flagged(monkeypatch):
    assert tracer.differences([job(monkeypatch, False)])
