"""Finds the line of the user's code behind an op, an exception or a layer.

Nothing here runs until something is refused: TensorFlow keeps each op's stack anyway.
"""

import ast
import linecache
import sys
import sysconfig
import traceback
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

_LIBRARIES = ("glovebox", "keras", "numpy", "optree", "tensorflow", "wrapt")
_MAX_CANDIDATES = 3


class Line(NamedTuple):
    file: str
    number: int

    def __str__(self) -> str:
        return f"{self.file}:{self.number}"

    def quoted(self) -> str:
        code = linecache.getline(self.file, self.number).strip()
        return f"{self}: {code}" if code else str(self)


def is_users(file: str) -> bool:
    """Whether it belongs neither to Python nor to the libraries that trace a model."""
    path = Path(file)
    is_standard = path.is_relative_to(sysconfig.get_path("stdlib")) and not _is_installed(file)
    folders = [folder for name in _LIBRARIES for folder in _folders(name)]
    return not (is_standard or file.startswith("<frozen") or any(map(path.is_relative_to, folders)))


def innermost(frames: Iterable[Any]) -> Line | None:
    """The last of these frames that is the user's."""
    own = [Line(frame.filename, frame.lineno) for frame in frames if is_users(frame.filename)]
    return own[-1] if own else None


def raised_at(error: BaseException) -> Line | None:
    if converted := getattr(
        error, "ag_error_metadata", None
    ):  # AutoGraph's code is in other files.
        return innermost(reversed(converted.translated_stack))
    return innermost(traceback.extract_tb(error.__traceback__))


def depth_of_user() -> int:
    """The `stacklevel` at which a warning from the caller points at the user's code."""
    frames = reversed(traceback.extract_stack()[:-1])
    return next((depth for depth, f in enumerate(frames, 1) if is_users(f.filename)), 1)


def created_at(callee: str, given: str) -> list[Line]:
    """The lines that may have made a layer with this `given` name, if there are few.

    Keras keeps no record, and a model is often made before Glovebox's front end is imported. So
    this searches the source for calls of `callee`. The files on the stack come first.
    """
    running = [frame.filename for frame in traceback.extract_stack()]
    imported = [vars(m).get("__file__") for m in list(sys.modules.values()) if type(m) is type(sys)]
    others = [f for f in (*linecache.cache, *imported) if f and not _is_installed(f)]
    unnamed = []
    for files in (running, others):
        calls = [
            call for file in filter(is_users, dict.fromkeys(files)) for call in _calls(file, callee)
        ]
        if named := [line for line, name in calls if name == given]:
            return named if len(named) <= _MAX_CANDIDATES else []
        unnamed.append([line for line, name in calls if name is None])
    found = unnamed[0] or unnamed[1]
    return found if len(found) <= _MAX_CANDIDATES else []


def _calls(file: str, callee: str) -> Iterator[tuple[Line, Any]]:
    """Each call's line, and its `name=` if that is a literal."""
    if not file.endswith(".py") and file not in linecache.cache:
        return
    source = "".join(linecache.getlines(file))
    try:
        nodes = ast.walk(ast.parse(source if callee in source else ""))
    except SyntaxError:  # A notebook's cell, or a file that has been edited since.
        return
    for node in nodes:
        match node:
            case ast.Call(ast.Name(name) | ast.Attribute(_, name), _, keywords) if name == callee:
                given = {keyword.arg: keyword.value for keyword in keywords}.get("name")
                literal = given.value if isinstance(given, ast.Constant) else None
                yield Line(file, node.lineno), literal


def _folders(package: str) -> list[str]:
    """TensorFlow's `__path__` has other packages' folders too, so this goes by its file."""
    file = getattr(sys.modules.get(package), "__file__", None)
    return [str(Path(file).parent)] if file else []


def _is_installed(file: str) -> bool:
    return not {"site-packages", "dist-packages"}.isdisjoint(Path(file).parts)
