"""The entry point. `serve` is the enclave's process, so only the chosen command is imported."""

import argparse
import importlib
import io
import sys
from collections.abc import Sequence

from glovebox.errors import Error


def _parser(argv: Sequence[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="glovebox",
        description="Train and run ordinary TensorFlow/Keras models on data you cannot see.",
    )
    chosen, version = argv[:1], ""
    if "serve" not in chosen:
        from glovebox.cli.commands import choose

        chosen, version = choose(argv)
    parser.add_argument("--version", action="version", version=f"glovebox {version}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for command in chosen:
        importlib.import_module(f"glovebox.cli.{command}").add_parser(subparsers)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command. The status is 0 on success, 1 on failure and 2 for bad arguments."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        args = _parser(sys.argv[1:] if argv is None else argv).parse_args(argv)
    except SystemExit as stop:
        return int(stop.code or 0)
    try:
        status = args.run(args)
        sys.stdout.flush()
    except (Error, OSError, ModuleNotFoundError, KeyboardInterrupt) as error:
        from glovebox.cli.failures import report_failure

        return report_failure(error)
    return int(status or 0)
