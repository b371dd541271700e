"""`glovebox keygen`."""

import argparse

from glovebox.errors import Error


def add_parser(subparsers: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    summary = "make the owner's secret key"
    parser = subparsers.add_parser("keygen", help=summary, description=summary)
    parser.add_argument("-o", "--output", required=True, metavar="KEY", help="a new file")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    from glovebox.owner import keygen

    try:
        keygen(args.output)
    except FileExistsError as error:
        advice = "One key serves for all your tables. If you do want another, choose a new path"
        raise Error(f"{args.output}: {error.strerror}. {advice} with -o.") from None
    print(f"Wrote {args.output}. Keep it secret, and keep a copy: nothing else opens your results.")
