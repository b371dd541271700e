"""Pool: many enclaves, which stand where one Enclave stands."""

import functools
import inspect
import logging
import os
from collections.abc import Mapping, Sequence
from contextlib import closing
from numbers import Integral
from typing import Any, NoReturn

from glovebox.client.connection import DEFAULT_TIMEOUT, connect
from glovebox.core.types import require
from glovebox.errors import UnsupportedError
from glovebox.host import check_timeout, runtime_of
from glovebox.pooling.lead import Contact
from glovebox.pooling.pooled import PooledEnclave
from glovebox.ray.actors import EnclaveOptions
from glovebox.ray.placement import RayPlacement
from glovebox.sealed.pool_grant import MAX_MEMBERS

# Ray's options for what an actor needs and where it goes, besides `num_cpus` and `memory`.
_RAY_OPTIONS = (
    "num_gpus",
    "resources",
    "accelerator_type",
    "label_selector",
    "scheduling_strategy",
    "runtime_env",
)
_LEAST_MEMORY = 1 << 20


class Pool(PooledEnclave):
    """`size` enclaves, each started in an actor of its own, or the served `enclaves`.

    Each of `enclaves` is a dict of the arguments of `Enclave.connect`. The pool runs on the Ray
    cluster that this process is connected to, or on that of RAY_ADDRESS, or else on a local one.
    `num_cpus`, `memory` in bytes and the other `options` are Ray's, for each member. They also set
    its enclave's threads and memory limit. A member that is silent for `timeout` seconds is given
    up. Raises EnclaveError if Ray has not placed them all within `start_timeout` seconds.
    """

    def __init__(
        self,
        size: int | None = None,
        *,
        enclaves: Sequence[Mapping[str, Any]] | None = None,
        num_cpus: float | None = None,
        memory: int | None = None,
        timeout: float = DEFAULT_TIMEOUT,
        start_timeout: float = DEFAULT_TIMEOUT,
        **options: Any,
    ) -> None:
        check_timeout(timeout)
        check_timeout(start_timeout, "start_timeout")
        _check_options(size, enclaves, memory, options)
        served = None if enclaves is None else _contacts(enclaves, timeout)
        placement = RayPlacement(timeout, start_timeout)
        try:
            count, is_local = len(served) if served else int(size or 0), placement.cluster.is_local
            threads, limit = 1, memory
            if num_cpus is None and is_local:  # They share this machine, so nothing is reserved.
                num_cpus, threads = 0, max(1, _processors() // count)
            elif num_cpus is None:
                num_cpus = 1
            elif isinstance(num_cpus, int | float):
                threads = max(1, int(num_cpus))
            if memory is None and is_local:
                limit = _machine_memory() // (2 * count)
            options |= {"num_cpus": num_cpus, "memory": memory}
            own = EnclaveOptions(threads, limit, start_timeout)
            placement.start(served or [own] * count, options)
            super().__init__(placement, timeout)
        except BaseException:
            placement.close()
            raise
        if served is None:
            runtime_of(self).team.threads = threads
            _say_unprotected()

    @classmethod
    def connect(cls, *args: Any, **options: Any) -> NoReturn:
        raise UnsupportedError(
            'for enclaves that are already served, use Pool(enclaves=[{"address": ..., '
            '"trust_key": ...}, ...])'
        )


@functools.cache
def _say_unprotected() -> None:
    logging.getLogger("glovebox").warning(
        "Glovebox: the enclaves that a pool starts protect nothing from the machines they run on."
    )


def _check_options(size: Any, enclaves: Any, memory: Any, options: Mapping[str, Any]) -> None:
    require(
        (size is None) != (enclaves is None),
        "a Pool needs either a number of members, as in Pool(2), or enclaves= that are served",
    )
    require(
        size is None or (_is_whole(size) and 1 <= size <= MAX_MEMBERS),
        f"a Pool's size must be a whole number of members, from 1 to {MAX_MEMBERS}, not {size!r}",
    )
    require(
        memory is None or (_is_whole(memory) and memory >= _LEAST_MEMORY),
        f"memory must be a whole number of bytes, such as 8 * 2**30, not {memory!r}",
    )
    for name in options:
        require(
            name in _RAY_OPTIONS,
            f"Pool has no option {name!r}. Of Ray's it takes num_cpus, memory, "
            + ", ".join(_RAY_OPTIONS),
        )


def _is_whole(number: Any) -> bool:
    return isinstance(number, Integral) and not isinstance(number, bool)


def _contacts(enclaves: Any, timeout: float) -> list[Contact]:
    """Each is checked here, on the driver. Its actor then accepts only the key that has passed."""
    example = '{"address": "10.0.0.5:7000", "trust_key": ..., "token": ...}'
    require(
        isinstance(enclaves, list | tuple)
        and len(enclaves) > 0
        and all(isinstance(own, Mapping) and "address" in own for own in enclaves),
        f"enclaves must be a list with a dict for each, such as {example}",
    )
    names, contacts = inspect.signature(connect).parameters, list[Contact]()
    for own in enclaves:
        for name in own:
            require(name in names, f"an enclave has no {name!r}. It takes {', '.join(names)}")
        with closing(connect(**{"timeout": timeout, **own})) as found:
            require(
                all(found.grant_key != other.grant_key for other in contacts),
                f"the enclave at {found.address} is listed twice. Each member needs its own",
            )
            contacts.append(
                Contact(found.address, found.fingerprint, own.get("token"), found.grant_key, None)
            )
    return contacts


def _processors() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _machine_memory() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
