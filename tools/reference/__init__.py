"""The pages of docs/reference that come from the code. `make reference` writes them."""

from pathlib import Path

from tools.reference.api import ROOT, api_page
from tools.reference.commands import commands_page
from tools.reference.options import arguments_page

NOTICE = (
    "<!-- `make reference` writes this page from the code. Edit the help texts and docstrings, and not this file. -->"
)


def pages() -> dict[Path, str]:
    parts = {"arguments": arguments_page(), "commands": commands_page(), "api": api_page()}
    folder = ROOT / "docs" / "reference"
    return {folder / f"{name}.md": "\n\n".join([next(page), NOTICE, *page]) + "\n" for name, page in parts.items()}
