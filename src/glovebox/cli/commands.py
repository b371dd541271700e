"""The list of commands. The enclave's process needs only `serve`, and does not load this."""

import importlib
from collections.abc import Sequence

# Modules here, each with an `add_parser(subparsers)` that sets `run`. That takes the parsed
# arguments, returns an exit status or None, and does its own heavy imports, so --help is quick.
COMMANDS = (
    "demo",
    "keygen",
    "schema",
    "seal",
    "mock",
    "serve",
    "worker",
    "grant",
    "approve",
    "open",
    "score",
    "inspect",
    "manifest",
)


def choose(argv: Sequence[str]) -> tuple[Sequence[str], str]:
    """The commands that these arguments may need, and the version for --version to show."""
    if argv and argv[0] in COMMANDS:
        return argv[:1], ""  # Finding the version is slow, and a command never shows it.
    return COMMANDS, importlib.import_module("importlib.metadata").version("glovebox-ml")
