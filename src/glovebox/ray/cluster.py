"""The Ray cluster that pools run on: the user's, or a local one that contacts nothing outside."""

import logging
import os
import secrets
import shutil
import signal
import site
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import ray

from glovebox.client.interrupts import deferred
from glovebox.errors import EnclaveError
from glovebox.ray.internals import allow_other_machines, forget_token
from glovebox.ray.janitor import watched

# Ray puts sockets in its folder, and a socket's whole path may have about 100 bytes.
_LONGEST_TEMP = 24
_lock = threading.RLock()


class Cluster:
    """This process's connection to Ray. If a pool made it, it ends when the last pool does."""

    _current: "Cluster | None" = None

    def __init__(self, cleanup: ExitStack, is_local: bool) -> None:
        self.is_local, self._cleanup, self._users = is_local, cleanup, 0
        self._driver = _driver()

    @classmethod
    def join(cls) -> "Cluster":
        """The cluster that this process is connected to, or that of RAY_ADDRESS, or a new one."""
        with _lock:
            if cls._current is None or not cls._current.is_connected:
                cls._current = cls._connect()
            cls._current._users += 1
            return cls._current

    @classmethod
    def _connect(cls) -> "Cluster":
        if ray.is_initialized():
            return cls(ExitStack(), is_local=False)
        address = os.environ.get("RAY_ADDRESS") or "local"
        with ExitStack() as cleanup:
            cleanup.enter_context(local_ray() if address == "local" else _remote_ray(address))
            return cls(cleanup.pop_all(), is_local=address == "local")

    @property
    def is_connected(self) -> bool:
        """Check this before any call to Ray, which would otherwise start a cluster by itself."""
        return _driver() == self._driver

    def leave(self) -> None:
        with _lock:
            self._users -= 1
            if not self._users:
                if Cluster._current is self:
                    Cluster._current = None
                self._cleanup.close()


@contextmanager
def local_ray(**options: Any) -> Iterator[Path]:
    """A cluster on loopback, with a home of its own. Yields its folder, which is removed after."""
    parent = tempfile.gettempdir()
    with ExitStack() as cleanup:
        home = Path(tempfile.mkdtemp("", "gb", parent if len(parent) <= _LONGEST_TEMP else "/tmp"))
        cleanup.callback(shutil.rmtree, home, ignore_errors=True)
        # Without this file, Ray asks the clouds' metadata servers which of them it runs on.
        (home / "ray_bootstrap_config.yaml").write_text("{}\n")
        variables = {
            "HOME": str(home),
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            # At Ray's usual low priority, members on a busy machine would miss their timeouts.
            "RAY_worker_niceness": "0",
            # Ray's processes must find the packages that this one does, despite their home.
            "PYTHONUSERBASE": site.getuserbase(),
            "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
        }
        cleanup.callback(allow_other_machines, allow_other_machines(False))
        cleanup.callback(forget_token)
        forget_token()
        afterwards = cleanup.enter_context(ExitStack())
        with _environment(variables):
            cleanup.enter_context(
                _connected("local", include_dashboard=False, _temp_dir=str(home), **options)
            )
            afterwards.enter_context(watched(home))
        yield home


@contextmanager
def _remote_ray(address: str) -> Iterator[None]:
    with ExitStack() as cleanup:
        try:
            cleanup.enter_context(_connected(address))
        except ConnectionError as error:
            raise EnclaveError(
                f"cannot join the Ray cluster at RAY_ADDRESS={address} ({error}). Start it, or "
                "unset RAY_ADDRESS for a local one"
            ) from None
        yield


@contextmanager
def _connected(address: str, **options: Any) -> Iterator[None]:
    handler, driver = signal.getsignal(signal.SIGTERM), None
    try:
        # Ray cannot end the processes of a cluster that it has only half started.
        with deferred():
            _on_lasting_thread(lambda: ray.init(address, logging_level=logging.WARNING, **options))
            driver = _driver()
        yield
    finally:
        if driver is None or driver == _driver():  # The user may have connected anew since.
            with deferred():
                ray.shutdown(wait_for_processes=True)
            if handler is not None and threading.current_thread() is threading.main_thread():
                signal.signal(signal.SIGTERM, handler)


def _on_lasting_thread(start: Callable[[], object]) -> None:
    """Linux ends Ray's processes as soon as the thread that started them ends."""
    if threading.current_thread() is threading.main_thread():
        start()
        return
    started = Future[object]()

    def keep() -> None:
        try:
            started.set_result(start())
        except BaseException as error:
            started.set_exception(error)
        threading.Event().wait()

    threading.Thread(target=keep, name="glovebox-ray", daemon=True).start()
    started.result()


@contextmanager
def _environment(variables: Mapping[str, str]) -> Iterator[None]:
    """For the processes that start in the block. What Ray itself sets meanwhile is undone too."""
    before = dict(os.environ)
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)


def _driver() -> tuple[str, str] | None:
    """What tells one connection to Ray from the next."""
    if not ray.is_initialized():
        return None
    context = ray.get_runtime_context()
    return context.get_node_id(), context.get_job_id()
