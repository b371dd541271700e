"""Approvals: one owner's shares of the key of one joint file. The enclave never sees one."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from hashlib import sha256

import msgpack

from glovebox.errors import IntegrityError, UnsupportedError
from glovebox.sealed.fields import binary, malformed, record, typed, unpack
from glovebox.sealed.header import MAX_BODY_SIZE, Header
from glovebox.sealed.keys import KEY_SIZE, SALT_SIZE, share_of, tag_of
from glovebox.sealed.owner_key import APPROVAL_PREFIX, KEY_PREFIX, OwnerKey

APPROVAL_VERSION = 1
# A table takes about as much room here as it does in a header.
MAX_APPROVAL_SIZE = 2 * MAX_BODY_SIZE
_VERSION_LINE = b"%s%d\n" % (APPROVAL_PREFIX, APPROVAL_VERSION)


@dataclass(frozen=True)
class Approval:
    """`file` is the `file_id` of the joint file, and `shares` are by the id of their table."""

    file: bytes
    shares: Mapping[bytes, bytes] = field(repr=False)

    def encode(self) -> bytes:
        tables = [{"id": id, "share": share} for id, share in self.shares.items()]
        return _VERSION_LINE + bytes(msgpack.packb({"file": self.file, "tables": tables}))


def parse_approval(data: bytes) -> Approval:
    """Read the contents of an approval file. Errors never quote them."""
    if data.lstrip().startswith(KEY_PREFIX):
        raise IntegrityError("This is an owner key, not an approval. Pass it with --key.")
    line = re.match(APPROVAL_PREFIX + rb"[0-9]{1,5}\n", data)
    if line is None or len(data) > MAX_APPROVAL_SIZE:
        raise IntegrityError("This is not an approval. An owner makes one with `glovebox approve`.")
    if line[0] != _VERSION_LINE:
        raise UnsupportedError("This approval comes from a later Glovebox. Upgrade glovebox-ml.")
    body = record(unpack(data[line.end() :], "approval"), "file tables", "approval")
    tables = [record(x, "id share", "approval") for x in typed(body["tables"], list, "approval")]
    shares = {
        binary(table["id"], SALT_SIZE, "table id"): binary(table["share"], KEY_SIZE, "share")
        for table in tables
    }
    if not 0 < len(shares) == len(tables):
        raise malformed("approval")
    return Approval(binary(body["file"], sha256().digest_size, "file id"), shares)


def file_id(header: Header) -> bytes:
    """What an approval calls its file. It is public."""
    return sha256(header.raw).digest()


def tagged_tables(header: Header) -> list[tuple[bytes, bytes]]:
    """The id and the tag of each table of a joint file."""
    tags = (header.tags[at : at + KEY_SIZE] for at in range(0, len(header.tags), KEY_SIZE))
    return list(zip(header.tables, tags, strict=True))


def own_shares(header: Header, owner: OwnerKey) -> dict[bytes, bytes]:
    """The shares of this owner's tables, by id. There are none if the header was altered.

    Only a holder of a table's key can make its tag: the owner, or an enclave that has a grant.
    """
    tagged = set(tagged_tables(header))
    shares = {id: share_of(owner.table_key(id), header.digest) for id in header.tables}
    return {id: share for id, share in shares.items() if (id, tag_of(share)) in tagged}
