"""Finds the files that an enclave loads, for `glovebox manifest`.

It runs as a program, in an interpreter set up like the enclave's. It imports all that serving can
need, and prints the modules and shared libraries. Whatever this file imports is listed too.
"""

import ast
import contextlib
import ctypes
import importlib
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from glovebox.cli import measured
from glovebox.core.threads import thread_count
from glovebox.wire import tls

# Packages whose imports inside functions are followed. NumPy's would lead to its build tools.
_SCANNED_PACKAGES = "glovebox.", "cryptography."
# What NumPy and Python import on first use, often from compiled code.
_LAZY_MODULES = "encodings.ascii", "encodings.idna", "numpy.ma", "numpy.rec", "numpy.strings"
_SPAWN_EVENTS = "os.fork", "os.posix_spawn", "os.system", "subprocess.Popen"


class _Library(ctypes.Structure):
    """The start of a dl_phdr_info."""

    _fields_ = (("address", ctypes.c_void_p), ("name", ctypes.c_char_p))


def _modules() -> dict[str, str]:
    """The file of each module that was read from one, without aliases."""
    files = {}
    for name, module in list(sys.modules.items()):
        # cryptography wraps some of its modules, and a wrapper has no spec.
        spec, file = getattr(module, "__spec__", None), getattr(module, "__file__", None)
        if file and (spec is None or (spec.has_location and spec.name == name)):
            files[name] = file
    return files


def _libraries() -> list[str]:
    """Loaded shared libraries, by the paths opened. Those are often links, which /proc resolves."""
    names = []

    def collect(library: Any, *_: object) -> int:
        names.append(library.contents.name.decode(errors="surrogateescape"))
        return 0

    arguments = ctypes.POINTER(_Library), ctypes.c_size_t, ctypes.c_void_p
    ctypes.CDLL(None).dl_iterate_phdr(ctypes.CFUNCTYPE(ctypes.c_int, *arguments)(collect), None)
    return [name for name in names if name.startswith("/")]


def _load_lazy_imports(module: ModuleType) -> None:
    """Run the imports inside a module's functions, and load the lazy NumPy modules it uses."""
    for node in _function_bodies(ast.parse(Path(str(module.__file__)).read_bytes())):
        with contextlib.suppress(ImportError, AttributeError):  # It would fail in the enclave too.
            match node:
                case ast.Import(names):
                    for alias in names:
                        __import__(alias.name)
                case ast.ImportFrom(source, names, level):
                    __import__(source or "", vars(module), {}, [a.name for a in names], level)
                case ast.Attribute(ast.Name("np"), name):
                    getattr(sys.modules["numpy"], name)


def _function_bodies(tree: ast.AST) -> Iterator[ast.AST]:
    for node in ast.iter_child_nodes(tree):
        is_function = isinstance(node, ast.FunctionDef | ast.Lambda)
        yield from ast.walk(node) if is_function else _function_bodies(node)


def main() -> None:
    spawns: list[str] = []
    sys.addaudithook(lambda event, _: spawns.append(event) if event in _SPAWN_EVENTS else None)
    sys.modules["cupy"] = None  # type: ignore[assignment]  # An enclave has no GPU arrays.
    args = measured.parser().parse_args()
    if args.core:
        measured.load_core(args.core)
    for name in _LAZY_MODULES:
        importlib.import_module(name)
    scanned: set[str] = set()
    while pending := {
        name
        for name, file in _modules().items()
        if name.startswith(_SCANNED_PACKAGES) and file.endswith(".py") and name not in scanned
    }:
        for name in sorted(pending):
            _load_lazy_imports(sys.modules[name])
        scanned |= pending
    tls.server_context()
    thread_count()
    print(ascii((_modules(), _libraries(), bool(spawns))))


if __name__ == "__main__":
    main()
