"""The requests about stored values: read them, free them, ask for their budget, or seal them."""

import numpy as np

from glovebox.core.types import require
from glovebox.enclave import policy
from glovebox.enclave.state import SessionState
from glovebox.sealed.checkpoint import seal_checkpoint
from glovebox.wire import codec
from glovebox.wire import requests as wire


def read(state: SessionState, request: wire.ReadRequest) -> wire.ReadReply:
    """Send values back as they are. That takes no memory, so a full enclave can do it."""
    values = list(map(state.store.get, request.ids))
    codec.check_size(0, sum(value.array.nbytes for value in values), codec.CAPS)
    policy.authorize([(value.label, value.array.nbytes) for value in values])
    return wire.ReadReply([value.array for value in values])


def free(state: SessionState, request: wire.FreeRequest) -> None:
    for id in request.ids:
        state.store.drop(id)
        state.plans.pop(id, None)


def budget(state: SessionState, request: wire.BudgetRequest) -> wire.BudgetReply:
    label = policy.join(map(state.store.label, request.ids))
    return wire.BudgetReply(*policy.bytes_left(label), policy.privacy_left(label))


def export(state: SessionState, request: wire.ExportRequest) -> wire.ExportReply:
    names, values = request.names, list(map(state.store.get, request.ids))
    require(len(set(names)) == len(names) == len(values), "each value needs a name of its own")
    label = policy.join(value.label for value in values)
    size = sum(value.array.nbytes for value in values)
    codec.check_size(0, size + size // 64 + codec.CAPS.map, codec.CAPS)
    state.store.borrow(2 * size)
    arrays = {name: value.array for name, value in zip(names, values, strict=True)}
    tables = [[account.grant.table for account in value.label] for value in values]
    pieces = seal_checkpoint(arrays, dict(zip(names, tables, strict=True)))
    with policy.void_grants_on_error(label):
        return wire.ExportReply(np.frombuffer(b"".join(pieces), np.uint8))
