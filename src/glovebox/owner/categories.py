"""Turning the text of a category column into codes."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa

from glovebox.owner.reading.source import changed_while_reading
from glovebox.sealed.table import UNSEEN


class Codebook:
    """The codes of one column. It counts the cells that it had no code for.

    `spellings` maps each text in the column to its category's name. The categories are `known`,
    if given, and otherwise those names in sorted order.
    """

    def __init__(self, spellings: Mapping[str, str], known: tuple[str, ...] | None) -> None:
        self.names = known or tuple(sorted(set(spellings.values())))
        # Some exports end each line with a full stop. No name fits with it, and all without.
        bare = {text: name.removesuffix(".") for text, name in spellings.items()}
        self.dropped_stops = set(bare.values()) <= set(self.names) and set(self.names).isdisjoint(
            spellings.values()
        )
        spellings = bare if self.dropped_stops else spellings
        self.unseen_names = len(set(spellings.values()).difference(self.names))
        self.unseen_cells = 0
        codes = {name: code for code, name in enumerate(self.names)}
        self._codes = {text: codes.get(name, UNSEEN) for text, name in spellings.items()}

    def encode(self, cells: pa.Array) -> np.ndarray:
        encoded = cells.dictionary_encode()
        try:
            lookup = np.array([self._codes[t] for t in encoded.dictionary.to_pylist()], np.int32)
        except KeyError:
            raise changed_while_reading() from None
        codes: np.ndarray = lookup[encoded.indices.to_numpy()]
        self.unseen_cells += int((codes == UNSEEN).sum())
        return codes
