"""Blocks as plain text. Lines are never wrapped, so a name from a model cannot start one in a CI log."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable

from onnxray.text.blocks import Block, Bullets, Command, Links, Paragraph, Table, Title, one_line

# With this header, a client asks the service for a text that has a terminal's styles.
STYLES_HEADER = "Onnxray-Styles"

_BOLD, _RED, _GREEN, _YELLOW = 1, 31, 32, 33
_COLOURS = {"failed": _RED, "warning": _YELLOW, "accepted": _YELLOW, "passed": _GREEN}
_IN_ASCII = str.maketrans({"→": "->", "×": "x", "…": "..."})


def to_text(blocks: list[Block], *, styled: bool = False) -> str:
    """Returns the blocks as lines of text, each with its line break. `styled` adds a terminal's bold and colours."""
    lines: list[str] = []
    for block in blocks:
        continues = isinstance(block, Bullets) and not block.label
        if lines and not continues:
            lines.append("")
        lines += _lines(block, styled)
    return "".join(f"{line}\n" for line in lines)


def shows_styles() -> bool:
    # Windows consoles differ in whether they understand the codes.
    return sys.stdout.isatty() and os.name != "nt"


def print_text(text: str) -> None:
    """Prints in whatever encoding standard output has."""
    encoding = sys.stdout.encoding or "ascii"
    try:
        text.encode(encoding)
    except UnicodeEncodeError:
        text = text.translate(_IN_ASCII).encode(encoding, "backslashreplace").decode(encoding)
    print(text, end="", flush=True)


def _styled(text: str, code: int) -> str:
    return f"\x1b[{code}m{text}\x1b[0m"


def _lines(block: Block, styled: bool) -> list[str]:
    heading: Callable[[str], str] = (lambda text: _styled(text, _BOLD)) if styled else str
    if isinstance(block, Title):
        return [heading(one_line(block.text))]
    if isinstance(block, Paragraph):
        return [(heading(f"{block.label}: ") if block.label else "") + one_line(block.text)]
    if isinstance(block, Bullets):
        items = [f"- {one_line(item)}" for item in block.items]
        return [heading(block.label), *items] if block.label else items
    if isinstance(block, Command):
        return [f"  $ {one_line(block.text)}"]
    if isinstance(block, Links):
        return [heading(f"{words}: ") + one_line(url) for words, url in block.urls.items()]
    header, *rows = _table_lines(block)
    for index, status in enumerate(block.statuses):
        if styled and status in _COLOURS:
            rows[index] = _styled(rows[index], _COLOURS[status])
    return [heading(header), *rows]


def _table_lines(table: Table) -> list[str]:
    rows = [table.header, *([one_line(cell) for cell in row] for row in table.rows)]
    widths = [max(len(row[column]) for row in rows) for column in range(len(table.header))]
    return [f"| {' | '.join(map(str.ljust, row, widths))}".rstrip() for row in rows]
