"""`python -m glovebox`."""

import sys

from glovebox.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
