"""Answers to the parts of pandas that a Table does not have."""

from collections.abc import Mapping
from typing import Any

from glovebox.core.column_methods import by_each_name
from glovebox.errors import TableError, UnsupportedError

# Arguments of pandas that change nothing here: with these values, or with any.
_HARMLESS: dict[str, tuple[Any, ...]] = {
    "axis": (0, "index", "rows", None),
    "bins": (None,),
    "copy": (),
    "engine": (),
    "exclude": (None,),
    "ignore_index": (),
    "inplace": (False,),
    "kind": (),
    "key": (None,),
    "level": (None,),
    "limit": (None,),
    "skipna": (True,),
}
_PRIVATE = ("privacy", "ranges", "categories", "dry_run")
_ARGUMENTS = {
    **dict.fromkeys(_PRIVATE[1:], "It goes only with privacy="),
    "privacy": "docs/statistics.md lists the calls that do",
    "axis": "It works on rows only, since a table's columns are public and its cells are not",
    "bins": "Bin the column with gb.cut first, or use histogram with privacy=",
    "exclude": "Choose the columns first, with drop or loc",
    "inplace": "A table never changes, so keep the result: table = table.{}(...)",
    "key": "Assign the key as a column first",
    "range": "With privacy=, give it by column, as in ranges={{'age': (0, 100)}}",
    "name": "Rename the column afterwards, with rename",
    "skipna": "Gaps are always skipped. To find them, compare the count with the size",
}
_METHODS = by_each_name(
    {
        "apply applymap map eval transform": "Compute on whole columns, and give that to assign",
        "query": 'Write the condition on columns, as in table[table["age"] >= 18]',
        "iloc at iat take tail": 'Use head, or index a column, as in table["a"][5:]',
        "values to_numpy": 'table[["a", "b"]] is a matrix, and table.features([...]) a model\'s',
        "to_csv to_parquet to_excel to_dict to_pandas plot hist iterrows itertuples": (
            "Seal the table for its owner with box.export, or ask for a DataFrame with box.decrypt"
        ),
        "shape size empty": "len(table) counts all rows, and table.count() those that are kept",
        "dtypes info select_dtypes": "Print the table, or read table.schema",
        "index set_index sort_index reindex": "Rows have no labels. Use sort_values and merge",
        "join": "Use merge",
        "append": "Use gb.concat",
        "insert pop": "A table never changes. Use assign and drop",
        "replace": "Change a column with its where or mask, and give that to assign",
        "abs astype where mask clip round": "Call it on a column, and give that to assign",
        "nlargest nsmallest": "Use sort_values and head",
        "ffill bfill interpolate": "Use fillna",
        "sample": "Use split",
        "pivot pivot_table melt stack unstack": "Use groupby with several keys",
    }
)


def refuse_options(method: str, options: Mapping[str, Any]) -> None:
    """For the keywords that a method does not name itself."""
    for name, value in options.items():
        allowed = _HARMLESS.get(name)
        if allowed is None or (allowed and value not in allowed):
            remedy = _ARGUMENTS.get(name, "docs/tables.md and its links list the arguments")
            raise UnsupportedError(f"{method} does not take {name}=. {remedy.format(method)}")


def require_choice(name: str, value: Any, *choices: Any) -> None:
    if not any(type(value) is type(choice) and value == choice for choice in choices):
        raise TableError(f"{name} must be {' or '.join(map(repr, choices))}, not {value!r}")


def missing_attribute(name: str, is_column: bool) -> AttributeError:
    remedy = f"For the column, write table[{name!r}]" if is_column else _METHODS.get(name)
    return AttributeError(
        f"a Table has no {name!r}. {remedy or 'docs/tables.md lists what it has'}"
    )


def private_options(options: dict[str, Any]) -> dict[str, Any]:
    """Take `privacy=` and the keywords that go with it out of `options`. Empty if it is absent."""
    if options.get("privacy") is None:
        options.pop("privacy", None)
        return {}
    return {name: options.pop(name) for name in _PRIVATE if name in options}
