"""`glovebox open`."""

import argparse
import os
from typing import TYPE_CHECKING

from glovebox.cli.display import aligned
from glovebox.cli.keys import add_key_options

if TYPE_CHECKING:
    from glovebox.owner.opening import ArrayTally

_IN_MEMORY_BYTES = 1 << 26
_KINDS = {"O": "text", "M": "datetime", "m": "time"}


def add_parser(subparsers: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    summary = "decrypt a sealed result, checkpoint or table"
    parser = subparsers.add_parser("open", help=summary, description=summary)
    parser.add_argument("sealed", metavar="SEALED", help="a result, a checkpoint or a table")
    add_key_options(parser)
    parser.add_argument(
        "-o", "--output", required=True, metavar="FILE", help="a .csv, .parquet or .npz file"
    )
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    from glovebox.owner import opening

    # A small file is read in order, so it may be a pipe.
    small = os.path.getsize(args.sealed) <= _IN_MEMORY_BYTES
    tallies = opening.convert(args.sealed, args.key, args.output, small, args.approval)
    print(f"Wrote {args.output}, which is not encrypted:")
    print(aligned([(name, _describe(tally)) for name, tally in tallies.items()]))


def _describe(tally: "ArrayTally") -> str:
    kind = "date" if tally.dtype == "datetime64[D]" else _KINDS.get(tally.dtype.kind, tally.dtype)
    return ", ".join(filter(None, [f"{kind} {list(tally.shape)}", tally.remark()]))
