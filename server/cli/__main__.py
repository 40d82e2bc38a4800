"""`python -m lozenge.server.cli`, which is also how torchrun starts it."""

import sys

from lozenge.server.cli import main

if __name__ == "__main__":
    sys.exit(main())
