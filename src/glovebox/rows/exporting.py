"""Writes a sealed result. The enclave seals it in parts, and the host writes each at its offset."""

from collections.abc import Mapping
from typing import BinaryIO

import numpy as np

from glovebox.client.runtime import Runtime
from glovebox.client.session import Handle
from glovebox.core.secret import Secret, constant, node_of, type_of
from glovebox.core.types import INT64
from glovebox.ops.meaning import meaning_of
from glovebox.ops.select import where
from glovebox.rows.feed import Feed
from glovebox.rows.rowwise import RowWise
from glovebox.sealed.description import LEGEND, NO_CODE, Codes, Content, describe_result
from glovebox.sealed.header import parse_header
from glovebox.sealed.offsets import array_offsets
from glovebox.wire.requests import ExportDataRequest, ExportStartRequest


def export(runtime: Runtime, values: Mapping[str, Secret], file: BinaryIO) -> None:
    session = runtime.session
    contents, legends = _contents(list(values.values()))
    secrets = list(map(_with_gaps_marked, values.values()))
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
    names, types = list(values), [(secret.dtype.name, secret.shape) for secret in secrets]
    for legend in legends:
        names.append(_unused_name(f"{LEGEND} {len(names)}", values))
        types.append((INT64.name, (-(-len(legend) // INT64.itemsize),)))
    under = [h.id for h in [*whole, *(h for _, feed in feeds for h in feed.handles)]]
    request = ExportStartRequest(result.id, names, types, under, describe_result(contents))
    header = session.call(request).header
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
    step = session.sizes.piece // INT64.itemsize * INT64.itemsize
    for place, legend in enumerate(legends, len(secrets)):
        for done in range(0, len(legend), step):
            piece = legend[done : done + step]
            words = np.frombuffer(piece + bytes(-len(piece) % INT64.itemsize), "<i8")
            write([place], session.upload([words.astype(INT64, copy=False)]))


def _contents(secrets: list[Secret]) -> tuple[list[Content], list[bytes]]:
    """What each array of the result holds, and the legends that follow those of the Secrets."""
    contents: list[Content] = []
    legends: dict[bytes, int] = {}
    for meaning in map(meaning_of, secrets):
        if meaning is None or meaning.kind == "features":
            contents.append(None)
        elif meaning.kind == "category":
            legend = legends.setdefault(meaning.legend, len(secrets) + len(legends))
            contents.append(Codes(legend, meaning.column))
        else:
            contents.append(meaning.kind)
    return [*contents, *[LEGEND] * len(legends)], list(legends)


def _with_gaps_marked(secret: Secret) -> Secret:
    """The zero that a lookup reads out of range would open as the first category, or as 1970."""
    if (meaning := meaning_of(secret)) is None or meaning.found is None:
        return secret
    if meaning.kind == "category":
        gap = constant(NO_CODE, secret.dtype)
    else:
        gap = constant(np.nan if secret.dtype.kind == "f" else np.iinfo(INT64).min)
    return where(Secret(meaning.found), secret, gap)


def _unused_name(name: str, taken: Mapping[str, Secret]) -> str:
    while name in taken:
        name += "_"
    return name
