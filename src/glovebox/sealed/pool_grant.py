"""A pool's grant file: an ordinary grant for each member. No enclave reads this container."""

import re
from collections.abc import Mapping, Sequence

import msgpack

from glovebox.errors import IntegrityError, UnsupportedError
from glovebox.sealed.fields import binary, malformed, record, typed, unpack
from glovebox.sealed.files import StrPath
from glovebox.sealed.grant import GRANT_PREFIX
from glovebox.sealed.person_grant import read_grant_file

POOL_GRANT_PREFIX = b"glovebox-pool-grant/"
MAX_MEMBERS = 256
MAX_POOL_GRANT_SIZE = 1 << 21
_VERSION_LINE = POOL_GRANT_PREFIX + b"1\n"
_MAX_GRANT_SIZE = 1 << 16
_FINGERPRINT_SIZE = 32


def encode_pool_grant(grants: Mapping[str, bytes]) -> bytes:
    """The file that holds these grants, which are keyed by their enclaves' fingerprints."""
    members = [{"key": bytes.fromhex(key), "grant": grant} for key, grant in grants.items()]
    body: bytes = msgpack.packb({"members": members})
    return _VERSION_LINE + body


def parse_pool_grant(data: bytes) -> dict[str, bytes]:
    """Each member's grant, by its fingerprint. Only that member can tell if it was altered."""
    what = "pool grant"
    line = re.match(POOL_GRANT_PREFIX + rb"[1-9][0-9]{0,4}\n", data)
    if line and line[0] != _VERSION_LINE:
        raise UnsupportedError("This grant comes from a later Glovebox. Upgrade glovebox-ml.")
    if line is None or len(data) > MAX_POOL_GRANT_SIZE:
        raise malformed(what)
    body = record(unpack(data[line.end() :], what), "members", what)
    members = [record(item, "key grant", what) for item in typed(body["members"], list, what)]
    grants = {
        binary(member["key"], _FINGERPRINT_SIZE, what).hex(): typed(member["grant"], bytes, what)
        for member in members
    }
    if not 1 <= len(grants) == len(members) <= MAX_MEMBERS:
        raise malformed(what)
    if not all(grant.startswith(GRANT_PREFIX) for grant in grants.values()):
        raise malformed(what)
    return grants


def read_grant(path: StrPath, fingerprint: str) -> tuple[bytes, bytes]:
    """The grant to send to one enclave, which may be its part of a pool's, and any persons."""
    data, persons = _read(path)
    if data.startswith(GRANT_PREFIX):
        return data[:_MAX_GRANT_SIZE], persons
    grants = parse_pool_grant(data)
    if fingerprint not in grants:
        raise IntegrityError(
            "This grant is for a pool, and this enclave is not one of its members. An enclave "
            "makes a new key at each start: ask the owner for a new grant."
        )
    return grants[fingerprint], persons


def read_member_grants(path: StrPath, fingerprints: Sequence[str]) -> tuple[list[bytes], bytes]:
    """Each member's grant, in their order, and any persons. The file may name others too."""
    data, persons = _read(path)
    remedy = (
        "Send the owner the file from pool.write_roster, and ask them to run `glovebox grant` "
        "with --roster."
    )
    if data.startswith(GRANT_PREFIX):
        raise IntegrityError(f"This grant is for one enclave, not for a pool. {remedy}")
    grants = parse_pool_grant(data)
    if missing := [key for key in fingerprints if key not in grants]:
        if len(missing) == len(fingerprints):
            raise IntegrityError(
                "This grant is for another pool. Enclaves make new keys at each start, so a grant "
                f"does not outlast those that it names. {remedy}"
            )
        raise IntegrityError(
            f"This grant lacks {len(missing)} of this pool's {len(fingerprints)} members. It is "
            f"for another pool, or they were started after it was made. {remedy}"
        )
    return [grants[key] for key in fingerprints], persons


def _read(path: StrPath) -> tuple[bytes, bytes]:
    with open(path, "rb") as stream:
        data, persons = read_grant_file(stream, MAX_POOL_GRANT_SIZE + 1)
    # Checked here, so that an owner's key given by mistake never leaves this machine.
    if not data.startswith((GRANT_PREFIX, POOL_GRANT_PREFIX)):
        raise IntegrityError("This is not a grant. The owner makes one with `glovebox grant`.")
    return data, persons
