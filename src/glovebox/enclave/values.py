"""The requests about stored values: read them, free them, or ask for their budget."""

from glovebox.enclave import policy
from glovebox.enclave.state import SessionState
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
    unit = max([("", 1), *((x.grant.policy.person, x.grant.policy.max_rows) for x in label)])
    return wire.BudgetReply(*policy.bytes_left(label), policy.privacy_left(label), unit)
