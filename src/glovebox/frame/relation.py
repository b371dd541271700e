"""What a Table holds. Filters, groups and joins are functions from Relations to Relations."""

import difflib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from glovebox.client.runtime import Runtime
from glovebox.core.secret import Secret
from glovebox.errors import TableError


@dataclass(frozen=True, eq=False)
class Relation:
    """Named columns with one public number of rows, of which a secret `mask` keeps some.

    The columns carry no mask themselves, and a dropped row may hold anything. A column's `Meaning`
    says whether it holds ids, categories or times. Without a mask, every row counts. The columns
    in `index` label the rows, as a group-by's keys do, and become a DataFrame's index.
    """

    runtime: Runtime
    columns: Mapping[str, Secret]
    mask: Secret | None = None
    index: tuple[str, ...] = ()

    @property
    def rows(self) -> int:
        return len(next(iter(self.columns.values())))

    @property
    def values(self) -> list[str]:
        """The names of the columns that do not label the rows."""
        return [name for name in self.columns if name not in self.index]

    @property
    def secrets(self) -> list[Secret]:
        """The columns, and then the mask if there is one."""
        return [*self.columns.values(), *([] if self.mask is None else [self.mask])]

    def with_secrets(self, secrets: Sequence[Secret]) -> "Relation":
        """The same names for other values, which are in the order of `secrets`."""
        mask = None if self.mask is None else secrets[len(self.columns)]
        return replace(self, columns=dict(zip(self.columns, secrets, strict=False)), mask=mask)

    def known(self, name: Any) -> str:
        """`name`, if a column has it. Raises TableError."""
        if not isinstance(name, str) or name not in self.columns:
            close = [own for own in self.columns if own.casefold() == str(name).casefold()]
            close += difflib.get_close_matches(str(name), self.columns, 1)
            names = list(self.columns)
            shown = ", ".join(names if len(names) <= 12 else [*names[:9], "...", *names[-2:]])
            hint = f"did you mean {close[0]!r}?" if close else f"it has {shown}"
            raise TableError(f"the table has no column {name!r}; {hint}")
        return name

    def several(self, names: Any) -> list[str]:
        """One name or more, as a list. Raises TableError."""
        if isinstance(names, Secret) or not isinstance(names, Iterable):
            raise TableError(
                "a table is indexed by column names, or by a condition. For rows by position, "
                'index a column: table["age"][:10]'
            )
        found = [self.known(name) for name in ([names] if isinstance(names, str) else names)]
        if not found:
            raise TableError("name at least one column")
        return found
