"""The mechanism alone, in this process: a private histogram that needs nothing of DP-SGD."""

import subprocess
import sys

import numpy as np
import pytest

import glovebox as gb
from glovebox.core.lower import lower
from glovebox.core.program import check
from glovebox.core.secret import placeholder
from glovebox.core.types import FLOAT32, INT64, TensorType
from glovebox.enclave import policy
from glovebox.enclave.dp import accountant
from glovebox.enclave.dp.mechanism import DPParams, Mechanism
from glovebox.enclave.dp.per_example import PerExampleProgram
from glovebox.enclave.memory import Memory, MemoryPool
from glovebox.enclave.store import Store, Value
from glovebox.sealed.grant import Grant, Policy
from glovebox.sealed.keys import TableKey

COUNTS = [5000, 3000, 0, 2000]
CODES = np.repeat(np.arange(4), COUNTS)
PARAMS = DPParams(epsilon=0.5, delta=1e-6, clip_norm=1.0, rate=1.0, steps=2)


@pytest.fixture
def label():
    grant = Grant(bytes(16), TableKey.generate(), Policy(epsilon=1.0, delta=1e-5))
    return frozenset([policy.Accounts().find(grant)])


def histogram(label, params=PARAMS):
    """Each row's vector is its one-hot code times a public weight. Its code is summed exactly."""
    weight = placeholder(TensorType((), FLOAT32))
    index, code = (placeholder(TensorType((1,), INT64)) for _ in range(2))
    vector = (code == np.arange(4)).astype(FLOAT32) * weight
    program, sources = lower([vector, code], [weight, index, code])
    outputs = program.outputs
    example = PerExampleProgram(program, check(program), range(1, 3), outputs[:1], outputs[1:])
    column, store = Value(CODES, label, is_column=True), Store(MemoryPool(Memory(1 << 28)))
    mechanism = Mechanism(example, params, np.arange(len(CODES)), [column], sources[3:], store)
    return mechanism, mechanism.calibrate()


def test_it_clips_sums_and_adds_noise_with_the_parameters_of_each_step(label):
    mechanism, noise = histogram(label)
    assert noise == accountant.calibrate(0.5, 1.0, 2, 1e-6)
    weight, released = np.array(7, FLOAT32), []

    def release(sums):
        released.append(sums)
        weight[...] = 0.25

    mechanism.pay()
    mechanism.spend(2)
    (exact,) = mechanism.run([weight], release)
    errors = np.array(released) - np.outer([1, 0.25], COUNTS)
    assert noise / 50 < abs(errors).max() < 7 * noise
    assert exact == 2 * CODES.sum()


def test_it_releases_nothing_until_it_is_paid_for_and_no_more_than_that(label):
    (mechanism, _), weight, released = histogram(label), np.ones((), FLOAT32), []
    with pytest.raises(gb.PolicyError, match="0 steps left"):
        mechanism.spend(1)
    mechanism.run([weight], released.append)
    assert (released, policy.privacy_left(label)) == ([], (1, 1e-5))

    mechanism.pay()
    assert policy.privacy_left(label) == (0.5, 9e-6)
    with pytest.raises(gb.PolicyError, match="2 steps left"):
        mechanism.spend(3)
    mechanism.spend(2)
    for _ in range(2):
        mechanism.run([weight], released.append)
    assert len(released) == 2
    with pytest.raises(gb.PolicyError, match="0 steps left"):
        mechanism.spend(1)


def test_a_debit_that_is_refused_gives_no_steps(label):
    mechanism, _ = histogram(label, PARAMS._replace(epsilon=2.0))
    with pytest.raises(gb.PolicyError, match="Nothing was spent"):
        mechanism.pay()
    with pytest.raises(gb.PolicyError, match="0 steps left"):
        mechanism.spend(1)


def test_it_does_not_import_its_user():
    code = "import sys, glovebox.enclave.dp.mechanism; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "glovebox.enclave.dp.noise" in loaded
    assert "glovebox.enclave.dp.sgd" not in loaded
