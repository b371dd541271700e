"""`glovebox mock`."""

import argparse
import os
import shlex

from glovebox.cli.display import counted, format_schema, printable


def add_parser(subparsers: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    summary = "make up rows for a sealed table from its public header, to try code on"
    parser = subparsers.add_parser("mock", help=summary, description=summary)
    parser.add_argument("sealed", metavar="SEALED", help="a sealed table; its key is not needed")
    parser.add_argument(
        "-o",
        "--output",
        required=True,
        metavar="FILE",
        help="a .sealed table to load, or plain rows in a .csv or .parquet file",
    )
    parser.add_argument(
        "--rows", type=int, metavar="N", help="by default the table's own count, up to 64 MiB"
    )
    parser.add_argument("--seed", type=int, default=0, metavar="N", help="for other rows")
    parser.add_argument(
        "--range",
        action="append",
        default=[],
        nargs=3,
        metavar=("COLUMN", "LOW", "HIGH"),
        help="draw this column's values between these bounds (repeatable)",
    )
    parser.add_argument(
        "--gaps",
        type=float,
        default=0.0,
        metavar="SHARE",
        help="leave this share of the cells empty, in the columns that can hold a gap",
    )
    parser.add_argument(
        "--key", help="your own key for a .sealed output; by default mock.key beside it, made once"
    )
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    from glovebox.owner import mock, progress

    again = " It replaces an earlier file." if os.path.exists(args.output) else ""
    with progress.progress_line() as show, progress.reporting_to(show):
        report = mock(
            args.sealed,
            args.output,
            rows=args.rows,
            seed=args.seed,
            range={name: (low, high) for name, low, high in args.range},
            gaps=args.gaps,
            key=args.key,
        )
    print(f"Wrote {counted(report.rows, 'made-up row')} to {args.output}.{again}")
    print(format_schema(report.schema))
    for note in report.notes:
        print(f"Note: {printable(note)}")
    if report.key:
        print(f"Load it with: gb.Enclave().load({args.output!r}, key={str(report.key)!r})")
        return
    command = ["glovebox", "seal", args.output, "--schema", args.sealed, "--key", "mock.key"]
    command += ["-o", "mock.sealed"]
    if any(column.kind == "text" for column in report.schema):
        command += ["--tokenizer", "NAME_OR_FILE"]
    print("To seal them with the same columns, under a key of your own:")
    if not os.path.exists("mock.key"):
        print("  glovebox keygen -o mock.key")
    print(f"  {shlex.join(command)}")
