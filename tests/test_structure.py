"""Rules for the source that the import contracts in pyproject.toml cannot state."""

import ast
from collections import defaultdict

import pytest
from support import ROOT

SOURCE = ROOT / "src" / "glovebox"
# Python's own, and documented despite the underscore.
STANDARD = {"_asdict", "_exit", "_fields", "_getframe", "_make", "_replace"}
# Where other libraries' underscored names may be used, so that an upgrade has few places to check.
ADAPTERS = {
    "primitives/numpy_kernels/lapack.py",
    *(path.relative_to(SOURCE).as_posix() for path in SOURCE.rglob("*internals.py")),
}


@pytest.fixture(scope="module")
def modules():
    paths = sorted(SOURCE.rglob("*.py"))
    return {path.relative_to(SOURCE).as_posix(): ast.parse(path.read_text()) for path in paths}


def is_underscored(name):
    return name.startswith("_") and not name.endswith("__")


def own_names(module):
    """Its functions and classes, their members, and what it assigns to `self`."""
    for node in ast.walk(module):
        match node:
            case ast.FunctionDef(name) | ast.ClassDef(name) | ast.Name(name, ast.Store()):
                yield name
            case ast.Attribute(ast.Name("self" | "cls"), name, ast.Store()):
                yield name
            case ast.Call(ast.Attribute(ast.Call(ast.Name("vars")), "update"), _, keywords):
                yield from (keyword.arg for keyword in keywords)


def used_names(module):
    for node in ast.walk(module):
        match node:
            case ast.Attribute(_, name):
                yield name
            case ast.Call(ast.Name("getattr" | "hasattr" | "setattr"), [_, ast.Constant(name), *_]):
                yield name


def imported_names(module):
    """Each part of every path that it imports from Glovebox."""
    for node in ast.walk(module):
        match node:
            case ast.ImportFrom(source, names, level) if level or source.startswith("glovebox"):
                yield from [*(source or "").split("."), *(alias.name for alias in names)]
            case ast.Import(names):
                ours = (alias.name for alias in names if alias.name.startswith("glovebox"))
                yield from (part for path in ours for part in path.split("."))


def borrowed_names(module):
    others = set(used_names(module)) - set(own_names(module)) - STANDARD
    return set(filter(is_underscored, others | set(imported_names(module))))


def test_no_module_uses_the_underscored_names_of_another(modules):
    ours = {name for path in modules.keys() - ADAPTERS for name in own_names(modules[path])}
    found = {path: borrowed_names(module) for path, module in modules.items()}
    for path in ADAPTERS:
        # These are the frameworks', though classes of ours use the same names.
        found[path] &= ours - {"_id", "_apply", "_version", "_schema"}
    assert {path: names for path, names in found.items() if names} == {}


@pytest.mark.parametrize(
    ("source", "names"),
    [
        ("def f(box): return box._session", {"_session"}),
        ("def f(secret): secret._mask = None", {"_mask"}),
        ("def f(secret): return getattr(secret, '_node', None)", {"_node"}),
        ("from glovebox.ops._tiles import tiles, _SIZE", {"_tiles", "_SIZE"}),
        ("import glovebox.ops._tiles", {"_tiles"}),
        ("class B(A):\n def f(self): return self._inherited", {"_inherited"}),
        ("class A:\n def f(self, other): self._own = other._own", set()),
    ],
)
def test_a_borrowed_name_is_found(source, names):
    assert borrowed_names(ast.parse(source)) == names


def test_no_two_classes_share_a_name(modules):
    homes = defaultdict(list)
    for path, module in modules.items():
        for node in ast.walk(module):
            if isinstance(node, ast.ClassDef):
                homes[node.name.lstrip("_")].append(path)
    assert {name: paths for name, paths in homes.items() if len(paths) > 1} == {}
