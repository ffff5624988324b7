"""Reads a page's blocks of code."""

import re
from typing import NamedTuple

from markdown_it import MarkdownIt

_MARK = re.compile(r"# Needs (.+); the tests do not run it\.\n")


class Block(NamedTuple):
    page: str
    line: int  # of the opening fence
    language: str
    title: str | None  # the file that the reader saves it as
    code: str

    @property
    def where(self):
        return f"{self.page}:{self.line}"

    @property
    def needs(self):
        """What it needs that the tests lack, if its first line says so."""
        mark = _MARK.match(self.code)
        return mark and mark[1]


def blocks(page):
    found = []
    for token in MarkdownIt().parse(page.read_text(encoding="utf-8")):
        if token.type in ("fence", "code_block"):
            title = re.search(r'title="(.+?)"', token.info)
            language = token.info.partition(" ")[0]
            found.append(Block(page.name, token.map[0] + 1, language, title and title[1], token.content))
    return found


def commands(code):
    """A shell block's commands, each on one line."""
    lines = (line.strip() for line in code.replace("\\\n", " ").splitlines())
    return [line for line in lines if line and not line.startswith("#")]
