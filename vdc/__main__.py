"""Runs the command line as `python -m vdc`."""

import sys

from .cli import main

sys.exit(main())
