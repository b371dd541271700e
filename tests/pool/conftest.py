"""Tests in this folder need no Ray. `test_on_ray.py` runs those in `on_ray`, off the network."""

import os

import pytest
from isolated import VARIABLE
from pool_stand_in import ThreadPool

collect_ignore = [] if VARIABLE in os.environ else ["on_ray"]


@pytest.fixture(scope="session")
def threads():
    """One pool of two without Ray, for the tests that do it no harm."""
    with ThreadPool(2) as pool:
        yield pool
