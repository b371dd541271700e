"""The requests with which a host learns the enclave's memory limit, and reserves memory."""

from glovebox.core.types import require
from glovebox.enclave.memory import Reservation
from glovebox.enclave.policy import PUBLIC
from glovebox.enclave.state import SessionState
from glovebox.enclave.store import Stream
from glovebox.wire import requests as wire

_MAX_COUNT = 64  # For one connection.


class HostReservation(Reservation, Stream):
    """Memory that a host has reserved for work of many requests."""

    label = PUBLIC


def memory(state: SessionState, request: wire.MemoryRequest) -> wire.MemoryReply:
    return wire.MemoryReply(state.enclave.memory.limit, sharing=state.router is not None)


def reserve(state: SessionState, request: wire.ReserveRequest) -> wire.ReserveReply:
    pool = state.store.pool
    require(request.bytes >= 0, "a reservation cannot be negative")
    require(len(pool.reservations) < _MAX_COUNT, "this connection has too many reservations")
    size = min(request.bytes, pool.limit - pool.used)
    state.store.put_stream(request.id, HostReservation(pool, size))
    with pool.lock:
        return wire.ReserveReply(others=pool.parent.used - pool.claim, bytes=size)
