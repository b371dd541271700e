"""A table's public facts, for a terminal and for a notebook."""

import html
from collections.abc import Sequence

from glovebox.errors import Error
from glovebox.frame.budget import budget_of
from glovebox.frame.relation import Relation
from glovebox.sealed.header import Column
from glovebox.sealed.text import TextColumn

_HEADINGS = ("column", "holds", "public")
# The columns that are listed, the names that are shown of each, and the characters of any text.
_MAX_COLUMNS, _MAX_NAMES, _MAX_TEXT = 30, 4, 32


def as_text(relation: Relation, schema: Sequence[Column]) -> str:
    rows = _rows(schema)
    widths = [max(len(row[place]) for row in rows) for place in range(len(_HEADINGS))]
    lines = ["  " + "  ".join(map(str.ljust, row, widths)) for row in rows]
    return "\n".join([_title(relation), *map(str.rstrip, lines), *_notes(relation)])


def as_html(relation: Relation, schema: Sequence[Column]) -> str:
    def cells(tag: str, row: Sequence[str]) -> str:
        # A notebook would typeset what stands between two dollar signs.
        texts = (html.escape(text).replace("$", "<span>$</span>") for text in row)
        return "".join(f'<{tag} style="text-align: left">{text}</{tag}>' for text in texts)

    body = "".join(f"<tr>{cells('td', row)}</tr>" for row in _rows(schema))
    return (
        f"<div>{cells('p', [_title(relation)])}<table><thead><tr>{cells('th', _HEADINGS)}</tr>"
        f"</thead><tbody>{body}</tbody></table>{cells('p', _notes(relation))}</div>"
    )


def _title(relation: Relation) -> str:
    most = "" if relation.mask is None else "at most "
    return f"Table({most}{_many(relation.rows, 'row')}, {_many(len(relation.columns), 'column')})"


def _notes(relation: Relation) -> list[str]:
    filtered = "Filtered: len() counts dropped rows too, and count() is the secret number kept."
    return [*[filtered] * (relation.mask is not None), f"Budget: {_budget(relation)}"]


def _budget(relation: Relation) -> str:
    if relation.runtime.closed:
        return "unknown, as the connection to the enclave is closed."
    try:
        budget = budget_of(relation)
    except Error as error:
        return f"unknown: {error}"
    if budget.open:
        return "open, so anything can be decrypted."
    parts = [f"{_many(budget.reveal_bytes, 'byte')} to decrypt"] * bool(budget.reveal_bytes)
    parts += [f"epsilon {budget.epsilon:.4g}, delta {budget.delta:.4g}"] * bool(budget.epsilon)
    return f"{'; '.join(parts)}." if parts else "none, so results can only be exported."


def _rows(schema: Sequence[Column]) -> list[tuple[str, ...]]:
    if len(schema) <= _MAX_COLUMNS:
        return [(_shown(column.name), _holds(column), _public(column)) for column in schema]
    head, tail = schema[: _MAX_COLUMNS - 10], schema[-5:]
    rest = f"{len(schema) - len(head) - len(tail):,} more, in table.schema"
    return [*_rows(head), ("...", "", rest), *_rows(tail)]


def _holds(column: Column) -> str:
    if column.kind == "id":
        return "id"
    if column.kind == "text":
        return f"text, {column.shape[0]:,} tokens"
    if column.categories:
        return _many(column.categories, "category", "categories")
    return f"{column.temporal or column.dtype}{f' {list(column.shape)}' if column.shape else ''}"


def _public(column: Column) -> str:
    if names := column.category_names:
        shown = [repr(_cut(name)) for name in names[:_MAX_NAMES]]
        return ", ".join(shown + ["..."] * (len(names) > _MAX_NAMES))
    if isinstance(column, TextColumn):
        return str(column.tokenizer)
    if column.range:
        return "{:.15g} to {:.15g}".format(*column.range) + " seconds" * bool(column.temporal)
    return ""


def _shown(text: str) -> str:
    """A control character in the owner's text must not reach a terminal."""
    return _cut(text) if text.isprintable() else repr(_cut(text))


def _cut(text: str) -> str:
    return text if len(text) <= _MAX_TEXT else text[: _MAX_TEXT - 3] + "..."


def _many(count: int, one: str, several: str = "") -> str:
    return f"{count:,} {one if count == 1 else several or one + 's'}"
