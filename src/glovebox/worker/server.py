"""A worker listens as an enclave does, with the same greeting, token and limits."""

import numpy as np

from glovebox.enclave.memory import Memory, default_limit
from glovebox.enclave.server import Listener
from glovebox.wire.handshake import WorkerWelcome
from glovebox.worker import ring
from glovebox.worker.session import WorkerSession


class Worker(Listener):
    """Its key is made here and never stored, so after a restart no grant names it."""

    role = "worker"
    token_variable = "GLOVEBOX_WORKER_TOKEN"

    def __init__(self, address: str, token: str | None = None, memory: int | None = None) -> None:
        super().__init__(address, token)
        self._xp, limit = ring.find_device(), default_limit()
        self.on_gpu = self._xp is not np
        if self.on_gpu:
            limit = min(limit, self._xp.cuda.Device().mem_info[0] * 3 // 4)
        self._memory = Memory(memory or limit)

    def welcome(self) -> WorkerWelcome:
        return WorkerWelcome(worker=True)

    def session(self) -> WorkerSession:
        return WorkerSession(self._xp, self._memory)
