"""`glovebox` loads nothing until it is used, and no user can tell. Each test has a new process."""

import subprocess
import sys

import pytest

LOADED = "{name.split('.')[1] for name in sys.modules if name.startswith('glovebox.')}"
CHECKS = {
    "nothing is loaded": f"import glovebox; assert not {LOADED}",
    "primitives need no host code": f"""
import glovebox.primitives
from glovebox import errors
assert {LOADED} == {{"_native", "core", "errors", "primitives"}}
host = "autodiff function graph lower pending registry secret tree".split()
assert not [name for name in host if "glovebox.core." + name in sys.modules]
""",
    "star": """
from glovebox import *
import glovebox
assert not [name for name in glovebox.__all__ if globals()[name] is not getattr(glovebox, name)]
assert nn.relu and linalg.MatrixOp and Enclave and Privacy and sum.__module__ != "builtins"
assert "tensorflow" not in sys.modules
""",
    "dir": """
import glovebox as gb
packages = "keras", "owner", "ray", "tensorflow", "torch", "trees"
assert set(dir(gb)) == {*gb.__all__, *packages} > {"nn", "sum", "Error"}
""",
    "unknown names": """
import glovebox as gb
assert not [name for name in ("nothing", "__main__", "a.b", "", "Any") if hasattr(gb, name)]
""",
    "a Secret finds its functions": """
import numpy as np
from glovebox.core.secret import as_secret
assert np.linalg.inv(np.exp(as_secret(np.eye(2))) + 1).shape == (2, 2)
""",
    "so does a package of functions": """
import numpy as np
from glovebox.linalg import inv
from glovebox.nn import relu
assert inv(relu(np.eye(2)) + 1).T.shape == (2, 2)
""",
}


@pytest.mark.parametrize("code", CHECKS.values(), ids=CHECKS)
def test_in_a_new_process(code):
    done = subprocess.run(
        [sys.executable, "-c", f"import sys\n{code}"], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
