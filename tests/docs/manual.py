"""Reads the manual's pages, code blocks and commands."""

import re
import shlex
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
SHELLS = ("sh", "bash", "console")
_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def text_of(name):
    return (ROOT / "docs" / f"{name}.md").read_text(encoding="utf-8")


def prose(text):
    return _BLOCK.sub("", text)


def blocks(text, *languages):
    return [code for language, code in _BLOCK.findall(text) if language in languages]


def commands(text, *languages):
    """The words of each command in the shell blocks, up to any pipe. A quoted word may span lines."""
    found, pending = [], ""
    for line in "".join(blocks(text, *languages or SHELLS)).replace("\\\n", "").splitlines(keepends=True):
        pending += line
        try:
            words = shlex.split(pending, comments=True)
        except ValueError:
            continue
        pending = ""
        if words:
            found.append(words[: words.index("|")] if "|" in words else words)
    assert not pending, f"a quote is never closed: {pending}"
    return found


def table_rows(text):
    """The cells of every table row, headings included."""
    lines = [line for line in prose(text).splitlines() if line.startswith("| ")]
    return [[cell.strip() for cell in re.split(r"(?<!\\)\|", line)[1:-1]] for line in lines]
