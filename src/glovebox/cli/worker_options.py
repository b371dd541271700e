"""Checks the workers' addresses and token. An enclave without --worker does not load this."""

import os
from typing import TYPE_CHECKING

from glovebox.cli.tokens import WORKER_TOKEN_VARIABLE, read_token
from glovebox.errors import EnclaveError

if TYPE_CHECKING:
    from glovebox.enclave.shares.links import Workers


def check_workers(addresses: list[str]) -> None:
    from glovebox.wire.tls import parse_address

    distinct = set(map(parse_address, addresses))
    if addresses and not 2 <= len(distinct) == len(addresses):
        raise EnclaveError(
            "a secret is split among at least two workers; give --worker twice or more, with "
            "another address each time"
        )


def read_worker_token(path: str | None) -> str | None:
    """This never falls back to the enclave's token: a worker is not trusted with that."""
    if path is None and not os.environ.get(WORKER_TOKEN_VARIABLE, "").strip():
        return None
    return read_token(path, WORKER_TOKEN_VARIABLE)


def configure_workers(
    addresses: list[str], token_file: str | None, enclave_token: str | None
) -> "Workers":
    """The workers of `glovebox serve`."""
    from glovebox.enclave.shares.links import Workers

    check_workers(addresses)
    token = read_worker_token(token_file)
    if token and token == enclave_token:
        raise EnclaveError(
            "the workers' token is the enclave's own, which would let them in; make another"
        )
    return Workers(tuple(addresses), token)
