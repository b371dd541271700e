"""What a Gramine manifest runs: `glovebox serve`, once every measured module has loaded.

Gramine refuses a file that has changed, but to Python a file that the host hides is merely absent.
If it is optional, like the C++ core, the enclave would run without it under the same measurement.
"""

import argparse
import importlib
import os
import sys

import glovebox
from glovebox.cli import serve
from glovebox.core import native
from glovebox.errors import EnclaveError, Error


def parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m glovebox.cli.measured")
    parser.add_argument("--core", metavar="FILE", help="the C++ core, if one was measured")
    parser.add_argument("--modules", type=str.split, required=True, help="names, between spaces")
    serve.add_parser(parser.add_subparsers(required=True))
    return parser


def load_core(file: str) -> None:
    # An editable install keeps the core apart from the source.
    glovebox.__path__.append(os.path.dirname(file))
    if native.module() is None:
        raise _missing("the C++ core")


def _load_module(name: str) -> None:
    try:
        module = importlib.import_module(name)
    except (ImportError, OSError) as error:
        raise _missing(f"the module {name} ({error})") from None
    if not getattr(module, "__file__", None):  # A folder imports without its __init__.py too.
        raise _missing(f"the module {name}")


def _missing(what: str) -> EnclaveError:
    return EnclaveError(
        f"cannot load {what}, which is part of this enclave's measurement. Restore the files, or "
        "write and sign the manifest again"
    )


def main() -> None:
    args = parser().parse_args()
    try:
        if args.core:
            load_core(args.core)
        for name in args.modules:
            _load_module(name)
        args.run(args)
    except Error as error:
        sys.exit(f"glovebox: {error}")


if __name__ == "__main__":
    main()
