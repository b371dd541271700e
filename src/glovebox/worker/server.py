"""A worker listens as an enclave does, with the same greeting, token and limits."""

import contextlib
import os

import numpy as np

from glovebox.enclave.memory import Memory, default_limit
from glovebox.enclave.server import Listener
from glovebox.wire import codec
from glovebox.wire.bulk import BulkSocket
from glovebox.wire.channel import Channel
from glovebox.wire.handshake import WorkerWelcome
from glovebox.wire.products import LinkKey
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

    def greet(self, channel: Channel, cleanup: contextlib.ExitStack) -> bool:
        """The last message through TLS is a fresh key, which protects all later ones."""
        if admitted := super().greet(channel, cleanup):
            key = os.urandom(32)
            channel.send(codec.encode(LinkKey(key).to_message()))
            channel.socket = cleanup.enter_context(BulkSocket(channel.socket, key, is_worker=True))
        return admitted

    def welcome(self) -> WorkerWelcome:
        return WorkerWelcome(worker=True)

    def session(self) -> WorkerSession:
        return WorkerSession(self._xp, self._memory)
