"""`glovebox open`."""

import argparse
import os

from glovebox.cli.display import aligned

_IN_MEMORY_BYTES = 1 << 26


def add_parser(subparsers: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    summary = "decrypt a sealed result, checkpoint or table"
    parser = subparsers.add_parser("open", help=summary, description=summary)
    parser.add_argument("sealed", metavar="SEALED", help="a result, a checkpoint or a table")
    parser.add_argument("--key", required=True, help="the owner's key file")
    parser.add_argument(
        "-o", "--output", required=True, metavar="FILE", help="a .csv, .parquet or .npz file"
    )
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    from glovebox.owner import opening

    # A small file is read in order, so it may be a pipe.
    large = os.path.getsize(args.sealed) > _IN_MEMORY_BYTES
    arrays = (opening.convert if large else opening.open)(args.sealed, args.key, args.output)
    print(f"Wrote {args.output}, which is not encrypted:")
    print(
        aligned(
            [
                (name, f"{'text' if array.dtype == object else array.dtype} {list(array.shape)}")
                for name, array in arrays.items()
            ]
        )
    )
