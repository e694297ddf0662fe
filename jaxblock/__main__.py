"""`python -m jaxblock` is the `jaxblock` command."""

import sys

from jaxblock.cli import main

sys.exit(main())
