import subprocess
import sys

from isolated import isolated
from support import ROOT


def test_on_a_real_ray_cluster_with_no_route_out():
    """In a process of its own, since the other tests' processes are not in that namespace."""
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "tests/pool/on_ray"]
    run = subprocess.run(isolated(command), cwd=ROOT, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
