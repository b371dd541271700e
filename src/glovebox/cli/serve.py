"""`glovebox serve`."""

import argparse
import os
import re
import signal
import sys
from typing import TYPE_CHECKING

from glovebox.cli import tokens

if TYPE_CHECKING:
    from glovebox.enclave.server import Listener


def add_parser(subparsers: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    summary = "run an enclave, in protected hardware or on a machine that the owner trusts"
    parser = subparsers.add_parser("serve", help=summary, description=summary, allow_abbrev=False)
    add_listen_option(parser)
    tokens.add_token_option(parser)
    parser.add_argument(
        "--memory",
        type=size,
        metavar="SIZE",
        help="the most that all clients' values may take, such as 512M or 8G "
        "(default: half of the machine's memory)",
    )
    parser.add_argument(
        "--worker",
        action="append",
        default=[],
        metavar="HOST:PORT",
        help="a `glovebox worker` for large matrix products; repeat it for two or more. It gets "
        "shares of a table only if the table's grant names its key",
    )
    parser.add_argument(
        "--worker-token-file",
        metavar="FILE",
        help="holds the workers' access token "
        f"(default: the variable {tokens.WORKER_TOKEN_VARIABLE}, if set)",
    )
    parser.set_defaults(run=run)


def add_listen_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--listen",
        default="127.0.0.1:0",
        metavar="HOST:PORT",
        help="port 0 picks a free one; any address but loopback needs an access token "
        "(default: %(default)s)",
    )


def size(text: str) -> int:
    """Bytes, with a binary unit or none. A bare 8 or 512 is refused: its unit was forgotten."""
    if re.fullmatch("[1-9][0-9]{3,20}", text):
        return int(text)
    found = re.fullmatch(r"([1-9][0-9]{0,8}) ?([KMGT])(?:I?B)?", text.upper())
    if found is None:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 512M or 8G")
    return int(found[1]) << 10 * " KMGT".index(found[2])


def run(args: argparse.Namespace) -> None:
    from glovebox.core import native
    from glovebox.enclave.server import Server

    if native.module() is None:
        print("Without its C++ core, this enclave is slow and not constant-time.", file=sys.stderr)
    token, workers = tokens.read_token(args.token_file), None
    if args.worker:
        from glovebox.cli.worker_options import configure_workers

        workers = configure_workers(args.worker, args.worker_token_file, token)
    serve(Server(args.listen, token, args.memory, workers))


def serve(server: "Listener") -> None:
    for stop in (signal.SIGINT, signal.SIGTERM):
        # There is nothing to save, and an orderly exit would wait for running kernels.
        signal.signal(stop, lambda *_: os._exit(0))
    server.serve()
