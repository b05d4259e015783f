"""Write docs/reference.md from the commands, openapi.yaml and the settings: python -m scripts.generate_reference"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import fields
from pathlib import Path

import click
import yaml

from onnxray.cli.main import cli
from onnxray.settings import Settings, variables

ROOT = Path(__file__).parent.parent
PAGE = ROOT / "docs" / "reference.md"
# The longer first, since it starts with the shorter.
SHORT_PATHS = {
    "V": "/models/{model}/versions/{ref}",
    "M": "/models/{model}",
    "R": "/bundles/{bundle}/versions/{ref}",
    "B": "/bundles/{bundle}",
}

_TEMPLATE = """\
# Commands, routes and settings

<!-- Written by scripts/generate_reference.py. -->

## Commands

{commands}

An option is listed once for all the commands that give it the same meaning. A command's `--help` has its exit codes.

{options}

## Routes

These are under `/api/v1`, and need the scope `read` unless another is named. [openapi.yaml](../openapi.yaml) has their
parameters and fields. {short_paths}

{routes}

## Settings

Sizes take units, as in `500MB` or `64GiB`.

{settings}
"""


def reference() -> str:
    return _TEMPLATE.format(
        commands=_table(("Command", "Does"), _command_rows()),
        options=_table(("Option", "Of", "Meaning"), _option_rows()),
        short_paths=", ".join(f"`{short}` is `{path}`" for short, path in SHORT_PATHS.items()) + ".",
        routes=_table(("Route", "Does"), _route_rows()),
        settings=_table(("Variable", "Default", "Meaning"), _setting_rows()),
    )


def _commands(group: click.Group = cli, prefix: str = "") -> Iterator[tuple[str, click.Command]]:
    context = click.Context(group)
    for name in group.list_commands(context):
        command = group.get_command(context, name)
        if isinstance(command, click.Group):
            yield from _commands(command, f"{name} ")
        elif command:
            yield prefix + name, command


def _command_rows() -> Iterator[tuple[str, ...]]:
    for name, command in _commands():
        arguments = [each.human_readable_name for each in command.params if isinstance(each, click.Argument)]
        yield f"`{' '.join(['onnxray', name, *arguments])}`", command.get_short_help_str(limit=200)


def _option_rows() -> Iterator[tuple[str, ...]]:
    takers: dict[tuple[str, str], list[str]] = defaultdict(list)
    for name, command in _commands():
        for option in command.params:
            if isinstance(option, click.Option) and not option.hidden:
                takers[", ".join(f"`{flag}`" for flag in option.opts), _meaning(option)].append(name)
    for (flags, meaning), names in sorted(takers.items(), key=lambda item: item[0][0].lstrip("`-")):
        yield flags, ", ".join(names), meaning


def _meaning(option: click.Option) -> str:
    meaning = re.sub(r"\s+\[default: (.*)\]", r" Default: \1.", option.help or "")
    if isinstance(option.type, click.Choice):
        meaning += f" One of {', '.join(f'`{choice}`' for choice in option.type.choices)}."
    if option.show_default:
        meaning += f" Default: `{option.default}`."
    return meaning.strip()


def _route_rows() -> Iterator[tuple[str, ...]]:
    for path, operations in yaml.safe_load((ROOT / "openapi.yaml").read_text())["paths"].items():
        path = path.removeprefix("/api/v1")
        for short, whole in SHORT_PATHS.items():
            path = path.replace(whole, short)
        for method, operation in operations.items():
            if method != "parameters":
                scope = "" if operation["x-scope"] == "read" else f" (`{operation['x-scope']}`)"
                yield f"`{method.upper()} {path}`", operation["summary"] + scope


def _setting_rows() -> Iterator[tuple[str, ...]]:
    for variable, setting in zip(variables(), fields(Settings), strict=True):
        default = setting.metadata["default"]
        yield f"`{variable}`", f"`{default}`" if default else "", setting.metadata["meaning"]


def _table(heads: tuple[str, ...], rows: Iterable[tuple[str, ...]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (heads, ("---",) * len(heads), *rows))


if __name__ == "__main__":
    PAGE.write_text(reference())
