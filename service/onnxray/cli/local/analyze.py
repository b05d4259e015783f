"""`onnxray analyze`: the report of a local file, with no server."""

import click
import msgspec

from onnxray.cli.local.common import MODEL, exit_codes, print_outline
from onnxray.cli.options import size_options
from onnxray.library.analyze import analyze
from onnxray.report import encode_report
from onnxray.report.input_sizes import InputSizes


@click.command("analyze")
@click.argument("file", type=MODEL)
@size_options
@click.option(
    "--target",
    "target_names",
    multiple=True,
    metavar="ID_OR_FILE",
    help="Judge only this target, built in or your own, and list what stands in its way.",
)
@click.option("--json", "as_json", is_flag=True, help="Print the whole report as JSON.")
def command(
    file: str,
    sizes: InputSizes,
    target_names: tuple[str, ...],
    as_json: bool,
) -> None:
    """Report on FILE: a model with its data files beside it, or an archive of them.

    Exits 0 for any readable model, 2 on bad usage and 3 if the file is not a model.
    """
    with exit_codes():
        report = analyze(file, dims=sizes.dims, shapes=sizes.shapes, values=sizes.values, target=target_names)
    if as_json:
        click.echo(msgspec.json.format(encode_report(report)))
    else:
        print_outline(report.outline())
