"""`glovebox open`."""

import argparse

from glovebox.cli.display import aligned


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
    from glovebox import owner
    from glovebox.owner.lazy import Opened

    arrays = owner.open(args.sealed, args.key, args.output)
    described = arrays.lazy if isinstance(arrays, Opened) else arrays
    print(f"Wrote {args.output}, which is not encrypted:")
    print(
        aligned(
            [
                (name, f"{'text' if array.dtype == object else array.dtype} {list(array.shape)}")
                for name, array in described.items()
            ]
        )
    )
