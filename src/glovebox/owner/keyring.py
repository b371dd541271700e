"""The keys and approvals that a reader brings, and the file key that they add up to."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import product
from typing import TypeAlias

from glovebox.errors import IntegrityError, ShapeError, UnsupportedError
from glovebox.owner.paths import errors_with_path
from glovebox.sealed.approval import (
    MAX_APPROVAL_SIZE,
    Approval,
    file_id,
    own_shares,
    parse_approval,
    tagged_tables,
)
from glovebox.sealed.description import file_kind
from glovebox.sealed.files import StrPath, read_owner_key
from glovebox.sealed.header import Header, authenticate
from glovebox.sealed.keys import TableKey, combine, combine_shares, tag_of

# One path, several or none, as a flag that may be repeated gives them.
Paths: TypeAlias = StrPath | Sequence[StrPath] | None

# A file without tags does not show which key sealed which table, so every way is tried.
_MAX_TRIES = 1 << 16
_IDS_SHOWN = 8


@dataclass(frozen=True)
class FileKeys:
    """The key of a file whose header it has authenticated, and those of the reader's own tables."""

    file: bytes = field(repr=False)
    tables: Mapping[bytes, TableKey]


class Keyring:
    """Reads the files at once. `paths` are all of them."""

    def __init__(self, key: Paths, approval: Paths = None) -> None:
        self._owners = {path: read_owner_key(path) for path in _listed(key)}
        self._approvals = {path: _read_approval(path) for path in _listed(approval)}
        self.paths = [*self._owners, *self._approvals]
        if not self.paths:
            raise ShapeError("Pass the owner's key file as `key`, or every owner's `approval`.")

    def unlock(self, header: Header) -> FileKeys:
        """Raises IntegrityError, naming what is missing, unless these open the file."""
        for path, approval in self._approvals.items():
            if approval.file != file_id(header):
                raise IntegrityError(
                    f"{path} approves another file, or this one's header was altered. An approval "
                    "opens only the file that it was made for, and each export is a new file."
                )
        return self._joint(header) if header.tags else self._untagged(header)

    def _joint(self, header: Header) -> FileKeys:
        kind, tagged = file_kind(header), tagged_tables(header)
        found: dict[tuple[bytes, bytes], bytes] = {}
        tables = {}
        for owner in self._owners.values():
            for id, share in own_shares(header, owner).items():
                found[id, tag_of(share)], tables[id] = share, owner.table_key(id)
        # Otherwise a host could pass off a file of its own tables, with approvals of its own.
        if self._owners and not tables:
            raise not_own(header, list(self._owners))
        for path, approval in self._approvals.items():
            given = {(id, tag_of(share)): share for id, share in approval.shares.items()}
            if not given.keys() <= set(tagged):
                raise IntegrityError(f"{path} is damaged or forged. Ask its owner for a new one.")
            found |= given
        if missing := [id for id, tag in tagged if (id, tag) not in found]:
            ids = ", ".join(id.hex() for id in missing[:_IDS_SHOWN])
            raise IntegrityError(
                f"This {kind} depends on {len(tagged):,} tables, and opens only with a key or an "
                f"approval for each. There is none for table{'s' * (len(missing) > 1)} {ids}"
                f"{', ...' * (len(missing) > _IDS_SHOWN)}. Ask whoever sealed "
                f"{'them' if missing[1:] else 'it'} to run `glovebox approve` on this file, and "
                "pass the approval with --approval."
            )
        key = combine_shares(found.values(), header.salt)
        authenticate(header, key)
        return FileKeys(key, tables)

    def _untagged(self, header: Header) -> FileKeys:
        owners, count = list(dict.fromkeys(self._owners.values())), len(header.tables)
        kind = file_kind(header)
        choices = [[owner.table_key(id) for owner in owners] for id in header.tables]
        too_many = len(owners) ** count > _MAX_TRIES
        for tables in zip(*choices, strict=True) if too_many else product(*choices):
            key = tables[0].key if kind == "table" else combine(tables, header.salt)
            with suppress(IntegrityError):
                authenticate(header, key)
                return FileKeys(key, {table.id: table for table in tables})
        if count == 1:
            raise IntegrityError(
                f"{'None of the keys opens' if owners[1:] else 'The key does not open'} this "
                f"{kind}: it was sealed under another key, or its header was altered. Use the key "
                f"that sealed {'it' if kind == 'table' else 'its table'}, or get a fresh copy."
            )
        if too_many:
            raise UnsupportedError(
                f"This {kind} has format {header.version}, which does not show which key sealed "
                f"each of its {count:,} tables, and there are too many ways to try. Ask the "
                "analyst to export it again."
            )
        raise IntegrityError(
            f"This {kind} depends on {count:,} tables, and at least one was sealed under another "
            f"key, or the header was altered. It has format {header.version}, which takes no "
            "approvals: pass --key for each owner, or ask the analyst to export it again."
        )


def not_own(header: Header, keys: Sequence[StrPath]) -> IntegrityError:
    """The error for a joint file that has no tag of these keys' tables."""
    return IntegrityError(
        f"None of this {file_kind(header)}'s {len(header.tables):,} tables was sealed under "
        f"{' or '.join(map(str, keys))}, or its header was altered. Use the key that sealed "
        "one of them, or get a fresh copy."
    )


def _listed(paths: Paths) -> list[str]:
    if isinstance(paths, str | bytes | os.PathLike):
        return [os.fsdecode(paths)]
    return [os.fsdecode(path) for path in paths or ()]


def _read_approval(path: StrPath) -> Approval:
    with errors_with_path(path), open(path, "rb") as stream:
        return parse_approval(stream.read(MAX_APPROVAL_SIZE + 1))
