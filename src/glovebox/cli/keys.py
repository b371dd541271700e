"""The flags of the commands that open a sealed file: keys, and other owners' approvals."""

import argparse


def add_key_options(parser: argparse.ArgumentParser) -> None:
    key = parser.add_argument(
        "--key",
        action="append",
        required=True,
        help="the owner's key file; repeat it if you hold the keys of several owners",
    )

    def approval(path: str) -> str:
        key.required = False  # Approvals from all the owners need no key.
        return path

    parser.add_argument(
        "--approval",
        action="append",
        type=approval,
        metavar="FILE",
        help="another owner's approval of this file, from `glovebox approve`; one for each owner",
    )
