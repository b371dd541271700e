"""Granting one enclave the use of a sealed table."""

import errno
import os
from numbers import Integral
from typing import Any

from glovebox.errors import ShapeError
from glovebox.owner.consequences import consequences
from glovebox.owner.ledger import Ledger
from glovebox.owner.paths import refuse_overwriting, sealed_file
from glovebox.sealed import Policy, TableReader, seal_grant
from glovebox.sealed.files import StrPath, atomic_write, read_owner_key
from glovebox.sealed.grant import MAX_REVEAL_BYTES


def grant(
    sealed: StrPath,
    key: StrPath,
    output: StrPath,
    *,
    enclave: str,
    trust_key: str | None = None,
    measurement: str | None = None,
    open: bool = False,
    reveal_bytes: int = 0,
    again: bool = False,
    **trust: Any,
) -> str:
    """Let the enclave at "HOST:PORT" use a table, and return in words what the host can learn.

    Give either `trust_key`, the fingerprint that the enclave printed when it started, or the
    `measurement` that its hardware must attest. `trust` takes the other options of
    `Enclave.connect` that say which enclaves to accept.

    By default results leave only sealed to the owner. With `reveal_bytes`, the host may also read
    that many bytes of its own choosing; with `open`, anything, the rows included. Budgets add up,
    so each is written to a ledger beside the key, and a table's second one needs `again`.

    Raises, before connecting, IntegrityError if the key does not open the table or the ledger is
    damaged, and PolicyError if `again` is needed. Then raises AttestationError if the enclave is
    not the one named, and EnclaveError if it cannot be reached.
    """
    # Only this command needs the network.
    from glovebox.client.connection import grant_key

    policy = _policy(open, reveal_bytes, again)
    if measurement is not None:
        trust["measurement"] = measurement
    refuse_overwriting(output, sealed, key)
    owner = read_owner_key(key)
    with sealed_file(sealed) as (header, _):
        table = owner.table_key(header.tables[0])
        TableReader(header, table)
    ledger = Ledger(key, owner)
    if os.path.realpath(output) == os.path.realpath(ledger.path):
        raise FileExistsError(errno.EEXIST, "It is the key's ledger", os.fspath(output))
    if policy.reveal_bytes:
        ledger.check(table.id, policy, again)
    with atomic_write(output, private=True) as stream:
        blob = seal_grant(table, policy, grant_key(enclave, trust_key, **trust))
        # Even a draft of the grant could be used, so the ledger comes before its first byte.
        total = ledger.record(table.id, policy, again) if policy.reveal_bytes else 0
        stream.write(blob)
    return consequences(header, policy, total, attested=measurement is not None)


def _policy(open: bool, reveal_bytes: int, again: bool) -> Policy:
    if not isinstance(open, bool) or not isinstance(again, bool):
        raise TypeError("open and again must be True or False")
    if isinstance(reveal_bytes, bool) or not isinstance(reveal_bytes, int | Integral):
        raise TypeError("reveal_bytes must be a whole number")
    if not 0 <= reveal_bytes <= MAX_REVEAL_BYTES:
        raise ShapeError("--reveal-bytes takes a number of bytes, from 0 to 2^63 - 1.")
    if open and reveal_bytes:
        raise ShapeError("--open sets no limit, so it cannot go with --reveal-bytes. Choose one.")
    return Policy(open=open, reveal_bytes=int(reveal_bytes))
