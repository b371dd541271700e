"""The entry point: it picks a command, and turns expected failures into one line."""

import argparse
import errno
import io
import os
import sys
from collections.abc import Sequence
from typing import Any

from glovebox.cli import demo, grant, inspect, keygen, manifest, seal, serve, worker
from glovebox.cli import open as open_
from glovebox.cli.display import printable
from glovebox.errors import Error

# Each module has `add_parser(subparsers)`, which sets `run`. That takes the parsed arguments,
# returns an exit status or None, and does its own heavy imports, so that --help is quick.
COMMANDS = (demo, keygen, seal, serve, worker, grant, open_, inspect, manifest)

_REMEDIES = {
    errno.ENOENT: "Check the path.",
    errno.ENOTDIR: "Check the path.",
    errno.EISDIR: "Give the path of a file.",
    errno.EEXIST: "Choose another output with -o.",
    errno.EACCES: "Check its permissions, or choose another path.",
    errno.EROFS: "Choose another output with -o.",
    errno.ENOSPC: "Free some space, or choose another output with -o.",
}


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        from importlib.metadata import version

        print(f"glovebox {version('glovebox-ml')}")
        parser.exit()


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="glovebox",
        description="Train and run ordinary TensorFlow/Keras models on data you cannot see.",
    )
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for command in COMMANDS:
        command.add_parser(subparsers)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command. The status is 0 on success, 1 on failure and 2 for bad arguments."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        args = _parser().parse_args(argv)
    except SystemExit as stop:
        return int(stop.code or 0)
    try:
        status = args.run(args)
        sys.stdout.flush()
    except KeyboardInterrupt:
        return _fail("Interrupted.", 130)
    except BrokenPipeError:
        # The reader has gone, as after `| head`. Python flushes once more on exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except Error as error:
        return _fail(str(error))
    except OSError as error:
        where = f"{error.filename}: " if error.filename else ""
        remedy = _REMEDIES.get(error.errno or 0, "")
        return _fail(f"{where}{error.strerror or error}. {remedy}".strip())
    return int(status or 0)


def _fail(message: str, status: int = 1) -> int:
    print(f"glovebox: {printable(' '.join(message.splitlines()))}", file=sys.stderr)
    return status
