"""`glovebox score`."""

import argparse

from glovebox.cli.display import aligned, counted, printable
from glovebox.cli.keys import add_key_options
from glovebox.cli.reading import add_reading_options


def add_parser(subparsers: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    summary = "run a sealed scorer on a table, on this machine"
    parser = subparsers.add_parser("score", help=summary, description=summary)
    parser.add_argument("scorer", metavar="SCORER", help="the file from the analyst")
    parser.add_argument(
        "table", metavar="TABLE", help="CSV or TSV (gzipped or not), xlsx or Parquet"
    )
    add_key_options(parser)
    parser.add_argument(
        "-o", "--output", required=True, metavar="FILE", help="a .csv, .parquet or .npz file"
    )
    parser.add_argument(
        "--schema", metavar="FILE", help="the Table Schema that the model's table was sealed with"
    )
    parser.add_argument(
        "--tokenizer",
        metavar="NAME_OR_FILE",
        help="the tokenizer that the model's table was sealed with, if that came from a file",
    )
    add_reading_options(parser, ids="keep this column beside the scores")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    from glovebox.owner import progress
    from glovebox.owner.keyring import Keyring
    from glovebox.owner.reading.options import ReadingOptions
    from glovebox.owner.scoring.scores import score_table

    keyring, options = Keyring(args.key, args.approval), ReadingOptions.among(vars(args))
    with progress.progress_line() as show, progress.reporting_to(show):
        scores = score_table(
            args.scorer, args.table, keyring, args.output, args.schema, options, args.tokenizer
        )
    print(f"Scored {counted(scores.rows, 'row')} into {args.output}, which is not encrypted:")
    kinds = {
        name: "text" if array.dtype.hasobject else f"{array.dtype} {list(array.shape[1:]) or ''}"
        for name, array in scores.arrays.items()
    }
    print(aligned([(name, kind.strip()) for name, kind in kinds.items()]))
    for note in scores.notes:
        print(f"Note: {printable(note)}")
