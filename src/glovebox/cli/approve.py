"""`glovebox approve`."""

import argparse


def add_parser(subparsers: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    summary = "let the other owners open one result, checkpoint or scorer of several tables"
    parser = subparsers.add_parser("approve", help=summary, description=summary)
    parser.add_argument("sealed", metavar="SEALED", help="the file from the analyst")
    parser.add_argument("--key", required=True, help="the owner's key file")
    parser.add_argument(
        "-o", "--output", required=True, metavar="APPROVAL", help="the file to write"
    )
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    from glovebox.owner import approve

    print(approve(args.sealed, args.key, args.output))
    print(f"\nWrote {args.output}. If you agree, send it privately. If not, delete it.")
