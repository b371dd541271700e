"""The flags that say how a table is read, for every command that takes one."""

import argparse
from typing import Any


def add_reading_options(
    parser: argparse.ArgumentParser,
    ids: str = "read this column as ids, which need no list of names",
) -> None:
    group = parser.add_argument_group(
        "reading the table", "Needed only where the file is ambiguous. A message then names one."
    )
    group.add_argument("--sheet", metavar="NAME", help="of a workbook that has several")
    group.add_argument("--separator", metavar="CHAR", help="between fields: ',', ';', tab, ...")
    group.add_argument("--encoding", metavar="NAME", help="of the text, such as cp1252")
    group.add_argument(
        "--header",
        action=argparse.BooleanOptionalAction,
        help="whether the first row has the column names, which become public",
    )
    group.add_argument("--skip-rows", type=int, metavar="N", help="lines above the table")
    group.add_argument("--skip-footer", type=int, metavar="N", help="lines below the table")
    group.add_argument(
        "--quoting",
        choices=["standard", "backslash", "none"],
        help='how a cell holds a quote: as "" in quotes, as \\" in quotes, or as any character',
    )
    group.add_argument("--decimal", choices=[".", ","], metavar="MARK", help="'.' or ','")
    group.add_argument("--date-order", choices=["dmy", "mdy", "ymd"], help="how to read 01/02/2024")
    for flag, metavar, text in (
        ("--missing", "TEXT", "another spelling of a missing value"),
        ("--categorical", "COLUMN", "read this column as categories"),
        (
            "--numeric",
            "COLUMN",
            "read this column as numbers or dates, even if it looks like codes",
        ),
        ("--id", "COLUMN", ids),
        ("--drop", "COLUMN", "leave this column out"),
    ):
        group.add_argument(
            flag, action="append", default=[], metavar=metavar, help=f"{text} (repeatable)"
        )


def add_text_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--text",
        action="append",
        default=[],
        metavar="COLUMN",
        help="read this column as free text, to be sealed as tokens (repeatable)",
    )


def reading_options(args: argparse.Namespace) -> dict[str, Any]:
    """The flags that the functions above added, as keyword arguments for `owner.seal`."""
    from dataclasses import fields

    from glovebox.owner.reading.options import ReadingOptions

    return {f.name: getattr(args, f.name) for f in fields(ReadingOptions) if f.name in args}
