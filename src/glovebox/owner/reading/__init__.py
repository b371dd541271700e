"""Reading tables as people save them.

Nobody downstream can look at the data, so nobody would notice a misread. Ambiguous input therefore
raises a TableError that gives the line, the cause and the option that resolves it.
"""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from glovebox.owner.reading.cell_table import holds_cells, open_cells
from glovebox.owner.reading.options import ReadingOptions
from glovebox.owner.reading.source import TableSource
from glovebox.owner.reading.text import TextSource
from glovebox.owner.reading.typed import from_memory, from_parquet
from glovebox.sealed.header import Column


def read_table(source: Any, options: ReadingOptions, like: Mapping[str, Column]) -> TableSource:
    """Infer the types of a file or an in-memory table. Columns named in `like` keep their kind."""
    if holds_cells(source):
        return TextSource(open_cells(source, options), options, like)
    if isinstance(source, str | os.PathLike):
        return from_parquet(Path(source), options, like)
    return from_memory(source, options, like)
