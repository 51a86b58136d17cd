"""Checks that are too long for `make test`. Run each from the repository's root, as `python -m tools.NAME`."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "test"))  # for the tests' `support` package
