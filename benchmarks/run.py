"""Prints the figures of docs/performance.md, but for linear algebra. Run nothing else meanwhile."""

import argparse
import importlib

from timing import machine

# Each is a module here with a function `run(rounds)`. TensorFlow is loaded as late as can be.
PARTS = ["overheads", "sealing", "sealing_csv", "streaming", "products", "train_step"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=PARTS, action="append")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--plot", metavar="PNG", help="draw the steps' ratios")
    options = parser.parse_args()
    print(machine())
    for name in options.only or PARTS:
        part = importlib.import_module(name)
        print(f"\n{part.__doc__}\n")
        found = part.run(options.rounds)
        if name == "train_step" and options.plot:
            part.plot(found, options.plot)


if __name__ == "__main__":
    main()
