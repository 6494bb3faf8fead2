"""`python -m kgen` is the `kgen` command."""

import sys

from ._cli import main

sys.exit(main())
