"""`onnxray diff`: compare two local files."""

import sys
from pathlib import Path

import click
import msgspec

from onnxray.analysis import analyze
from onnxray.cli.outline_text import print_outline
from onnxray.compare import diff, diff_markdown
from onnxray.compare.diff_formats import BRIEF, diff_outline
from onnxray.modelfile.sizes import parse_dims, parse_shapes
from onnxray.report import ModelError, Report
from onnxray.report.text import printable

_MODEL = click.Path(exists=True, dir_okay=False, path_type=Path)


class _NoModel(click.ClickException):
    exit_code = 3


@click.command("diff")
@click.argument("base", type=_MODEL)
@click.argument("head", type=_MODEL)
@click.option("--dim", "dims", multiple=True, metavar="NAME=VALUE", help="The size of a named dimension.")
@click.option("--shape", "shapes", multiple=True, metavar="INPUT=1x3x224x224", help="An input's whole shape.")
@click.option(
    "--format",
    "output_format",
    type=click.Choice(["text", "markdown", "json"]),
    default="text",
    show_default=True,
)
@click.option("--json", "as_json", is_flag=True, help="Short for --format json.")
@click.option("--all", "list_all", is_flag=True, help="List every change in text, not just one screen.")
def command(
    base: Path,
    head: Path,
    dims: tuple[str, ...],
    shapes: tuple[str, ...],
    output_format: str,
    as_json: bool,
    list_all: bool,
) -> None:
    """Say what changed from BASE to HEAD, whatever their internal names.

    Exits 0 if they are identical, 1 if they differ, 2 on bad usage and 3 if a file is no model.
    """
    try:
        sizes = parse_dims(list(dims)), parse_shapes(list(shapes))
    except ValueError as error:
        raise click.UsageError(str(error)) from None
    changes = diff(_analyze(base, *sizes), _analyze(head, *sizes))
    if as_json or output_format == "json":
        click.echo(msgspec.json.format(msgspec.json.encode(changes)))
    elif output_format == "markdown":
        click.echo(diff_markdown(changes, str(base), str(head)).encode(), nl=False)
    else:
        print_outline(diff_outline(changes, str(base), str(head), sys.maxsize if list_all else BRIEF))
    sys.exit(0 if changes.identical else 1)


def _analyze(path: Path, dims: dict[str, int], shapes: dict[str, list[int]]) -> Report:
    try:
        return analyze(path, dims, shapes=shapes)
    except ModelError as error:
        raise _NoModel(printable(f"{path}: {error.message} ({error.code})")) from None
