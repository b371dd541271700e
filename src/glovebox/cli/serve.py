"""`glovebox serve`."""

import argparse
import ipaddress

from glovebox.errors import EnclaveError


def add_parser(subparsers: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    summary = "run an enclave, on a machine that the owner trusts"
    parser = subparsers.add_parser("serve", help=summary, description=summary)
    parser.add_argument(
        "--listen",
        default="127.0.0.1:0",
        metavar="HOST:PORT",
        help="a loopback address; port 0 picks a free one (default: %(default)s)",
    )
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    from glovebox.enclave.server import Server
    from glovebox.wire.tls import parse_address

    if not _is_loopback(parse_address(args.listen)[0]):
        raise EnclaveError(
            "The enclave listens on loopback only, as it cannot yet tell who connects. Use "
            "127.0.0.1, and reach it from other machines through a tunnel such as `ssh -L`."
        )
    Server(args.listen).serve()


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
