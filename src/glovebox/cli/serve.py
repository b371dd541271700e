"""`glovebox serve`."""

import argparse
import os
import re
import signal

from glovebox.cli.trust import add_token_option, read_token


def add_parser(subparsers: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    summary = "run an enclave, in protected hardware or on a machine that the owner trusts"
    parser = subparsers.add_parser("serve", help=summary, description=summary, allow_abbrev=False)
    parser.add_argument(
        "--listen",
        default="127.0.0.1:0",
        metavar="HOST:PORT",
        help="port 0 picks a free one; any address but loopback needs an access token "
        "(default: %(default)s)",
    )
    add_token_option(parser)
    parser.add_argument(
        "--memory",
        type=size,
        metavar="SIZE",
        help="the most that all clients' values may take, such as 512M or 8G "
        "(default: half of the machine's memory)",
    )
    parser.set_defaults(run=run)


def size(text: str) -> int:
    """A number of bytes, with a binary unit or none. A bare 8 or 512 is a slip, and refused."""
    if re.fullmatch("[1-9][0-9]{3,20}", text):
        return int(text)
    found = re.fullmatch(r"([1-9][0-9]{0,8}) ?([KMGT])(?:I?B)?", text.upper())
    if found is None:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 512M or 8G")
    return int(found[1]) << 10 * " KMGT".index(found[2])


def run(args: argparse.Namespace) -> None:
    from glovebox.enclave.server import Server

    server = Server(args.listen, read_token(args), args.memory)
    for stop in (signal.SIGINT, signal.SIGTERM):
        # There is nothing to save, and an orderly exit would wait for running kernels.
        signal.signal(stop, lambda *_: os._exit(0))
    server.serve()
