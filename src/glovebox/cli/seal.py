"""`glovebox seal`."""

import argparse
import os

from glovebox.cli.display import counted, format_schema, printable
from glovebox.cli.reading import add_reading_options, add_text_option, reading_options


def add_parser(subparsers: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    summary = "encrypt a table, so that a host can carry it but not read it"
    parser = subparsers.add_parser("seal", help=summary, description=summary)
    parser.add_argument(
        "table", metavar="TABLE", help="CSV or TSV (gzipped or not), xlsx or Parquet"
    )
    parser.add_argument("--key", required=True, help="the owner's key file")
    parser.add_argument("-o", "--output", required=True, metavar="SEALED", help="the file to write")
    parser.add_argument(
        "--schema",
        metavar="FILE",
        help="a Table Schema, as `glovebox schema` drafts; its categories and ranges are public. "
        "Or a sealed table, whose public columns these rows then get",
    )
    parser.add_argument(
        "--like",
        metavar="SEALED",
        help="use this sealed table's categories and statistics; "
        "what a grant reveals of the new table then counts for both",
    )
    parser.add_argument(
        "--publish-categories", action="store_true", help="let anyone read the category names"
    )
    parser.add_argument(
        "--publish",
        action="append",
        default=[],
        metavar="COLUMN",
        help="let anyone read this column's category names (repeatable)",
    )
    parser.add_argument(
        "--range",
        action="append",
        default=[],
        nargs=3,
        metavar=("COLUMN", "LOW", "HIGH"),
        help="public bounds, which private training scales this column by (repeatable)",
    )
    add_text_option(parser)
    parser.add_argument(
        "--tokenizer",
        metavar="NAME_OR_FILE",
        help="for --text: a model's name on the Hugging Face Hub, its folder or its tokenizer.json",
    )
    parser.add_argument(
        "--max-tokens",
        type=int,
        metavar="N",
        help="for --text: the public length to which each text is padded or cut",
    )
    add_reading_options(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    from glovebox.owner import progress, seal

    replaces = os.path.exists(args.output)
    with progress.progress_line() as show, progress.reporting_to(show):
        report = seal(
            args.table,
            args.key,
            args.output,
            schema=args.schema,
            like=args.like,
            publish=args.publish,
            range={name: (low, high) for name, low, high in args.range},
            publish_categories=args.publish_categories,
            tokenizer=args.tokenizer,
            max_tokens=args.max_tokens,
            **reading_options(args),
        )
    size = f"{counted(report.rows, 'row')} and {counted(len(report.schema), 'column')}"
    again = " It replaces an earlier file, and needs a new grant." if replaces else ""
    print(f"Sealed {size} into {args.output}.{again} Anyone who has that file can read this much:")
    print(format_schema(report.schema))
    for note in report.notes:
        print(f"Note: {printable(note)}")
