"""Tests in this folder need no Ray. `test_on_ray.py` runs those in `on_ray`, off the network."""

import os

import pytest
from isolated import VARIABLE
from pool_scoring import LARGE, MEMORY, customers
from pool_stand_in import ThreadPool
from support import Owner

collect_ignore = [] if VARIABLE in os.environ else ["on_ray"]


@pytest.fixture(scope="session")
def threads():
    """One pool of two without Ray, for the tests that do it no harm."""
    with ThreadPool(2) as pool:
        yield pool


@pytest.fixture(scope="session")
def customers_owner(tmp_path_factory):
    """An owner, with the sealed tables of `pool_scoring.customers` by their rows."""
    owner = Owner(tmp_path_factory.mktemp("customers"))
    owner.sealed = {rows: owner.seal(customers(rows), id="who") for rows in (50, LARGE)}
    return owner


@pytest.fixture(scope="session")
def cramped_threads():
    """A pool of three that streams the larger of those tables."""
    with ThreadPool(3, memory=MEMORY) as pool:
        yield pool
