"""Enclave: the host's way to put values in, compute on them, and ask for results."""

import functools
import logging
import math
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

from glovebox.client.connection import DEFAULT_TIMEOUT, Connection, connect
from glovebox.client.embedded import Child
from glovebox.client.runtime import Runtime
from glovebox.client.workspace import working
from glovebox.core import tree
from glovebox.core.registry import front_ends, opaque, tracing_front_end
from glovebox.core.secret import (
    Secret,
    as_secret,
    is_lazy,
    keras_mask,
    node_of,
    set_keras_mask,
    snapshot,
)
from glovebox.errors import PolicyError, ShapeError, UnsupportedError
from glovebox.frame.loading import load_table
from glovebox.frame.results import ComputeRequest, FrameRequest
from glovebox.frame.table import Table
from glovebox.ops.mask_rules import row_mask
from glovebox.ops.meaning import with_meaning
from glovebox.rows.exporting import export
from glovebox.rows.kept import kept_values
from glovebox.rows.reductions import reduce_streams
from glovebox.sealed.files import atomic_write

StrPath = str | os.PathLike[str]


@functools.cache
def _say_unprotected() -> None:
    logging.getLogger("glovebox").warning(
        "Glovebox: the embedded enclave is for development. It protects nothing from this host."
    )


def check_timeout(timeout: float, name: str = "timeout") -> None:
    if not isinstance(timeout, int | float) or not 0 < timeout < math.inf:
        raise ShapeError(f"{name} must be a positive number of seconds, not {timeout!r}")


@opaque
class Enclave:
    """A connection to an enclave. `Enclave()` starts an embedded one, which dies with this object.

    The embedded enclave is for development: it protects nothing from its host. A call raises
    EnclaveError once the enclave has been silent for `timeout` seconds; a busy one is not silent.
    """

    def __init__(self, *, timeout: float = DEFAULT_TIMEOUT) -> None:
        check_timeout(timeout)
        child = Child(max(timeout, 10))
        try:
            self._attach(Connection(child.address, child.fingerprint, child.token, timeout), child)
        except BaseException:
            child.stop()
            raise
        _say_unprotected()

    @classmethod
    def connect(
        cls,
        address: str,
        *,
        trust_key: str | None = None,
        measurement: str | None = None,
        token: str | None = None,
        timeout: float = DEFAULT_TIMEOUT,
        collateral: StrPath | None = None,
        min_tcb: str | None = None,
    ) -> Self:
        """Connect to `glovebox serve` at HOST:PORT, or raise AttestationError if it is another.

        Give either `trust_key`, the fingerprint that it printed, or `measurement`, which its
        hardware must attest. With a measurement, `collateral` is the file or URL of the vendor's
        certificates and `min_tcb` the lowest patch level to accept. The access `token` is sent
        only once the enclave has passed.
        """
        check_timeout(timeout)
        connection = connect(
            address,
            trust_key=trust_key,
            measurement=measurement,
            token=token,
            timeout=timeout,
            collateral=collateral,
            min_tcb=min_tcb,
        )
        box = cls.__new__(cls)
        box._attach(connection, None)
        return box

    def _attach(self, connection: Connection, child: Child | None) -> None:
        self._runtime = Runtime(connection, child, reduce_streams)
        self._session, self._child = self._runtime.session, child

    def close(self) -> None:
        """End the connection, and free all that it holds in the enclave."""
        self._runtime.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __repr__(self) -> str:
        place = self._session.connection.address
        if self._child is not None:
            place = "embedded: protects nothing from this host"
        return f"Enclave({place}{', closed' if self._runtime.closed else ''})"

    def encrypt(self, values: Any) -> Secret:
        """A snapshot of an array, a TensorFlow tensor or a variable, as a Secret."""
        if is_lazy(values):
            secret = as_secret(values)
            self._runtime.require_own([secret])
            node_of(secret).runtime = self._runtime
            return secret
        return self._runtime.upload(snapshot(values))

    def decrypt(self, values: Any) -> Any:
        """The plain value of a Secret, or of each one in nested lists, tuples and dicts.

        Gives arrays, or tensors that TensorFlow can differentiate if TensorFlow values went in.
        Of a filtered table's rows it gives those that are kept.
        Raises PolicyError, before anything is computed, unless the grants allow all of them.
        A Table gives a pandas DataFrame of its kept rows.
        """
        if _has_tables(values):
            return _with_tables(self.decrypt, FrameRequest, values)
        secrets = self._secrets_in(values)
        front = tracing_front_end()
        if front is None and any(node_of(secret).foreign for secret in secrets):
            (front,) = front_ends()
        if front and any(map(row_mask, secrets)):
            raise UnsupportedError(
                "a tensor cannot have a secret number of rows, and this value has a filtered "
                "table's. Reduce it first, as with gb.mean"
            )
        plain = (front.release if front else kept_values)(self._runtime, secrets)
        return _replace_secrets(values, plain)

    def compute(self, values: Any) -> Any:
        """Evaluate now, and keep the values in the enclave. Takes what `decrypt` takes.

        Gradients still flow through the result, so it remembers how it was made. In a long loop,
        pass `gb.stop_gradient(x)` to let go of that history.
        """
        if _has_tables(values):
            return _with_tables(self.compute, ComputeRequest, values)
        secrets = self._secrets_in(values)
        if tracing_front_end():  # Nothing has a value yet.
            return values
        held = []
        for secret, handle in zip(secrets, self._runtime.handles(secrets), strict=True):
            node = node_of(secret)
            if getattr(node.op, "gradient", True) is None:
                stored = with_meaning(self._runtime.stored(handle), node.meaning)
                held.append(node.row_mask.put_on(stored) if node.row_mask else stored)
            else:
                held.append(self._runtime.cached(node, handle))
            set_keras_mask(held[-1], keras_mask(secret))
        return _replace_secrets(values, held)

    def load(
        self, path: StrPath, *, grant: StrPath | None = None, key: StrPath | None = None
    ) -> Table:
        """Carry a sealed table into the enclave, under the owner's `grant`.

        A large table is checked now and streamed when it is used, so its file is kept open.
        For development, the embedded enclave takes the owner's `key` instead, with an open policy.
        Raises IntegrityError if the file was altered, or the grant or key is not this table's.
        """
        if (grant is None) == (key is None):
            raise PolicyError("load needs either grant= from the owner, or key= when embedded")
        if key is not None and self._child is None:
            raise PolicyError(
                "key= is for the embedded enclave only. For this one the owner runs "
                "`glovebox grant`, and you pass the file as grant="
            )
        return load_table(self._runtime, path, grant, key)

    def export(self, values: Table | Mapping[str, Secret], path: StrPath) -> None:
        """Write a Table, or named Secrets, to a file that only their tables' owner can open.

        Ids, categories and times open as the owner wrote them, if they were only moved about.
        """
        if isinstance(values, Table):
            table = values.reset_index()
            values = {name: table[name] for name in table}
        if not isinstance(values, Mapping) or not all(isinstance(name, str) for name in values):
            raise ShapeError(
                'export takes a Table, or a dict of names to Secrets, such as {"score": y}'
            )
        if _has_tables(values):
            raise ShapeError("a table needs a file of its own: box.export(table, path)")
        secrets = list(map(as_secret, values.values()))
        self._runtime.require_own(secrets)
        with working(self._session), atomic_write(path, kind="result") as file:
            export(self._runtime, dict(zip(values, secrets, strict=True)), file)

    def _secrets_in(self, values: Any) -> list[Secret]:
        secrets = [leaf for leaf in tree.leaves(values) if isinstance(leaf, Secret)]
        self._runtime.require_own(secrets)
        return secrets


def attach(box: Enclave, connection: Connection) -> None:
    """For a subclass that makes its own connection."""
    box._attach(connection, None)


def runtime_of(box: Enclave) -> Runtime:
    return box._runtime


def _has_tables(values: Any) -> bool:
    return any(isinstance(leaf, Table) for leaf in tree.leaves(values))


def _with_tables(
    method: Callable[[Any], Any], ask: type[FrameRequest | ComputeRequest], values: Any
) -> Any:
    """`method(values)`, in one call that has the Secrets of each Table in its place."""
    leaves = tree.leaves(values)
    requests = [ask(leaf) if isinstance(leaf, Table) else None for leaf in leaves]
    answers = method([r.secrets if r else leaf for r, leaf in zip(requests, leaves, strict=True)])
    pairs = zip(requests, answers, strict=True)
    return tree.rebuild(values, [r.result(answer) if r else answer for r, answer in pairs])


def _replace_secrets(values: Any, new: Sequence[Any]) -> Any:
    remaining = iter(new)
    return tree.map_leaves(lambda v: next(remaining) if isinstance(v, Secret) else v, values)
