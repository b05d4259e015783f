"""Reads the manual: its pages, the code and the prose in them, and the commands that they describe."""

import re
from typing import NamedTuple

import click

from onnxray.cli.main import cli
from tests.support.servers import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
_FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
CODE_SPAN = re.compile(r"`([^`]+)`")
OPTION = re.compile(r"(?<![\w-])--?[a-z][\w-]*")
INVOCATION = re.compile(r"(?:^| |bin/)onnxray(?:\.pyz)? ([a-z]+)\b([^#|;&]*)")


class CodeBlock(NamedTuple):
    language: str
    text: str
    introduction: str  # The last line before the block.


def page_name(page):
    return str(page.relative_to(ROOT))


def code_blocks(text):
    return [
        CodeBlock(block[1], block[2], text[: block.start()].rstrip().rpartition("\n")[2])
        for block in _FENCED.finditer(text)
    ]


def without_code_blocks(text):
    return _FENCED.sub("", text)


def lines_of_code(page):
    """The lines of the page's code blocks, without any output that they show, and its code spans."""
    text = page.read_text()
    prose = without_code_blocks(text)
    lines = [span.replace("\n", " ") for span in CODE_SPAN.findall(prose)]
    lines += re.findall(r"^    (\S.*)", prose, re.MULTILINE)
    for block in code_blocks(text):
        whole_lines = block.text.replace("\\\n", "").splitlines()
        if block.language == "console":
            lines += [line for line in whole_lines if line.startswith("$ ")]
        elif block.language not in ("python", "text"):
            lines += whole_lines
    return lines


def commands():
    context = click.Context(cli)
    return {name: cli.get_command(context, name) for name in cli.list_commands(context)}


def options_of(command):
    """With those of its subcommands."""
    options = {"--help"} | {option for parameter in command.params for option in parameter.opts}
    return options.union(*map(options_of, getattr(command, "commands", {}).values()))
