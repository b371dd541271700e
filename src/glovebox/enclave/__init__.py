"""The trusted server: the only code that sees table keys and plaintext."""

import glovebox.primitives  # noqa: F401 (It registers every op that a program may name.)
