"""`glovebox demo`."""

import argparse
import importlib.util
import os

from glovebox.cli.reading import add_reading_options, reading_options
from glovebox.errors import TableError, UnsupportedError


def add_parser(subparsers: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    summary = "play owner, host and enclave: train a model on a sealed table, beside plain Keras"
    parser = subparsers.add_parser("demo", help=summary, description=summary)
    parser.add_argument(
        "table",
        nargs="?",
        metavar="TABLE",
        help="a table to use (default: scikit-learn's breast cancer data)",
    )
    parser.add_argument("--label", metavar="COLUMN", help="the column of classes to predict")
    add_reading_options(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    if (args.table is None) != (args.label is None):
        raise TableError("Give both a table and the column to predict: demo TABLE --label COLUMN")
    needed = ["tensorflow", "keras", "matplotlib", *["sklearn"] * (args.table is None)]
    if missing := [name for name in needed if importlib.util.find_spec(name) is None]:
        raise UnsupportedError(
            f"The demo needs {' and '.join(missing)}. Install Glovebox with its `demo` extra, "
            "as in `pip install '.[demo]'`."
        )
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    os.environ["KERAS_BACKEND"] = "tensorflow"

    from glovebox.cli.demo_steps import run_demo

    run_demo(args.table, args.label, reading_options(args))
