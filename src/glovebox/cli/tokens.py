"""Access tokens. No flag takes a token itself: other users can read a command line."""

import argparse
import os
import re

from glovebox.errors import EnclaveError

TOKEN_VARIABLE = "GLOVEBOX_TOKEN"
WORKER_TOKEN_VARIABLE = "GLOVEBOX_WORKER_TOKEN"


def add_token_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--token-file",
        metavar="FILE",
        help=f"holds the enclave's access token (default: the variable {TOKEN_VARIABLE}, if set)",
    )


def read_token(path: str | None, variable: str = TOKEN_VARIABLE) -> str | None:
    """Errors repeat neither the token nor the path, which may be a token given by mistake."""
    if path is not None:
        try:
            with open(path, encoding="utf-8-sig", errors="replace") as file:
                token = file.read(4096)
        except OSError as error:
            raise EnclaveError(
                f"cannot read the token file ({error.strerror}); --token-file takes a path"
            ) from None
    elif not (token := os.environ.get(variable, "")):
        return None
    if not re.fullmatch("[!-~]{16,1024}", token := token.strip()):
        raise EnclaveError(
            f"{variable if path is None else 'the token file'} must hold one token, of 16 to 1,024 "
            "ASCII characters without spaces; `openssl rand -hex 32` makes one"
        )
    return token
