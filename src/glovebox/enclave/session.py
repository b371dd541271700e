"""Answers one connection's requests. Every field of a request is untrusted."""

import time
from collections.abc import Callable
from types import NoneType

import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from glovebox.core import program as programs
from glovebox.core.types import TensorType, check_shape, require
from glovebox.enclave import policy, streams
from glovebox.enclave.activity import Clients
from glovebox.enclave.dp import requests as private
from glovebox.enclave.executor import Frame, LoopSpec
from glovebox.enclave.memory import Lease, Memory, Reservation, out_of_memory, probe
from glovebox.enclave.planner import Plan, plan
from glovebox.enclave.policy import INTERNAL_ERROR, PUBLIC, Account, Accounts, void_grants_on_error
from glovebox.enclave.shares.links import Workers
from glovebox.enclave.shares.routing import Router
from glovebox.enclave.store import Store, Stream, Value
from glovebox.enclave.uploads import Restore, Upload
from glovebox.errors import EnclaveError, Error
from glovebox.sealed import TableKey, open_grant, parse_header, seal_checkpoint, seal_result
from glovebox.wire import codec
from glovebox.wire.codec import Message, NoRoomError, items

# Roughly what the enclave keeps for each value of a program that it has planned.
_BYTES_PER_VALUE = 1024
_MOST_RESERVATIONS = 64


class Shared:
    """What all connections of one enclave have in common."""

    def __init__(self, memory: Memory, workers: Workers) -> None:
        self.memory, self.workers = memory, workers
        self.clients, self.accounts = Clients(memory), Accounts()
        self.grant_key = X25519PrivateKey.generate()


class Workspace(Stream):
    """Memory that a host has reserved for work of many requests."""

    label = PUBLIC

    def __init__(self, store: Store, size: int) -> None:
        self._reservation = Reservation(store.pool, size)


class Session:
    def __init__(self, shared: Shared) -> None:
        self._shared = shared
        self._client = shared.clients.add()
        self._store = Store(self._client.pool)
        self._router = Router(shared.workers, self._client.pool, self._store.stop)
        self._sharing = bool(shared.workers.addresses)
        self._plans: dict[int, tuple[Plan, Lease]] = {}
        self._upload: Upload | Restore | None = None
        self._incoming: Lease | Message | None = None
        self._starved = False
        # The grant that this connection last loaded each table under.
        self._tables: dict[TableKey, Account] = {}

    def admit(self, size: int) -> bool:
        """Whether there is room for the arrays of the next request, until it is answered."""
        try:
            self._incoming = Lease(self._client.pool, size)
        except NoRoomError as refusal:
            self._incoming = self._no_room(refusal)
        self._client.in_request = isinstance(self._incoming, Lease)
        return self._client.in_request

    def answer(self, request: Message) -> Message | None:
        """The reply to a request, which may be a refusal. `free` gets none."""
        if isinstance(self._incoming, dict):
            return self._incoming
        try:
            kind = codec.field(request, "type", str)
            if kind not in REQUESTS:
                raise EnclaveError(f"this enclave knows no request {kind[:40]!r}")
            return REQUESTS[kind](self, request)
        except NoRoomError as refusal:
            return self._no_room(refusal)
        except MemoryError:
            return codec.encode_error(out_of_memory())
        except Error as error:
            return codec.encode_error(error)
        except Exception:
            return codec.encode_error(EnclaveError(INTERNAL_ERROR))

    def stop(self) -> None:
        self._store.stop.set()

    def end_request(self) -> None:
        self._store.end_request()
        if not self._starved:
            self._client.served_at = time.monotonic()
        self._incoming, self._starved, self._client.in_request = None, False, False

    def close(self) -> None:
        """Give all memory back now, whatever still refers to this object."""
        self.end_request()
        self._store.clear()
        self._plans.clear()
        self._router.close()
        self._upload = None
        self._shared.clients.remove(self._client)

    def _no_room(self, refusal: NoRoomError) -> Message:
        self._starved = True
        refusal.may_pass = refusal.shortfall <= self._shared.clients.in_passing_use(self._client)
        return codec.encode_error(refusal)

    def _memory(self, request: Message) -> Message:
        return {"limit": self._shared.memory.limit, "sharing": self._sharing}

    def _reserve(self, request: Message) -> Message:
        """Keep so many bytes for this connection, or all that it could have if it were alone."""
        id, size = codec.field(request, "id", int), codec.field(request, "bytes", int)
        require(size >= 0, "a reservation cannot be negative")
        pool, memory = self._client.pool, self._shared.memory
        require(len(pool.floors) < _MOST_RESERVATIONS, "this connection has too many reservations")
        self._store.put_stream(id, Workspace(self._store, min(size, pool.limit - pool.used)))
        with memory.lock:
            return {"others": memory.used - pool.claim}

    def _read(self, request: Message) -> Message:
        """Send values back as they are. That takes no memory, so a full enclave can do it."""
        values = list(map(self._store.get, items(request, "ids", int)))
        codec.check_size(0, sum(value.array.nbytes for value in values), codec.CAPS)
        policy.authorize([(value.label, value.array.nbytes) for value in values])
        return {"values": [value.array for value in values]}

    def _run(self, request: Message) -> Message:
        """Run a program. An output is kept under its id in `keep`, or sent back if it has none."""
        loop = _parse_loop(request)
        planned = self._plan(request, loop)
        inputs = [
            Value(item, PUBLIC) if isinstance(item, np.ndarray) else self._store.get(item)
            for item in items(request, "inputs", int, np.ndarray)
        ]
        keep = items(request, "keep", int, NoneType)
        types = _result_types(planned, loop, inputs)
        require(len(keep) == len(types), f"the program has {len(types)} outputs")
        returned = [place for place, id in enumerate(keep) if id is None]
        codec.check_size(0, sum(types[place].nbytes for place in returned), codec.CAPS)
        working = sum(planned.sizes) + planned.scratch
        # All at once, so that a refusal gives the whole need.
        self._store.pool.require(working + sum(type.nbytes for type in types))
        leases = [self._store.lease(type.nbytes) for type in types]
        self._store.borrow(working)
        if loop:  # The other runs' outputs are among their buffers.
            probe(working + sum(type.nbytes for type in types[loop.carried :]))

        given, carried = [value.label for value in inputs], loop.carried if loop else 0
        labels = policy.propagate(planned.program, given, carried)
        policy.require_live(policy.join(given))
        policy.authorize([(labels[place], types[place].nbytes) for place in returned])
        shared = self._router.bind(planned, given, carried)
        with void_grants_on_error(policy.join(given)):
            frame = Frame(planned, [value.array for value in inputs], shared, self._store.stop)
            arrays = frame.run_loop(loop) if loop else frame.run()
        for id, array, label, lease in zip(keep, arrays, labels, leases, strict=True):
            if id is None:
                self._store.hold(lease)
            else:
                self._store.put(id, Value(array, label, lease))
        return {
            "values": [arrays[place] for place in returned],
            "free": [policy.is_free(label) for label in labels],
            "news": self._router.news(),
        }

    def _routes(self, request: Message) -> Message:
        """Where a run's large products would go. Inputs that would be sent with it are None."""
        loop = _parse_loop(request)
        planned, ids = self._plan(request, loop), items(request, "inputs", int, NoneType)
        require(len(ids) == len(planned.program.inputs), "these are not the program's inputs")
        given = [PUBLIC if id is None else self._store.get(id).label for id in ids]
        return {"lines": self._router.explain(planned, given, loop.carried if loop else 0)}

    def _plan(self, request: Message, loop: LoopSpec | None) -> Plan:
        id = codec.field(request, "program", int)
        owned = loop.carried + loop.scanned if loop else 0
        if "define" in request:
            program = programs.decode(request["define"])
            types = programs.check(program)
            require(owned <= len(program.inputs), "the loop names more inputs than there are")
            lease = self._store.lease(_BYTES_PER_VALUE * len(types))
            self._plans[id] = plan(program, types, owned, self._sharing), lease
        if id not in self._plans or self._plans[id][0].owned != owned:
            raise EnclaveError(f"this connection has no program {id} for such a run")
        return self._plans[id][0]

    def _free(self, request: Message) -> None:
        for id in items(request, "ids", int):
            self._store.drop(id)
            self._plans.pop(id, None)

    def _load(self, request: Message) -> Message:
        """Start taking in a table. `load_data` requests bring the rest of its file."""
        self._upload = None
        grant = open_grant(codec.field(request, "grant", bytes), self._shared.grant_key)
        header = parse_header(codec.field(request, "header", bytes))
        account = self._shared.accounts.find(grant)
        policy.require_live(frozenset([account]))
        ids, streamed = items(request, "ids", int), request.get("streamed") is True
        self._upload = Upload(header, account, ids, self._store, streamed)
        self._tables[grant.table] = account
        return {}

    def _restore(self, request: Message) -> Message:
        """Start taking in a checkpoint, under the grants of the tables that are loaded here."""
        self._upload = None
        header = parse_header(codec.field(request, "header", bytes))
        self._upload = Restore(header, self._tables, items(request, "ids", int), self._store)
        return {}

    def _load_data(self, request: Message) -> Message:
        """The next bytes of the file, or no bytes at its end."""
        upload, self._upload = self._upload, None
        if upload is None:
            raise EnclaveError("no table or checkpoint is being loaded")
        if data := codec.blob(request, "data"):
            upload.feed(data)
            self._upload = upload
            return {}
        return {"free": [policy.is_free(label) for label in upload.finish()]}

    def _budget(self, request: Message) -> Message:
        label = policy.join(map(self._store.label, items(request, "ids", int)))
        left, kind = policy.bytes_left(label)
        return {"bytes": left, "kind": kind, "privacy": policy.privacy_left(label)}

    def _export(self, request: Message) -> Message:
        """Seal values under the keys of all their tables. The host learns only their shapes."""
        names = items(request, "names", str)
        values = [self._store.get(id) for id in items(request, "ids", int)]
        require(len(set(names)) == len(names) == len(values), "each value needs a name of its own")
        label = policy.join(value.label for value in values)
        size = sum(value.array.nbytes for value in values)
        codec.check_size(0, size + size // 64 + codec.CAPS.map, codec.CAPS)
        self._store.borrow(2 * size)
        arrays = {name: value.array for name, value in zip(names, values, strict=True)}
        if request.get("checkpoint") is True:
            tables = [[account.grant.table for account in value.label] for value in values]
            pieces = seal_checkpoint(arrays, dict(zip(names, tables, strict=True)))
        else:
            pieces = seal_result(arrays, [account.grant.table for account in label])
        with void_grants_on_error(label):
            file = np.frombuffer(b"".join(pieces), np.uint8)
        return {"file": file}


Handler = Callable[[Session, Message], Message | None]


def _on_store(handler: Callable[[Store, Message], Message]) -> Handler:
    return lambda session, request: handler(session._store, request)


# Every kind of request. The two-world test fails for one that its sessions do not make.
REQUESTS: dict[str, Handler] = {
    "run": Session._run,
    "read": Session._read,
    "routes": Session._routes,
    "free": Session._free,
    "load": Session._load,
    "restore": Session._restore,
    "load_data": Session._load_data,
    "budget": Session._budget,
    "export": Session._export,
    "memory": Session._memory,
    "reserve": Session._reserve,
    **{kind: _on_store(handler) for kind, handler in (streams.HANDLERS | private.HANDLERS).items()},
}


def _parse_loop(request: Message) -> LoopSpec | None:
    if request.get("loop") is None:
        return None
    numbers = items(request, "loop", int)
    require(len(numbers) == 3 and numbers[0] > 0 and min(numbers) >= 0, "malformed loop")
    return LoopSpec(*numbers)


def _result_types(planned: Plan, loop: LoopSpec | None, inputs: list[Value]) -> list[TensorType]:
    """Check the inputs against the program, and give the types of what the run returns."""
    expected = list(planned.program.inputs)
    results = [planned.types[output] for output in planned.program.outputs]
    if loop:
        carried, scanned = slice(loop.carried), slice(loop.carried, planned.owned)
        require(results[carried] == expected[carried], "carried state must keep its type")
        expected[scanned] = map(loop.widen, expected[scanned])
        results[loop.carried :] = map(loop.widen, results[loop.carried :])
        for type in results:
            check_shape(type.shape)
    require(len(inputs) == len(expected), f"the program takes {len(expected)} inputs")
    for place, (value, type) in enumerate(zip(inputs, expected, strict=True)):
        if (value.array.shape, value.array.dtype) != type:
            require(False, f"input {place} must be {type}")
    return results
