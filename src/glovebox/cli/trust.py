"""The options that say which enclave to trust, and the access token."""

import argparse
from typing import Any

from glovebox.cli.tokens import add_token_option, read_token


def add_trust_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("which enclave to trust")
    either = group.add_mutually_exclusive_group(required=True)
    either.add_argument(
        "--trust-key",
        action="append",
        metavar="FINGERPRINT",
        help="what the enclave printed when it started; get it from someone you trust. With "
        "--roster: the pool's fingerprint, or each member's by repeating the flag",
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
    """The trust options that were given, as keywords for `Enclave.connect` and `owner.grant`."""
    names = "trust_key", "measurement", "collateral", "min_tcb"
    options = {name: getattr(args, name) for name in names} | {"token": read_token(args.token_file)}
    if args.trust_key and getattr(args, "roster", None) is None:
        options["trust_key"] = args.trust_key[-1]
    return {name: value for name, value in options.items() if value is not None}
