"""A short document of plain text, which Markdown and the terminal each escape in their own way."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Union
from urllib.parse import quote

from onnxray.text.cleaning import printable

_LONGEST_TEXT = 600
_WORD = r"[\w./:@#$!~%=+-]"
# A code host turns some words into mentions, links or emoji even when escaped, but never inside code.
_ACTIVE_WORD = re.compile(r"[_@#$~/]|[!%]\w|www\.|:[\w+-]+:", re.IGNORECASE)
_TOKEN = re.compile(rf"({_WORD}+)|[\\`*\[\]<>|&]")
_LIST_MARKER = re.compile(r"^(\d*)((?<=\d)[.)](?= |$)|(?<!\d)[-+](?=[- ]|$))")
_URL_SIGNS = "%/:?#@=&+,;[]"


@dataclass(frozen=True)
class Title:
    text: str


@dataclass(frozen=True)
class Paragraph:
    text: str
    label: str = ""


@dataclass(frozen=True)
class Bullets:
    label: str  # Empty for a list that continues the paragraph before it.
    items: list[str]


@dataclass(frozen=True)
class Table:
    header: list[str]
    rows: list[list[str]]
    folded_as: str = ""  # Our own words, behind which a page hides the table until it is asked for.
    statuses: tuple[str, ...] = ()  # Of the rule in each row, by which a terminal colours it.


@dataclass(frozen=True)
class Command:
    """A line for the reader to copy into a shell."""

    text: str


@dataclass(frozen=True)
class Links:
    urls: dict[str, str]  # By our own words for each.


Block = Union[Title, Paragraph, Bullets, Table, Command, Links]  # noqa: UP007 (the client runs on Python 3.9)


def one_line(text: str, longest: int = _LONGEST_TEXT) -> str:
    return printable(text if len(text) <= longest else text[:longest] + "…")


def to_markdown(blocks: list[Block], longest: int = _LONGEST_TEXT) -> str:
    """Returns the blocks as Markdown, with each text cut at `longest` characters."""
    return "\n\n".join(_markdown_block(block, longest) for block in blocks) + "\n"


def _markdown_block(block: Block, longest: int) -> str:
    if isinstance(block, Title):
        return f"### {_escape(block.text, longest)}"
    if isinstance(block, Paragraph):
        if block.label:
            return f"**{block.label}:** {_escape(block.text, longest)}"
        return _escape_line(block.text, longest)
    if isinstance(block, Bullets):
        heading = [f"**{block.label}**"] if block.label else []
        return "\n".join([*heading, *(f"- {_escape_line(item, longest)}" for item in block.items)])
    if isinstance(block, Command):
        # One line that starts with our own words cannot close the fence.
        return f"```sh\n{one_line(block.text)}\n```"
    if isinstance(block, Links):
        return " · ".join(f"[{words}](<{quote(url, safe=_URL_SIGNS)}>)" for words, url in block.urls.items())
    return _markdown_table(block, longest)


def _markdown_table(table: Table, longest: int) -> str:
    cells = [[_escape(cell, longest) for cell in row] for row in table.rows]
    lines = (table.header, ["---"] * len(table.header), *cells)
    text = "\n".join(f"| {' | '.join(line)} |" for line in lines)
    return (
        f"<details><summary>{table.folded_as}</summary>\n\n{text}\n\n</details>" if table.folded_as else text
    )


def _escape_line(text: str, longest: int) -> str:
    """Escapes text that starts a line, where a dash or a number could open a list."""
    return _LIST_MARKER.sub(r"\1\\\2", _escape(text, longest).lstrip(" "))


def _escape(text: str, longest: int) -> str:
    return _TOKEN.sub(_escape_token, one_line(text, longest))


def _escape_token(match: re.Match[str]) -> str:
    if match[1] is None:
        return "&#96;" if match[0] == "`" else f"\\{match[0]}"
    if not _ACTIVE_WORD.search(match[0]):
        return match[0]
    word = match[0].rstrip(".:")
    return f"`{word}`{match[0][len(word) :]}"


def capped(lines: list[str], most: int) -> list[str]:
    return lines if len(lines) <= most else [*lines[:most], f"and {len(lines) - most:,} more"]
