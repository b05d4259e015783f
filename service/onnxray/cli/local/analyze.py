"""`onnxray analyze`: the report of a local file, with no server."""

from pathlib import Path

import click
import msgspec

from onnxray.cli.local.common import MODEL_FILE, analyze_or_exit, print_outline
from onnxray.cli.options import size_options, usage_errors
from onnxray.render.report import report_outline
from onnxray.report import encode_report
from onnxray.report.input_sizes import InputSizes
from onnxray.targets import TargetError, check_targets, load_target


@click.command("analyze")
@click.argument("file", type=MODEL_FILE)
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
    file: Path,
    sizes: InputSizes,
    target_names: tuple[str, ...],
    as_json: bool,
) -> None:
    """Report on FILE: a model with its data files beside it, or an archive of them.

    Exits 0 for any readable model, 2 on bad usage and 3 if the file is not a model.
    """
    with usage_errors(TargetError, option="--target"):
        targets = [load_target(name) for name in target_names]
    report = analyze_or_exit(file, sizes)
    if targets:
        report.compatibility = check_targets(report, targets)
    if as_json:
        click.echo(msgspec.json.format(encode_report(report)))
    else:
        print_outline(report_outline(report, str(file), with_issues=bool(targets)))
