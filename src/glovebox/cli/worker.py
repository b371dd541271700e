"""`glovebox worker`."""

import argparse
import sys

from glovebox.cli.serve import add_listen_option, serve, size
from glovebox.cli.tokens import WORKER_TOKEN_VARIABLE
from glovebox.cli.worker_options import read_worker_token


def add_parser(subparsers: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    summary = "multiply random shares for enclaves, on a machine that need not be trusted"
    parser = subparsers.add_parser("worker", help=summary, description=summary, allow_abbrev=False)
    add_listen_option(parser)
    parser.add_argument(
        "--token-file",
        metavar="FILE",
        help="holds the worker's access token, which must not be an enclave's "
        f"(default: the variable {WORKER_TOKEN_VARIABLE}, if set)",
    )
    parser.add_argument(
        "--memory",
        type=size,
        metavar="SIZE",
        help="the most that products and kept weights may take, such as 8G (default: half of the "
        "machine's memory, or three quarters of what is free on the GPU if that is less)",
    )
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    from glovebox.worker.server import Worker

    worker = Worker(args.listen, read_worker_token(args.token_file), args.memory)
    print(f"multiplying on the {'GPU' if worker.on_gpu else 'processor'}", file=sys.stderr)
    serve(worker)
