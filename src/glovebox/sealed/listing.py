"""What a result's or checkpoint's header says that it holds, as its reader is shown it."""

from typing import NamedTuple

from glovebox.sealed.description import LEGEND, MASK, Codes, result_contents
from glovebox.sealed.header import ArraySpec, Header


class ListedArray(NamedTuple):
    """`holds` is empty for plain numbers. If it `is_filtered`, it may open with fewer rows."""

    spec: ArraySpec
    holds: str
    is_filtered: bool

    @property
    def remark(self) -> str:
        return f", filtered: at most {self.spec.shape[0]:,} rows" if self.is_filtered else ""


def listed_arrays(header: Header) -> list[ListedArray]:
    """The arrays that `open` shows."""
    pairs = list(zip(header.arrays, result_contents(header), strict=True))
    masked = {spec.shape for spec, content in pairs if content == MASK}
    return [
        ListedArray(
            spec,
            "category" if isinstance(content, Codes) else content or "",
            spec.shape[:1] in masked,
        )
        for spec, content in pairs
        if content not in (LEGEND, MASK)
    ]
