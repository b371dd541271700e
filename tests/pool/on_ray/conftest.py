"""One local Ray cluster, with the settings that keep it from contacting anything outside."""

import os
from contextlib import ExitStack

import pytest
from isolated import VARIABLE, attempts_to_get_out

import glovebox as gb

# The least that Ray takes, so that it is cheap to fill.
STORE_BYTES = 80 << 20


@pytest.fixture(scope="session")
def cluster():
    """The folder with the cluster's logs and spill files."""
    assert VARIABLE in os.environ, "run this as: python tests/isolated.py pytest tests/pool/on_ray"
    from glovebox.ray.cluster import local_ray

    # Ray would wait 5 s for a paused actor to end by itself.
    impatient = {"kill_worker_timeout_milliseconds": 300}
    room = {"num_cpus": 2, "resources": {"sgx": 2}, "object_store_memory": STORE_BYTES}
    with local_ray(_system_config=impatient, **room) as folder:
        yield folder
    if os.environ[VARIABLE] == "yes":
        assert attempts_to_get_out() == 0


@pytest.fixture(scope="session")
def pool(cluster):
    """One pool of two one-thread enclaves, for the tests that do it no harm."""
    with gb.ray.Pool(2, num_cpus=0) as pool:
        yield pool


@pytest.fixture
def new_pool(cluster):
    """Makes pools that a test may harm. Each member takes about a second to start."""
    with ExitStack() as pools:
        yield lambda *size, **own: pools.enter_context(gb.ray.Pool(*size, **{"num_cpus": 0, **own}))
