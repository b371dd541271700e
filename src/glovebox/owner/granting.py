"""Granting one enclave the use of a sealed table."""

from glovebox.owner.paths import refuse_overwriting, sealed_file
from glovebox.sealed import Policy, TableReader, seal_grant
from glovebox.sealed.files import StrPath, atomic_write, read_owner_key


def grant(
    sealed: StrPath,
    key: StrPath,
    output: StrPath,
    *,
    enclave: str,
    trust_key: str,
    open: bool = False,
) -> str:
    """Let the enclave at "HOST:PORT" use a table, and return in words what the host can learn.

    `trust_key` is the fingerprint that the enclave printed when it started. By default results
    leave only sealed to the owner; with `open`, the host may read anything, the rows included.

    Raises IntegrityError, before connecting, if the key does not open the table; AttestationError
    if the enclave has another fingerprint; and EnclaveError if it cannot be reached.
    """
    # Only this command needs the network.
    from glovebox.client.connection import grant_key

    if not isinstance(open, bool):
        raise TypeError("open must be True or False")
    refuse_overwriting(output, sealed, key)
    owner = read_owner_key(key)
    with sealed_file(sealed) as (header, _):
        table = owner.table_key(header.tables[0])
        TableReader(header, table)
    policy = Policy(open=open)
    with atomic_write(output, private=True) as stream:
        stream.write(seal_grant(table, policy, grant_key(enclave, trust_key)))
    published = any(column.category_names for column in header.columns)
    return _consequences(policy, published)


def _consequences(policy: Policy, published: bool) -> str:
    if policy.open:
        learns = "Whoever holds this grant can read everything in the table, every row included."
    else:
        learns = (
            "Whoever holds this grant can compute on the table, but the enclave gives them no "
            "value from it: results leave only sealed to you.\n"
            "They see the column names and types, the row count, and each column's "
            f"{'category names' if published else 'number of categories'}. They may learn more by "
            "timing the enclave, and a result that you hand back may encode rows."
        )
    return (
        f"{learns}\n"
        "You are trusting the enclave by its key alone: whoever controls its machine can read the "
        "table. The grant ends when that enclave stops."
    )
