import pytest
from timing import tracer


@pytest.fixture(autouse=True)
def _needs_the_tracer():
    if not tracer.SUPPORTED:
        pytest.skip("the tracer instruments only x86-64 code, on Linux")
