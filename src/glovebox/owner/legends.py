"""Reads the category names that a result carries. The host laid them out, so they are checked."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from glovebox.owner.chunked_reader import LazyArray
from glovebox.sealed.description import Codes, Content, NameList
from glovebox.sealed.fields import malformed
from glovebox.sealed.records import encode_array
from glovebox.sealed.table import UNSEEN


class ResultNames:
    """`names` holds each of a result's lists of names once, end to end."""

    def __init__(self, contents: Sequence[Content], arrays: Sequence[LazyArray]) -> None:
        by_legend: dict[int, list[NameList]] = {}
        for own in dict.fromkeys(x for c in contents if isinstance(c, Codes) for x in c):
            by_legend.setdefault(own.legend, []).append(own)
        lists = [own for same in by_legend.values() for own in same]
        self._firsts = dict(zip(lists, accumulate([0, *(x.size for x in lists)]), strict=False))
        self.names = [name for at, same in by_legend.items() for name in _read(arrays[at], same)]

    def renumbered(self, codes: LazyArray, content: Codes) -> LazyArray:
        """The codes as indices of `names`. One that has no name stays out of range."""
        offsets = np.cumsum([0, *(own.size for own in content)])
        shifts = np.array([self._firsts[own] for own in content]) - offsets[:-1]

        def read(start: int, stop: int) -> np.ndarray:
            found = codes.read(start, stop)
            shifted = found + shifts[offsets[1:-1].searchsorted(found, "right")]
            named = (found >= 0) & (found < offsets[-1])
            return np.where(named, shifted, np.where(found == UNSEEN, UNSEEN, len(self.names)))

        return LazyArray(codes.shape, offsets.dtype, read)


def _read(legend: LazyArray, lists: Sequence[NameList]) -> list[str]:
    """Lists and names that overlap could take any amount of memory, so their sizes must add up."""
    data = bytes(encode_array(legend.whole()))
    words = np.frombuffer(data, "<u4")
    if 2 * sum(own.size for own in lists) > len(words):
        raise malformed("legend")
    spans = np.concatenate([words[own.start :][: 2 * own.size] for own in lists]).astype(np.int64)
    starts, stops = spans[::2], spans[1::2]
    if (starts > stops).any() or stops.max() > len(data) or (stops - starts).sum() > len(data):
        raise malformed("legend")
    try:
        return [data[a:b].decode() for a, b in zip(starts.tolist(), stops.tolist(), strict=True)]
    except UnicodeDecodeError:
        raise malformed("legend") from None
