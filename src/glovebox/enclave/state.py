"""What the handlers of requests work on: the state of the enclave, and of one connection."""

import functools
from typing import TYPE_CHECKING

from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from glovebox.enclave.activity import Clients
from glovebox.enclave.memory import Lease, Memory
from glovebox.enclave.planner import Plan
from glovebox.enclave.policy import Account, Accounts
from glovebox.enclave.store import Store
from glovebox.sealed.keys import TableKey

if TYPE_CHECKING:
    from glovebox.enclave.shares.links import Workers
    from glovebox.enclave.uploads import CheckpointUpload, TableUpload


class EnclaveState:
    def __init__(self, memory: Memory, workers: "Workers | None") -> None:
        self.memory, self.workers = memory, workers
        self.clients, self.accounts = Clients(memory), Accounts()
        self.grant_key = X25519PrivateKey.generate()
        self.new_router = None
        if workers:  # Without workers, the code for shares is never loaded and needs no trust.
            from glovebox.enclave.shares.routing import Router

            self.new_router = functools.partial(Router, workers)


class SessionState:
    def __init__(self, enclave: EnclaveState, store: Store) -> None:
        self.enclave, self.store = enclave, store
        self.router = enclave.new_router(store.pool, store.stop) if enclave.new_router else None
        self.plans: dict[int, tuple[Plan, Lease]] = {}
        self.upload: TableUpload | CheckpointUpload | None = None
        # The grant that this connection last loaded each table under.
        self.tables: dict[TableKey, Account] = {}
