"""The options that say which enclave to trust, and the access token."""

import argparse
import os
import re
from typing import Any

from glovebox.errors import EnclaveError

TOKEN_VARIABLE = "GLOVEBOX_TOKEN"


def add_trust_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("which enclave to trust")
    either = group.add_mutually_exclusive_group(required=True)
    either.add_argument(
        "--trust-key",
        metavar="FINGERPRINT",
        help="what the enclave printed when it started; get it from someone you trust",
    )
    either.add_argument(
        "--measurement", metavar="HEX", help="the software that its hardware must attest"
    )
    group.add_argument(
        "--collateral",
        metavar="FILE_OR_URL",
        help="with --measurement: where the hardware vendor's certificates come from",
    )
    group.add_argument(
        "--min-tcb",
        metavar="LEVEL",
        help="with --measurement: the lowest patch level to accept. For Intel a status (default: "
        "UpToDate); for AMD it is required, as in snp=24,microcode=219, and may "
        "also ask for mitigations and protections (see docs/deployment.md)",
    )
    add_token_option(parser)


def trust_options(args: argparse.Namespace) -> dict[str, Any]:
    """Those that were given, as keywords for `Enclave.connect` and `grant_key`."""
    names = "trust_key", "measurement", "collateral", "min_tcb"
    options = {name: getattr(args, name) for name in names} | {"token": read_token(args)}
    return {name: value for name, value in options.items() if value is not None}


def add_token_option(parser: argparse.ArgumentParser) -> None:
    # Never the token itself: other users of a machine can read a command line.
    parser.add_argument(
        "--token-file",
        metavar="FILE",
        help=f"holds the enclave's access token (default: the variable {TOKEN_VARIABLE}, if set)",
    )


def read_token(args: argparse.Namespace) -> str | None:
    """Errors repeat neither the token nor the path, which may be a token given by mistake."""
    if args.token_file is not None:
        source = "the token file"
        try:
            with open(args.token_file, encoding="utf-8-sig", errors="replace") as file:
                token = file.read(4096)
        except OSError as error:
            raise EnclaveError(
                f"cannot read the token file ({error.strerror}); --token-file takes a path"
            ) from None
    elif token := os.environ.get(TOKEN_VARIABLE, ""):
        source = TOKEN_VARIABLE
    else:
        return None
    if not re.fullmatch("[!-~]{16,1024}", token := token.strip()):
        raise EnclaveError(
            f"{source} must hold one token, of 16 to 1,024 ASCII characters without spaces; "
            "`openssl rand -hex 32` makes one"
        )
    return token
