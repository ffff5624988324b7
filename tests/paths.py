"""Where tests find the repository and the optional public data sets."""

from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def public_data(name):
    """The path of a public data file; skips the test where the data is not beside the checkout."""
    path = ROOT.parent / "shared" / "data" / name
    if not path.exists():
        pytest.skip(f"{name} is not available")
    return path
