"""The trusted server: the only code that sees table keys and plaintext."""

# A program may name any op that these register.
import glovebox.linalg
import glovebox.nn
import glovebox.ops  # noqa: F401
