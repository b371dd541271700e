"""What runs in Ray's processes: a member beside its enclave, and a reader of the driver's files."""

import ctypes
import functools
import os
import signal
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import ray
from ray.exceptions import RayError

from glovebox.client.connection import Connection
from glovebox.client.embedded import Child
from glovebox.client.runtime import Runtime
from glovebox.client.seat import MemberLostError, Seat, enclave_loss
from glovebox.client.team import Orders, replace_in
from glovebox.core.types import Array
from glovebox.errors import EnclaveError
from glovebox.pooling.lead import Contact
from glovebox.pooling.tables import SealedFile, find_file
from glovebox.rows.reductions import reduce_streams
from glovebox.wire.tls import format_address

_PR_SET_PDEATHSIG = 1
# Seconds between two looks at the driver's orders, while a job waits for its input.
_PATIENCE = 0.05


class EnclaveOptions(NamedTuple):
    threads: int
    memory: int | None
    start_timeout: float


class Awaited(NamedTuple):
    """Another job's result, in the object store."""

    rank: int | None
    reference: Any


class Failure(NamedTuple):
    """What the object store holds in place of a failed job's result."""

    error: Exception


class MemberActor:
    """Errors are returned and not raised, since Ray would wrap them and write them to its logs."""

    def __init__(self, rank: int, timeout: float) -> None:
        self._rank, self._timeout = rank, timeout
        self._orders = Orders()
        self._child: Child | None = None

    def start(self, enclave: EnclaveOptions | Contact) -> tuple[Contact, int] | Exception:
        """Start an enclave, or connect to one. Gives its contact, and this process's id."""
        try:
            if isinstance(enclave, Contact):
                address, fingerprint, token, _, pid = enclave
            else:
                self._child = child = _start_enclave(enclave)
                address, fingerprint, token = child.address, child.fingerprint, child.token
                pid = child.process.pid
            connection = Connection(address, fingerprint, token, self._timeout)
            self._seat = Seat(self._rank, Runtime(connection, self._child, reduce_streams))
        except Exception as error:
            return error
        return Contact(address, fingerprint, token, connection.grant_key, pid), os.getpid()

    def run(self, serial: int, job: Callable[..., Any], args: list[Any]) -> tuple[Any, Any]:
        """The job's error or None, for the driver, and its result, for whoever needs it."""
        try:
            self._require_wanted(serial)
            args = replace_in(args, Awaited, functools.partial(self._fetch, serial))
            return None, self._seat.perform(job, args)
        except Exception as error:
            return error, Failure(error)

    @ray.method(concurrency_group="control")  # type: ignore[untyped-decorator]
    def ping(self, orders: Orders) -> Exception | None:
        self._orders = orders
        if self._child is not None and self._child.process.poll() is not None:
            return MemberLostError("its enclave's process has ended", self._rank)
        if failure := self._seat.session.connection.failure:
            return MemberLostError(enclave_loss(failure), self._rank)
        return None

    @ray.method(concurrency_group="control")  # type: ignore[untyped-decorator]
    def stop(self) -> None:
        if self._child is not None:
            self._child.stop()

    def _require_wanted(self, serial: int) -> None:
        if self._orders.cancels(serial):
            raise EnclaveError("this job was cancelled after an error in another")

    def _fetch(self, serial: int, awaited: Awaited) -> Any:
        rank = -1 if awaited.rank is None else awaited.rank
        try:
            while not ray.wait([awaited.reference], timeout=_PATIENCE)[0]:
                self._require_wanted(serial)
                if rank in self._orders.lost:
                    raise MemberLostError("it gave no result", rank)
            result = ray.get(awaited.reference)
        except RayError as error:
            raise ray_failure(error, awaited.rank) from None
        if isinstance(result, Failure):
            raise result.error
        return result


class ReaderActor:
    """On the driver's machine. It puts sealed blocks in the object store when a member asks."""

    def __init__(self) -> None:
        self._files: dict[bytes, SealedFile] = {}

    def open(self, path: str, header: bytes, size: int, name: bytes) -> bool:
        if (file := find_file(path, header, size)) is not None:
            self._files[name] = file
        return file is not None

    def read(self, name: bytes, spans: Sequence[tuple[int, int]]) -> Array | Exception:
        try:
            return self._files[name].read(spans)
        except Exception as error:
            return error


@dataclass(frozen=True)
class StoreReader:
    """Reads one of that actor's files."""

    actor: Any
    name: bytes
    timeout: float

    def __call__(self, spans: Sequence[tuple[int, int]]) -> Array:
        try:
            data: Array | Exception = ray.get(
                self.actor.read.remote(self.name, spans), timeout=self.timeout
            )
        except RayError:
            raise EnclaveError(
                "the process that reads this table's file for the pool has died or stalled. Load "
                "the table again"
            ) from None
        if isinstance(data, Exception):
            raise data
        return data


def ray_failure(error: BaseException, rank: int | None) -> Exception:
    """What an error of Ray's means, when it stands in place of that member's answer."""
    if isinstance(error, ray.exceptions.RayTaskError):  # A job or result that it cannot carry.
        return EnclaveError(f"Ray could not run a job of the pool: {error.cause!r}")
    if rank is None:
        return EnclaveError(f"Ray has lost a value of the pool's ({type(error).__name__})")
    return MemberLostError(f"its actor has died ({type(error).__name__})", rank)


def _start_enclave(options: EnclaveOptions) -> Child:
    """It listens where Ray does, which in a local cluster is loopback."""
    listen = format_address(ray.util.get_node_ip_address(), 0)
    # An enclave watches its parent, but cannot while it is paused. Linux then ends it.
    control = getattr(ctypes.CDLL(None), "prctl", None)
    before = control and functools.partial(control, _PR_SET_PDEATHSIG, int(signal.SIGKILL))
    return Child(options.start_timeout, listen, options.memory, options.threads, before)
