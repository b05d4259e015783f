"""`onnxray run`: run a local model, with no server."""

import sys
from pathlib import Path

import click

from onnxray.cli.local.common import MODEL, exit_codes, print_json, print_outline
from onnxray.cli.options import limit_options, runtime_options, samples_option, size_options, task_option
from onnxray.library.run import run
from onnxray.report.input_sizes import InputSizes
from onnxray.report.runs import TaskChoice
from onnxray.running import RunLimits


@click.command("run")
@click.argument("file", type=MODEL)
@click.option("--against", type=MODEL, help="Compare outputs and latency with this model.")
@samples_option(
    "Your inputs, and perhaps expected outputs: an .npz or .npy, or a folder or archive of cases."
)
@task_option
@runtime_options
@click.option(
    "--reproducer",
    type=click.Path(file_okay=False, path_type=Path),
    metavar="FOLDER",
    help="If the runtime or provider refuses, fails or answers wrongly, write the smallest model that shows it here.",
)
@size_options
@limit_options("run", RunLimits.seconds)
@click.option("--json", "as_json", is_flag=True, help="Print the run as JSON.")
def command(
    file: str,
    against: str | None,
    samples: Path | None,
    task: TaskChoice | None,
    runtime: str,
    provider: str | None,
    provider_options: dict[str, str],
    unconfined: bool,
    reproducer: Path | None,
    sizes: InputSizes,
    timeout: int,
    memory: int,
    as_json: bool,
) -> None:
    """Run FILE, and report its outputs, latency and faults.

    Exits 0 if it ran with no error finding, else 1; 2 on bad usage and 3 if a file is no model.
    """
    with exit_codes():
        result = run(
            file,
            samples,
            against=against,
            task=task,
            runtime=runtime,
            provider=provider,
            provider_options=provider_options,
            unconfined=unconfined,
            reproducer=reproducer,
            dims=sizes.dims,
            shapes=sizes.shapes,
            values=sizes.values,
            timeout=timeout,
            memory=memory,
        )
    if as_json:
        print_json(result)
    else:
        print_outline(result.outline())
    sys.exit(0 if result.passed else 1)
