"""Lays the manual out for Zensical in build/manual: `make docs`.

The pages keep their places in the repository, so their relative links hold as they are. The README is the home page,
and a script or a config that a page links to becomes a page too.
"""

import json
import re
import shutil
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
_LINK = re.compile(r"```.*?```|`[^`\n]*`|\]\((?P<path>(?!\w+:)[^)#\s]+)", re.DOTALL)  # code matches, to be passed over
_LANGUAGES = {".py": "python", ".yaml": "yaml", ".json": "json", ".jsonl": "json", ".sh": "sh"}


def navigation(root: Path) -> list[dict[str, object]]:
    """A part for each folder, with its pages in the order in which the README's table has them."""
    listed = re.findall(r"^\|.*?\]\((docs/[^)#]+)", (root / "README.md").read_text(encoding="utf-8"), re.MULTILINE)

    def pages(pattern: str) -> list[str]:
        found = sorted(path.relative_to(root).as_posix() for path in root.glob(pattern))
        return sorted(found, key=lambda page: listed.index(page) if page in listed else len(listed))

    loose = [page for page in pages("docs/*.md") if page != "docs/tutorial.md"]
    parts: dict[str, object] = {
        "Home": "README.md",
        "Tutorial": "docs/tutorial.md",
        "Guides": pages("docs/guides/*.md"),
        "Reference": pages("docs/reference/*.md"),
        "Project": [*loose, "CONTRIBUTING.md", "CHANGELOG.md"],
    }
    return [{title: content} for title, content in parts.items() if content]


def stage(root: Path, out: Path) -> None:
    shutil.rmtree(out, ignore_errors=True)
    pages = out / "pages"
    shutil.copytree(root / "docs", pages / "docs")
    for page in [*root.glob("*.md"), *root.glob("docs/**/*.md")]:
        _write(pages / page.relative_to(root), _with_sources(page, root, pages))
    config = (root / "tools" / "site.yml").read_text(encoding="utf-8")
    _write(out / "mkdocs.yml", f"{config}nav: {json.dumps(navigation(root))}\n")


def _with_sources(page: Path, root: Path, pages: Path) -> str:
    """The page's text, once each file outside docs/ that it links to has a page. A broken link is left to the build."""

    def relinked(link: re.Match[str]) -> str:
        target = (page.parent / (link["path"] or "")).resolve()
        if not target.is_file() or target.is_relative_to(root / "docs"):
            return link[0]
        name, text = target.relative_to(root).as_posix(), target.read_text(encoding="utf-8")
        if target.suffix == ".md":
            if target.parent != root:
                _write(pages / name, text)
            return link[0]
        code = f"````{_LANGUAGES.get(target.suffix, 'text')}\n{text.rstrip()}\n````"
        _write(pages / f"{name}.md", f"---\nsearch:\n  exclude: true\n---\n\n# {name}\n\n{code}\n")
        return f"{link[0]}.md"

    return _LINK.sub(relinked, page.read_text(encoding="utf-8"))


def _write(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")


if __name__ == "__main__":
    stage(ROOT, ROOT / "build" / "manual")
