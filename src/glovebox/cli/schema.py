"""`glovebox schema`."""

import argparse
import os
from typing import Any

from glovebox.cli.display import aligned, counted, printable
from glovebox.cli.reading import add_reading_options, add_text_option, reading_options


def add_parser(subparsers: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    summary = "draft a table's schema, for you to edit and pass to `seal --schema`"
    parser = subparsers.add_parser("schema", help=summary, description=summary)
    parser.add_argument("table", metavar="TABLE", help="any file that `seal` reads")
    parser.add_argument("-o", "--output", required=True, metavar="SCHEMA", help="the JSON to write")
    add_text_option(parser)
    add_reading_options(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    from glovebox.owner import progress, schema

    again = " It replaces an earlier file." if os.path.exists(args.output) else ""
    with progress.progress_line() as show, progress.reporting_to(show):
        report = schema(args.table, args.output, **reading_options(args))
    print(f"Wrote a draft to {args.output}, from {counted(report.rows, 'row')}.{again}")
    print(aligned([(field["name"], _describe(field)) for field in report.schema["fields"]]))
    for note in report.notes:
        print(f"Note: {printable(note)}")
    print("Read and edit the draft. Then pass it to `glovebox seal` with --schema.")


def _describe(field: dict[str, Any]) -> str:
    from glovebox.owner.schemas.model import ROLE

    if ROLE in field:
        return {"id": "ids", "text": "text", "drop": "dropped"}[field[ROLE]]
    if "categories" in field:
        return counted(len(field["categories"]), "category", "categories")
    text = f"{field['type']} ({field['format']})" if "format" in field else field["type"]
    limits = field.get("constraints", {})
    return f"{text}, {limits['minimum']} to {limits['maximum']}" if "minimum" in limits else text
