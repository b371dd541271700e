"""Granting one enclave, or a pool of them, the use of a sealed table."""

import dataclasses
import errno
import math
import os
from collections.abc import Iterable
from numbers import Integral, Real
from typing import Any

import numpy as np

from glovebox.errors import Error, ShapeError
from glovebox.owner.grant_summary import (
    no_constant_time_warning,
    summarize_grant,
    unrecorded_warning,
)
from glovebox.owner.grant_totals import compute_exposure
from glovebox.owner.ledger import Ledger
from glovebox.owner.paths import refuse_overwriting, sealed_file
from glovebox.owner.person_summary import summarize_choice
from glovebox.owner.persons import choose_rows
from glovebox.owner.pool_granting import check_members, split_policy
from glovebox.owner.pool_summary import summarize_split
from glovebox.owner.roster import read_roster
from glovebox.owner.schema_template import SchemaTemplate
from glovebox.sealed.files import StrPath, atomic_write, read_owner_key
from glovebox.sealed.grant import FINGERPRINT, MAX_REVEAL_BYTES, MAX_WORKERS, Policy
from glovebox.sealed.header import Header
from glovebox.sealed.keys import TableKey
from glovebox.sealed.ledger import Entry
from glovebox.sealed.lineage import is_other_table, recorded_origin
from glovebox.sealed.owner_grant import seal_grant
from glovebox.sealed.owner_key import OwnerKey
from glovebox.sealed.owner_table import OwnerTableReader
from glovebox.sealed.person_grant import MAX_TABLE_ROWS, encode_grant_file, seal_persons
from glovebox.sealed.pool_grant import encode_pool_grant
from glovebox.wire.handshake import EnclaveWelcome


def grant(
    sealed: StrPath,
    key: StrPath,
    output: StrPath,
    *,
    enclave: str | None = None,
    roster: StrPath | None = None,
    trust_key: str | Iterable[str] | None = None,
    measurement: str | None = None,
    open: bool = False,
    reveal_bytes: int = 0,
    epsilon: float | None = None,
    delta: float | None = None,
    person: str | None = None,
    max_rows: int | None = None,
    void_guarantee: bool = False,
    again: bool = False,
    workers: Iterable[str] = (),
    allow_timing: bool = False,
    **trust: Any,
) -> str:
    """Let the enclave at "HOST:PORT" use a table, and return in words what the host can learn.

    Give either `trust_key`, the fingerprint that the enclave printed when it started, or the
    `measurement` that its hardware must attest. `trust` takes the other options of
    `Enclave.connect` that say which enclaves to accept.

    For a pool, give its `roster` file in place of `enclave`. Every member must then attest the
    `measurement`, or `trust_key` must be the pool's fingerprint or a list of its members'. A budget
    is split equally among them. If one member fails its check, nothing is granted or recorded.

    By default results leave only sealed to the owner. With `reveal_bytes`, the host may also read
    that many bytes of its own choosing; with `open`, anything, the rows included. With `epsilon`
    and `delta` it may take home statistics, synthetic rows and models that have differential
    privacy. Revealed bytes have no such protection, so a table gets both only with
    `void_guarantee`. Budgets add up, so each is written to a ledger beside the key, and a table's
    second one needs `again`.

    Epsilon protects each row, unless `person` names a column that says whose a row is. It then
    protects all of a person's rows together, and at most `max_rows` of them count.

    The ledger also records an open grant, which voids a table's privacy guarantee. A table sealed
    `like` another holds that one's statistics, so its bytes and open grants count for both.

    `workers` are the fingerprints of two or more `glovebox worker`s that may multiply random shares
    of the table. Any two of them together could read it.

    `allow_timing` lets the enclave use its fastest kernels. A host that times them can read cells.

    Raises, before connecting, IntegrityError if the key does not open the table or a budget meets a
    damaged ledger, PolicyError if `again` or `void_guarantee` is needed, and TableError if the
    column `person` cannot tell persons apart. Then raises AttestationError if the enclave is not
    the one named, and EnclaveError if it cannot be reached.
    """
    if (enclave is None) == (roster is None):
        raise TypeError("grant takes either enclave=, an address, or roster=, a pool's file")
    policy = _with_privacy(_policy(open, reveal_bytes, again), epsilon, delta, void_guarantee)
    policy = _with_person(policy, person, max_rows)
    if not isinstance(allow_timing, bool):
        raise TypeError("allow_timing must be True or False")
    policy = dataclasses.replace(
        policy, workers=_worker_keys(workers), allow_timing=allow_timing and not open
    )
    if measurement is not None:
        trust["measurement"] = measurement
    refuse_overwriting(output, sealed, key, roster)
    members = [] if roster is None else read_roster(roster)
    part = split_policy(policy, len(members) or 1)
    owner = read_owner_key(key)
    ledger = Ledger(key, owner)
    header, table, entry = _ledger_entry(sealed, policy, owner, ledger)
    if os.path.realpath(output) == os.path.realpath(ledger.path):
        raise FileExistsError(errno.EEXIST, "It is the key's ledger", os.fspath(output))
    if entry.is_budget:
        ledger.check(entry, again, void_guarantee)
    grant_id, persons, about_persons = b"", b"", []
    if policy.person:
        with sealed_file(sealed) as (header, stream):
            choice = choose_rows(header, stream, table, policy.person, policy.max_rows)
        grant_id, persons = seal_persons(table, choice.numbers)
        about_persons = summarize_choice(header, policy, choice)
    warnings = []
    with atomic_write(output, private=True) as stream:
        if enclave is None:
            offers = check_members(members, trust_key, trust)
        else:
            offers = {enclave: _welcome(enclave, trust_key, trust)}
        variable_time = sum(not offer.constant_time for offer in offers.values())
        if variable_time and not (policy.open or policy.allow_timing):
            # The ledger and the summary must say what the enclaves will really do. Values move
            # freely between a pool's members, so one member decides that for all.
            policy = dataclasses.replace(policy, allow_timing=True)
            part = dataclasses.replace(part, allow_timing=True)
            *_, entry = _ledger_entry(sealed, policy, owner, ledger)
            warnings.append(no_constant_time_warning(variable_time, len(offers)))
        grants = {
            name: seal_grant(table, part, offer.grant_key, grant_id)
            for name, offer in offers.items()
        }
        blob = encode_pool_grant(grants) if enclave is None else grants[enclave]
        exposure = compute_exposure([], entry, owner)
        # Even the temporary file would be a usable grant, so the ledger is written first.
        try:
            if _discloses(policy):
                exposure = ledger.record(entry, again, void_guarantee)
        except (Error, OSError) as error:
            # Any other grant has no budget to count, and works with a key in a read-only folder.
            if entry.is_budget:
                raise
            warnings.append(unrecorded_warning(error))
        stream.writelines(encode_grant_file(blob, persons))
    summary = summarize_grant(
        header, policy, exposure, attested=measurement is not None, members=len(offers)
    )
    split = summarize_split(policy, part, len(offers))
    return "\n".join([summary, *about_persons, *split, *warnings])


def _welcome(address: str, trust_key: Any, trust: dict[str, Any]) -> EnclaveWelcome:
    # Only this command needs the network.
    from glovebox.client.connection import welcome

    return welcome(address, trust_key, **trust)


def _discloses(policy: Policy) -> bool:
    """Whether the ledger records such a grant."""
    return bool(policy.reveal_bytes or policy.epsilon or policy.open or policy.allow_timing)


def _ledger_entry(
    sealed: StrPath, policy: Policy, owner: OwnerKey, ledger: Ledger
) -> tuple[Header, TableKey, Entry]:
    """A table's authenticated header, its key, and the entry for this grant of it."""
    with sealed_file(sealed) as (header, stream):
        table = owner.table_key(header.tables[0])
        OwnerTableReader(header, table)
        entry = Entry(table.id, policy)
        is_copy = is_other_table(recorded_origin(owner, table.id), table.id)
        if _discloses(policy) and not is_copy and not ledger.has_column_digests(table.id):
            # An older Glovebox recorded no origins, so its copies are matched by column digests.
            contents = SchemaTemplate.from_stream(header, stream, owner)
            entry = Entry(table.id, policy, contents.digests(owner), contents.origin is None)
    return header, table, entry


def _worker_keys(workers: Iterable[str]) -> tuple[str, ...]:
    given = list(workers)
    if isinstance(workers, str) or not all(isinstance(key, str) for key in given):
        raise TypeError("workers must be a list of fingerprints")
    keys = {key.strip().lower() for key in given}
    if not all(map(FINGERPRINT.fullmatch, keys)):
        raise ShapeError(
            "--worker takes the 64 hex digits that a worker printed after `key`, not its address."
        )
    if keys and not 2 <= len(keys) <= MAX_WORKERS:
        raise ShapeError(
            f"A secret is split among workers, so name 2 to {MAX_WORKERS} different ones, or none."
        )
    return tuple(sorted(keys))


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


def _with_privacy(policy: Policy, epsilon: Any, delta: Any, void_guarantee: bool) -> Policy:
    if not isinstance(void_guarantee, bool):
        raise TypeError("void_guarantee must be True or False")
    if epsilon is None and delta is None:
        return policy
    if epsilon is None or delta is None:
        raise ShapeError("--epsilon and --delta go together, as in --epsilon 1 --delta 1e-6.")
    if any(isinstance(x, bool) or not isinstance(x, Real) for x in (epsilon, delta)):
        raise TypeError("epsilon and delta must be numbers")
    if not 0 < epsilon < math.inf:
        raise ShapeError("--epsilon takes a number above 0. Smaller is safer, and 1 is common.")
    if not 0 < delta < 1:
        raise ShapeError("--delta takes a number between 0 and 1, far below 1 / the row count.")
    if policy.open:
        raise ShapeError("--open sets no limit, so it cannot go with --epsilon. Choose one.")
    # Use the decimal as written: float32(0.7) is below 0.7, and would not cover a run at 0.7.
    epsilon, delta = (float(str(x) if isinstance(x, np.floating) else x) for x in (epsilon, delta))
    return dataclasses.replace(policy, epsilon=epsilon, delta=delta)


def _with_person(policy: Policy, person: Any, max_rows: Any) -> Policy:
    if person is None and max_rows is None:
        return policy
    if person is None or max_rows is None:
        raise ShapeError(
            "--person and --max-rows go together, as in --person patient --max-rows 5: the column "
            "that says whose a row is, and the most rows of one person that count."
        )
    if not isinstance(person, str):
        raise TypeError("person must be the name of one column")
    if isinstance(max_rows, bool) or not isinstance(max_rows, Integral):
        raise TypeError("max_rows must be a whole number")
    if not person:
        raise ShapeError("--person takes the name of a column, and this one is empty.")
    if not 1 <= int(max_rows) <= MAX_TABLE_ROWS:
        raise ShapeError(f"--max-rows takes a number of rows, from 1 to {MAX_TABLE_ROWS:,}.")
    if policy.open:
        raise ShapeError("--open protects nobody, so it cannot go with --person. Choose one.")
    if not policy.epsilon:
        instead = " in place of --reveal-bytes, whose bytes may be anyone's raw data"
        raise ShapeError(
            "--person says whom a privacy budget protects, so it needs --epsilon and --delta"
            f"{instead if policy.reveal_bytes else ''}."
        )
    return dataclasses.replace(policy, person=person, max_rows=int(max_rows))
