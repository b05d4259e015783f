"""`onnxray run`: run a local model, with no server."""

import sys
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import click

from onnxray.cli.local.common import MODEL_FILE, exit_if_not_a_model, print_json, print_outline
from onnxray.cli.options import (
    identify_or_exit,
    limit_options,
    runtime_options,
    samples_option,
    size_options,
    usage_errors,
)
from onnxray.render.run import run_blocks
from onnxray.report.base import Json
from onnxray.report.input_sizes import InputSizes
from onnxray.report.runs import TASK_CHOICES, TaskChoice
from onnxray.running import Model, RunLimits, RuntimeProcess, check_values, open_model, run_model
from onnxray.samples import SamplesError, check_fit, describe_samples
from onnxray.text.cleaning import clean_text, printable


@click.command("run")
@click.argument("file", type=MODEL_FILE)
@click.option("--against", type=MODEL_FILE, help="Compare outputs and latency with this model.")
@samples_option(
    "Your inputs, and perhaps expected outputs: an .npz or .npy, or a folder or archive of cases."
)
@click.option(
    "--task",
    type=click.Choice(TASK_CHOICES),
    help="What the model decides on the samples. By default it is recognised.",
)
@runtime_options
@size_options
@limit_options("run", RunLimits.seconds)
@click.option("--json", "as_json", is_flag=True, help="Print the run as JSON.")
def command(
    file: Path,
    against: Path | None,
    samples: Path | None,
    task: TaskChoice | None,
    runtime: str,
    provider: str | None,
    sizes: InputSizes,
    timeout: int,
    memory: int,
    as_json: bool,
) -> None:
    """Run FILE, and report its outputs, latency and faults.

    Exits 0 if it ran with no error finding, else 1; 2 on bad usage and 3 if a file is no model.
    """
    # The runtime's process starts while the models are analysed.
    with (
        tempfile.TemporaryDirectory(prefix="onnxray-") as folder,
        RuntimeProcess(runtime, RunLimits(timeout, memory), provider) as process,
    ):
        if not process.is_reference:
            identify_or_exit(process)
        model = _open_or_exit(file, Path(folder, "head"), sizes)
        base = _open_or_exit(against, Path(folder, "base"), sizes) if against else None
        if base and base.name == model.name:
            model, base = (
                replace(model, name=clean_text(str(file))),
                replace(base, name=clean_text(str(against))),
            )
        _check_usage(model, samples, sizes.values)
        result = run_model(
            replace(model, task=task),
            against=base,
            samples=samples,
            sizes=sizes,
            process=process,
        )
    run = result.run
    if as_json:
        print_json(run)
    else:
        print_outline(run_blocks(run, model.name, result.profile))
    has_error = any(finding.severity == "error" for finding in run.findings)
    sys.exit(0 if run.outcome == "ran" and not has_error else 1)


def _open_or_exit(path: Path, folder: Path, sizes: InputSizes) -> Model:
    with exit_if_not_a_model(path):
        return open_model(path, folder, InputSizes(sizes.dims, sizes.shapes))


def _check_usage(model: Model, samples: Path | None, values: Mapping[str, Json]) -> None:
    summary = model.report.summary
    for finding in model.report.findings:
        if finding.code == "unknown_dim":
            raise click.UsageError(printable(f"{finding.message} {finding.advice}"))
    with usage_errors(ValueError, option="--value"):
        check_values(summary.inputs, values)
    with usage_errors(SamplesError, option="--samples"):
        if samples:
            check_fit(describe_samples(samples), summary.inputs, summary.outputs)
