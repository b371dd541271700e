"""Writes a sealed result. The enclave seals it in parts, and the host writes each at its offset."""

from collections.abc import Mapping
from typing import BinaryIO

from glovebox.client.runtime import Runtime
from glovebox.client.session import Handle
from glovebox.core.secret import Secret, node_of, type_of
from glovebox.rows.feed import Feed
from glovebox.rows.rowwise import RowWise
from glovebox.sealed.header import parse_header
from glovebox.sealed.offsets import array_offsets
from glovebox.wire.requests import ExportDataRequest, ExportStartRequest


def export(runtime: Runtime, values: Mapping[str, Secret], file: BinaryIO) -> None:
    session = runtime.session
    secrets = list(values.values())
    # Large values with one number of rows are computed together, in one pass.
    groups: dict[int, list[int]] = {}
    for place, secret in enumerate(secrets):
        if secret.ndim and secret.size and node_of(secret).handle() is None:
            groups.setdefault(len(secret), []).append(place)
    feeds = [
        (places, Feed(runtime, RowWise([secrets[place] for place in places])))
        for places in groups.values()
        if sum(type_of(secrets[place]).nbytes for place in places) > session.sizes.chunk
    ]
    rest = sorted(set(range(len(secrets))).difference(*[places for places, _ in feeds]))
    whole = runtime.handles([secrets[place] for place in rest])

    result = Handle(session)
    types = [(secret.dtype.name, secret.shape) for secret in secrets]
    under = [h.id for h in [*whole, *(h for _, feed in feeds for h in feed.handles)]]
    header = session.call(ExportStartRequest(result.id, list(values), types, under)).header
    file.write(header)
    offsets = array_offsets(parse_header(header))

    def write(places: list[int], handles: list[Handle]) -> None:
        for place, handle in zip(places, handles, strict=True):
            size, step = handle.type.size, session.sizes.piece // handle.type.dtype.itemsize
            file.seek(offsets[place])
            for start in range(0, max(size, 1), step):
                stop = min(start + step, size)
                reply = session.call(ExportDataRequest(result.id, place, handle.id, start, stop))
                offsets[place] += file.write(reply.data.data)

    write(rest, whole)
    for places, feed in feeds:
        for chunk in feed.chunks(feed.in_order()):
            write(places, chunk)
