"""A schema's JSON: finding it in a file, and taking its properties with their types checked."""

import json
from collections import Counter
from collections.abc import Mapping
from typing import Any

from glovebox.errors import TableError
from glovebox.owner.reading.source import format_names
from glovebox.sealed.files import StrPath

_MAX_FILE_SIZE = 1 << 26
_TYPE_NAMES = {
    str: "a text in quotes",
    bool: "true or false",
    int: "a whole number",
    list: "a list in brackets",
    dict: "an object in braces",
}


class Properties:
    """A JSON object that knows which of its properties have been taken. `where` starts messages."""

    def __init__(self, value: Any, where: str) -> None:
        if not isinstance(value, Mapping):
            raise TableError(f"{where} must be {_TYPE_NAMES[dict]}.")
        self.where, self._left = where, {k: v for k, v in value.items() if v is not None}

    def take(self, name: str, kind: type = object, default: Any = None) -> Any:
        if name not in self._left:
            return default
        value = self._left.pop(name)
        value = list(value) if isinstance(value, tuple) else value
        if not isinstance(value, kind) or (kind is int and isinstance(value, bool)):
            raise self.error(f"{name} must be {_TYPE_NAMES[kind]}.")
        return value

    def choice(self, name: str, choices: tuple[str, ...], default: str | None = None) -> Any:
        value = self.take(name, str, default)
        if value != default and value not in choices:
            raise self.error(f"{name} is {value!r}, but must be one of {', '.join(choices)}.")
        return value

    def values(self, name: str) -> list[Any] | None:
        """A list, each of whose items may be wrapped as {"value": ..., "label": ...}."""
        if (items := self.take(name, list)) is None:
            return None
        return [item.get("value") if isinstance(item, Mapping) else item for item in items]

    def texts(self, name: str, default: tuple[str, ...]) -> tuple[str, ...]:
        if (items := self.values(name)) is None:
            return default
        if not all(type(item) in (str, int) for item in items):
            raise self.error(f'{name} must list texts in quotes, as in ["", "-9.5"].')
        return tuple(map(str, items))

    def left(self) -> list[str]:
        """The properties that nothing has taken."""
        return list(map(str, self._left))

    def error(self, problem: str) -> TableError:
        return TableError(f"{self.where}: {problem}")


def read_json(path: StrPath, what: str = "schema", max_size: int = _MAX_FILE_SIZE) -> Any:
    with open(path, "rb") as stream:
        data = stream.read(max_size + 1)
    if len(data) > max_size:
        raise TableError(f"A {what} may take {max_size >> 20} MiB. Check that this is one.")
    try:
        document = json.loads(data, object_pairs_hook=_without_repeats)
        json.dumps(document, ensure_ascii=False).encode()  # JSON can escape half of a character.
        return document
    except json.JSONDecodeError as error:
        raise TableError(
            f"Line {error.lineno}, character {error.colno}, is not valid JSON ({error.msg}). Check "
            f"the commas and quotes there. A {what} in YAML must be converted to JSON."
        ) from None
    except (ValueError, RecursionError):
        raise TableError(f"This is not JSON in UTF-8. Give a {what}, saved as UTF-8.") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if repeated := [
        name for name, count in Counter(name for name, _ in pairs).items() if count > 1
    ]:
        raise TableError(f"An object has {format_names(repeated)} twice. Keep one.")
    return dict(pairs)


def find_schema(document: Any, notes: list[str]) -> Properties:
    """The document itself, or the schema in a Data Resource or in a package of one resource."""
    found = Properties(document, "The schema")
    if "fields" in found.left():
        return found
    if (resources := found.take("resources", list)) is not None:
        if len(resources) != 1:
            raise TableError(
                f"This data package has {len(resources)} resources. Save the schema of one in a "
                "file of its own."
            )
        found = Properties(resources[0], "The resource")
    if (schema := found.take("schema")) is None:
        raise TableError(
            'This has no "fields", so it is no Table Schema. `glovebox schema` makes one.'
        )
    if isinstance(schema, str):
        raise TableError(f"This resource keeps its schema in {schema!r}. Give that file.")
    unread = ["dialect"] if found.take("dialect") else []
    unread += ["encoding"] if found.take("encoding") not in (None, "utf-8", "utf-8-sig") else []
    if unread:
        notes.append(
            f"The resource's {' and '.join(unread)} went unused. Only flags such as --separator, "
            "--skip-rows and --encoding set how the file is read."
        )
    return Properties(schema, "The schema")
