"""When the host's own machine runs short, the error says of what, and the connection lives."""

import errno
import subprocess
import sys
import tempfile

import pytest
from streamed import X

SHORT_OF_MEMORY = """
import resource, sys, numpy as np, glovebox as gb
box = gb.Enclave.connect(sys.argv[1], trust_key=sys.argv[2])
x = box.encrypt(np.arange(3.0))
wide = box.compute(gb.broadcast_to(x[1], (20_000_000,)) + 1)
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + (60 << 20), resource.RLIM_INFINITY))
for short in (
    lambda: box.decrypt(wide),
    lambda: box.decrypt([x, wide + 1, x]),
    lambda: box.encrypt(np.ones(6_000_000)[::-1]),
):
    try:
        short()
    except MemoryError:
        print(box.decrypt(wide[-1] + x.sum()))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it limits the address space")
def test_a_memory_error_is_raised_as_such(served):
    command = [sys.executable, "-c", SHORT_OF_MEMORY, served.address, served.fingerprint]
    assert subprocess.check_output(command, text=True).split() == ["5.0"] * 3


def shuffled(table):
    """Rows in this order pass through a temporary file."""
    return table.split(0.9, seed=0)[0]["x"]


@pytest.mark.skipif(sys.platform != "linux", reason="it writes to /dev/full")
def test_a_full_temporary_folder_is_not_blamed_on_the_result(cramped, small, tmp_path, monkeypatch):
    table, path = cramped.load(small), tmp_path / "result.sealed"
    path.write_bytes(b"an earlier result")
    with monkeypatch.context() as patch:
        full = lambda **options: open("/dev/full", "w+b", **options)  # noqa: E731, SIM115
        patch.setattr(tempfile, "TemporaryFile", full)
        with pytest.raises(OSError, match=r"temporary folder.*TMPDIR") as caught:
            small.export({"x": shuffled(table)}, path)
    assert caught.value.errno == errno.ENOSPC
    assert path.name not in str(caught.value)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"an earlier result"]
    assert len(cramped.exported(small, x=shuffled(table))["x"]) == 0.9 * len(X)
