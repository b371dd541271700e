"""What a Table holds. Filters, groups and joins are functions from Relations to Relations."""

from collections.abc import Mapping
from dataclasses import dataclass

from glovebox.client.runtime import Runtime
from glovebox.core.secret import Secret


@dataclass(frozen=True, eq=False)
class Relation:
    """Named columns with one public number of rows, of which a secret `mask` keeps some.

    The columns carry no mask themselves, and a dropped row may hold anything. A column's `Meaning`
    says whether it holds ids, categories or times. Without a mask, every row counts.
    """

    runtime: Runtime
    columns: Mapping[str, Secret]
    mask: Secret | None = None

    @property
    def rows(self) -> int:
        return len(next(iter(self.columns.values())))
