"""A person as the unit. The owner gives each row its person's number, or -1 to leave it out."""

import numpy as np
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from glovebox.core.types import INT32, Array
from glovebox.enclave.policy import Account, Label
from glovebox.enclave.store import Store, Value
from glovebox.errors import IntegrityError, PolicyError
from glovebox.sealed.keys import derive


def load(store: Store, account: Account, sealed: memoryview, rows: int) -> None:
    """Keep the numbers that came with a grant, for as long as this connection lasts."""
    grant, label = account.grant, frozenset([account])
    if sealed and grant.policy.person and label not in store.persons:
        lease, key = store.lease(len(sealed)), derive(grant.table.key, grant.id, "persons")
        try:
            plain = AESGCM(key).decrypt(bytes(12), sealed[: 2**31 - 1], None)  # Its size limit.
            store.persons[label] = Value(np.frombuffer(plain, INT32).reshape(rows), label, lease)
        except (InvalidTag, ValueError):
            raise IntegrityError("This grant is cut short or altered. Get a fresh copy.") from None


def numbers_of(store: Store, label: Label) -> Array | None:
    """Secret int32 [stored rows], or None if the grant protects rows."""
    if label not in store.persons and any(account.grant.policy.person for account in label):
        raise PolicyError("this grant protects persons; load the table with the whole grant file")
    return store.persons[label].array if label in store.persons else None
