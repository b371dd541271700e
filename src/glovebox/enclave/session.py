"""One connection: admits each request, hands it to its handler, and turns errors into refusals."""

import time
from collections.abc import Callable
from typing import Any

from glovebox.enclave import reservations, runs, streams, uploads, values
from glovebox.enclave.dp import requests as dp
from glovebox.enclave.memory import Lease, out_of_memory
from glovebox.enclave.policy import INTERNAL_ERROR
from glovebox.enclave.state import EnclaveState, SessionState
from glovebox.enclave.store import Store
from glovebox.errors import EnclaveError, Error
from glovebox.wire import codec
from glovebox.wire import requests as wire
from glovebox.wire.codec import Message, NoRoomError
from glovebox.wire.records import Record

# A request's fields have the right types when its handler gets it. Their values are untrusted.
HANDLERS: dict[type, Callable[[SessionState, Any], Record | None]] = {
    wire.MemoryRequest: reservations.memory,
    wire.ReserveRequest: reservations.reserve,
    wire.RunRequest: runs.run,
    wire.RoutesRequest: runs.routes,
    wire.ReadRequest: values.read,
    wire.FreeRequest: values.free,
    wire.BudgetRequest: values.budget,
    wire.ExportRequest: streams.export,
    wire.LoadRequest: uploads.load,
    wire.RestoreRequest: uploads.restore,
    wire.LoadDataRequest: uploads.load_data,
    wire.NamesRequest: uploads.names,
    wire.FetchRequest: streams.fetch,
    wire.FetchDataRequest: streams.fetch_data,
    wire.SpoolRequest: streams.spool,
    wire.SpoolDataRequest: streams.spool_data,
    wire.ExportStartRequest: streams.export_start,
    wire.ExportDataRequest: streams.export_data,
    wire.PrivateRequest: dp.private,
    wire.PrivateStepsRequest: dp.private_steps,
    wire.MeasureRequest: dp.measure,
    wire.MeasureRowsRequest: dp.measure_rows,
}


class EnclaveSession:
    def __init__(self, enclave: EnclaveState) -> None:
        self._clients, self._client = enclave.clients, enclave.clients.add()
        self._state = SessionState(enclave, Store(self._client.pool))
        self._incoming: Lease | Message | None = None
        self._refused_for_memory = False

    def admit(self, size: int) -> bool:
        """Whether there is room for the arrays of the next request, until it is answered."""
        try:
            self._incoming = Lease(self._client.pool, size)
        except NoRoomError as refusal:
            self._incoming = self._no_room(refusal)
        self._client.in_request = isinstance(self._incoming, Lease)
        return self._client.in_request

    def answer(self, message: Message) -> Message | None:
        """The reply to a request, which may be a refusal. `free` gets none."""
        if isinstance(self._incoming, dict):
            return self._incoming
        try:
            request = wire.parse_request(message)
            reply = HANDLERS[type(request)](self._state, request)
            return None if reply is None else reply.to_message()
        except NoRoomError as refusal:
            return self._no_room(refusal)
        except MemoryError:
            return codec.encode_error(out_of_memory())
        except Error as error:
            return codec.encode_error(error)
        except Exception:
            return codec.encode_error(EnclaveError(INTERNAL_ERROR))

    def stop(self) -> None:
        self._state.store.stop.set()

    def end_request(self) -> None:
        self._state.store.end_request()
        if not self._refused_for_memory:
            self._client.served_at = time.monotonic()
        self._incoming, self._refused_for_memory, self._client.in_request = None, False, False

    def close(self) -> None:
        """Give all memory back now, whatever still refers to this object."""
        self.end_request()
        self._state.store.clear()
        self._state.plans.clear()
        if self._state.router:
            self._state.router.close()
        self._state.upload = None
        self._clients.remove(self._client)

    def _no_room(self, refusal: NoRoomError) -> Message:
        self._refused_for_memory = True
        refusal.may_pass = refusal.shortfall <= self._clients.held_by_others_at_work(self._client)
        return codec.encode_error(refusal)
