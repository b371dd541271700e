import gc
import os
import signal
import threading

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import pytest
from hypothesis import HealthCheck, settings
from streamed import Cramped
from support import Owner, Served

import glovebox as gb

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# Each file goes whole to one process. These take longest, so they go first, and both end together.
LONGEST = (
    "native/test_sanitizers.py",
    "leaks/test_two_worlds.py",
    "ops/test_registry.py",
    "timing/test_ops.py",
    "leaks/test_canary.py",
    "pytorch/test_opinfo.py",
    "gpu/test_values.py",
    "timing/test_matrices_and_fusion.py",
    "test_docs.py",
    "test_tutorial.py",
)


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: not item.path.as_posix().endswith(LONGEST))
    # Otherwise every full collection would walk all the objects of TensorFlow and PyTorch.
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def box():
    """One embedded enclave, for the tests that do it no harm."""
    with gb.Enclave() as enclave:
        yield enclave


@pytest.fixture(scope="session")
def served():
    """One `glovebox serve` process."""
    with Served() as server:
        yield server


@pytest.fixture
def remote(served):
    with served.connect() as enclave:
        yield enclave


@pytest.fixture(scope="module")
def cramped(tmp_path_factory):
    with Cramped(tmp_path_factory.mktemp("streamed")) as server:
        yield server


@pytest.fixture
def small(cramped):
    with cramped.connect() as box:
        yield box


@pytest.fixture
def owner(tmp_path):
    return Owner(tmp_path)


@pytest.fixture
def ctrl_c():
    """Schedules an interrupt. A shell's background job would otherwise ignore it.

    Python discards one that arrives while it collects earlier tests' garbage, so it collects none.
    """
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    main = threading.main_thread().ident
    gc.disable()
    yield lambda after: threading.Timer(after, signal.pthread_kill, (main, signal.SIGINT)).start()
    gc.enable()
    signal.signal(signal.SIGINT, previous)
