"""Where the records of a sealed file lie, for random access to it."""

from itertools import accumulate

from glovebox.sealed.header import Header
from glovebox.sealed.records import sealed_size


def block_span(header: Header, block: int) -> tuple[int, int]:
    """Where one block of a table's rows starts in the file, and its size there."""
    before = sealed_size(header.names_size) + block * sealed_size(header.record_size(1))
    return len(header.raw) + before, sealed_size(header.record_size(1 + block))


def array_offsets(header: Header) -> list[int]:
    """Where each array of a result or checkpoint starts in the file, then the file's size."""
    sizes = (sealed_size(header.record_size(index)) for index in range(header.records))
    return list(accumulate(sizes, initial=len(header.raw)))
