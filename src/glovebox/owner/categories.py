"""Turning the text of a category column into codes."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa

from glovebox.owner.reading.source import changed_while_reading
from glovebox.sealed.table import UNSEEN


class Codebook:
    """The codes of one column. It counts the cells that it had no code for.

    `name_of_text` maps each text in the column to its category's name. The categories are `known`,
    if given, and otherwise those names in sorted order.
    """

    def __init__(self, name_of_text: Mapping[str, str], known: tuple[str, ...] | None) -> None:
        self.names = known or tuple(sorted(set(name_of_text.values())))
        # Some exports end each line with a full stop. Drop it only if no name matches a known
        # category with it, and every name matches one without it.
        stripped = {text: name.removesuffix(".") for text, name in name_of_text.items()}
        none_match = set(self.names).isdisjoint(name_of_text.values())
        self.dropped_full_stops = none_match and set(stripped.values()) <= set(self.names)
        name_of_text = stripped if self.dropped_full_stops else name_of_text
        self.unseen_names = len(set(name_of_text.values()).difference(self.names))
        self.unseen_cells = 0
        codes = {name: code for code, name in enumerate(self.names)}
        self._codes = {text: codes.get(name, UNSEEN) for text, name in name_of_text.items()}

    def encode(self, cells: pa.Array) -> np.ndarray:
        encoded = cells.dictionary_encode()
        try:
            lookup = np.array([self._codes[t] for t in encoded.dictionary.to_pylist()], np.int32)
        except KeyError:
            raise changed_while_reading() from None
        codes: np.ndarray = lookup[encoded.indices.to_numpy()]
        self.unseen_cells += int((codes == UNSEEN).sum())
        return codes
