"""Lists the modules and libraries that this installation's enclave loads, for its manifest."""

import ast
import os
import re
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from glovebox.errors import UnsupportedError

# Run in a fresh interpreter, whose path has no working directory.
_LOCATE_SCRIPT = """
import sys
from glovebox.core import native
print(ascii((sys.path, native.module() and native.module().__file__)))
"""
# -S: no .pth file runs, so the module path is exactly PYTHONPATH.
PYTHON_FLAGS = "-BPS"
ENTRY_MODULE = "glovebox.cli.measured"
# The parts of the C library, which Gramine replaces with its own.
_IN_RUNTIME = re.compile(r"(ld-linux.*|lib(c|dl|m|mvec|pthread|resolv|rt|util))\.so[.0-9]*")


class Installation(NamedTuple):
    """What an enclave loads."""

    path: list[str]  # Python's module search path.
    modules: list[str]
    core: str | None  # The file of the C++ core, if there is one.
    library_folders: list[str]
    files: list[str]


def python_variables(path: list[str]) -> dict[str, str]:
    return {"PYTHONHOME": f"{sys.base_prefix}:{sys.base_exec_prefix}", "PYTHONPATH": ":".join(path)}


def inspect_installation() -> Installation:
    if sys.platform != "linux":
        raise UnsupportedError("a manifest must be written on Linux, with Glovebox installed")
    entries, core = _run_python([sys.executable, "-P", "-c", _LOCATE_SCRIPT])
    entries.append(Path(__file__).parents[2])  # An editable install may be on no path.
    path = list(dict.fromkeys(os.path.realpath(e) for e in entries if os.path.isdir(e)))
    check_paths(path)
    core = core and _in_real_folder(core)
    command = [os.path.realpath(sys.executable), PYTHON_FLAGS, "-m", "glovebox.cli.import_probe"]
    command += [*(["--core", core] if core else []), "--modules", "", "serve"]
    kept = {name: os.environ[name] for name in ("LD_LIBRARY_PATH", "TMPDIR") if name in os.environ}
    modules, libraries, spawns = _run_python(command, kept | python_variables(path))
    if spawns:
        raise UnsupportedError(
            "this installation's enclave starts a subprocess, which the manifest forbids. "
            "threadpoolctl does so before version 3.7: upgrade it"
        )
    libraries = [
        _in_real_folder(file) for file in libraries if not _IN_RUNTIME.fullmatch(Path(file).name)
    ]
    files = [*modules.values(), *libraries]
    path = [entry for entry in path if any(Path(file).is_relative_to(entry) for file in files)]
    folders = {
        os.path.dirname(file) for file in libraries if not any(map(Path(file).is_relative_to, path))
    }
    # The entry runs as __main__, and must not be imported a second time.
    return Installation(path, sorted(modules.keys() - {ENTRY_MODULE}), core, sorted(folders), files)


def _run_python(command: list[str], environment: dict[str, str] | None = None) -> Any:
    """Run another interpreter, and return the Python literal on its last line of output."""
    done = subprocess.run(
        command, env=environment, capture_output=True, text=True, errors="replace"
    )
    if done.returncode:
        reason = done.stderr.strip().rpartition("\n")[2] or f"status {done.returncode}"
        raise UnsupportedError(
            f"the enclave does not load in a fresh interpreter ({reason}); install Glovebox into "
            "an environment of its own"
        )
    return ast.literal_eval(done.stdout.splitlines()[-1])


def _in_real_folder(file: str) -> str:
    """Resolve links in the folder only. The enclave opens the file by its own name, link or not."""
    return os.path.join(os.path.realpath(os.path.dirname(file)), os.path.basename(file))


def check_paths(paths: Iterable[str]) -> None:
    """Refuse a path that a manifest would read as template syntax, or as a list of paths."""
    for path in paths:
        if re.search(r"\{[{%#]|:", path) or not path.isprintable():
            raise UnsupportedError(f"a manifest cannot name {path!r}; install to a plainer path")
