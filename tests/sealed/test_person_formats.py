"""A grant for persons, and its ledger entry. Every later Glovebox must read these fixtures."""

from pathlib import Path

import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from glovebox.enclave.dp import persons
from glovebox.enclave.memory import Memory, MemoryPool
from glovebox.enclave.policy import Accounts
from glovebox.enclave.store import Store
from glovebox.sealed.files import read_owner_key
from glovebox.sealed.grant import Policy, open_grant
from glovebox.sealed.ledger import Entry, parse_ledger
from glovebox.sealed.pool_grant import read_grant

FIXTURES = Path(__file__).parent / "fixtures"
GRANT = FIXTURES / "persons1" / "persons.grant"
ENCLAVE = X25519PrivateKey.from_private_bytes(bytes([1]) * 32)
POLICY, NUMBERS = Policy(epsilon=1.0, delta=1e-6, person="patient", max_rows=2), [1, 0, -1, 1]


def test_the_file_is_as_specified():
    data = GRANT.read_bytes()
    assert data[:17] == b"glovebox-grant/2\n"
    end = 21 + int.from_bytes(data[17:21], "little")
    grant = open_grant(data[21:end], ENCLAVE)
    assert grant.policy == POLICY
    key = HKDF(SHA256(), 32, grant.id, b"glovebox/1 persons").derive(grant.table.key)
    plain = AESGCM(key).decrypt(bytes(12), data[end:], None)
    assert np.frombuffer(plain, "<i4").tolist() == NUMBERS


def test_an_enclave_reads_the_numbers():
    grant, sealed = read_grant(GRANT, "a" * 64)
    account, store = Accounts().find(open_grant(grant, ENCLAVE)), Store(MemoryPool(Memory(1000)))
    persons.load(store, account, memoryview(sealed), len(NUMBERS))
    assert persons.numbers_of(store, frozenset([account])).tolist() == NUMBERS


def test_the_ledger_keeps_the_unit():
    owner = read_owner_key(FIXTURES / "v1" / "owner.key")
    data = (FIXTURES / "persons1" / "persons.ledger").read_bytes()
    assert parse_ledger(data, owner) == [Entry(bytes(32), POLICY)]
