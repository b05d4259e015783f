"""`onnxray diff`: compare two local files."""

import sys

import click

from onnxray.cli.local.common import MODEL, exit_codes, print_json, print_outline
from onnxray.cli.options import size_options
from onnxray.library.diff import diff
from onnxray.render.diff import BRIEF, diff_markdown
from onnxray.report.input_sizes import InputSizes


@click.command("diff")
@click.argument("base", type=MODEL)
@click.argument("head", type=MODEL)
@size_options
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
    base: str,
    head: str,
    sizes: InputSizes,
    output_format: str,
    as_json: bool,
    list_all: bool,
) -> None:
    """Say what changed from BASE to HEAD, whatever their internal names.

    Exits 0 if they are identical, 1 if they differ, 2 on bad usage and 3 if a file is no model.
    """
    with exit_codes():
        changes = diff(base, head, dims=sizes.dims, shapes=sizes.shapes, values=sizes.values)
    if as_json or output_format == "json":
        print_json(changes)
    elif output_format == "markdown":
        click.echo(diff_markdown(changes, changes.base_name, changes.head_name).encode(), nl=False)
    else:
        print_outline(changes.outline(sys.maxsize if list_all else BRIEF))
    sys.exit(0 if changes.identical else 1)
