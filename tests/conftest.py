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
    """Schedules an interrupt. A shell's background job would otherwise ignore it."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    main = threading.main_thread().ident
    yield lambda after: threading.Timer(after, signal.pthread_kill, (main, signal.SIGINT)).start()
    signal.signal(signal.SIGINT, previous)
