"""`onnxray fix`: write a fixed and verified copy of a local model."""

import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import click

from onnxray.cli.local.common import MODEL, exit_codes, print_json, print_outline
from onnxray.cli.local.progress import showing_progress
from onnxray.cli.options import limit_options, samples_option, task_option, unconfined_option, usage_errors
from onnxray.fixing import DEFAULT_LIMITS
from onnxray.fixing.progress import PROGRESS
from onnxray.library.fix import fix
from onnxray.report.fixes import INT8_MODES
from onnxray.report.input_sizes import parse_sizes
from onnxray.text.quantities import parse_share


@click.command("fix")
@click.argument("file", type=MODEL)
@click.option(
    "-o",
    "--output",
    type=click.Path(dir_okay=False, path_type=Path),
    required=True,
    help="The file to write.",
)
@click.option("--target", metavar="ID_OR_FILE", help="Rewrite the model until this target takes it.")
@click.option("--dim", "dims", multiple=True, metavar="NAME=SIZE", help="Fix a named dimension at this size.")
@click.option("--shape", "shapes", multiple=True, metavar="INPUT=1x3x224x224", help="Fix an input's shape.")
@click.option("--float16", is_flag=True, help="Compute in float16. Inputs and outputs keep their types.")
@click.option(
    "--int8", is_flag=True, help="Quantize to int8, in the form that suits the model and the target."
)
@click.option(
    "--int8-mode",
    type=click.Choice(INT8_MODES),
    help="Calibrate activations on --samples, quantize them as the model runs, or quantize only weights.",
)
@click.option(
    "--repair", is_flag=True, help="Change the attribute that keeps FILE from giving what --samples expect."
)
@click.option(
    "--min-cosine",
    type=float,
    metavar="X",
    help="The least cosine similarity that any output may have with FILE's. Nodes stay in float to reach it.",
)
@click.option(
    "--min-kept",
    metavar="SHARE",
    help="The least share of FILE's decisions on --samples to keep, such as 97%. With --int8 it is 95%.",
)
@click.option(
    "--max-accuracy-drop",
    metavar="SHARE",
    help="The most accuracy to lose on labelled --samples, such as 1%.",
)
@samples_option("Real inputs to verify and calibrate on: an .npz or .npy, or a folder or archive of cases.")
@task_option
@limit_options("fix", DEFAULT_LIMITS.seconds)
@unconfined_option
@click.option("--json", "as_json", is_flag=True, help="Print the answer as JSON.")
def command(
    file: str,
    output: Path,
    target: str | None,
    dims: tuple[str, ...],
    shapes: tuple[str, ...],
    float16: bool,
    int8: bool,
    int8_mode: str | None,
    repair: bool,
    min_cosine: float | None,
    min_kept: str | None,
    max_accuracy_drop: str | None,
    samples: Path | None,
    task: str | None,
    timeout: int,
    memory: int,
    unconfined: bool,
    as_json: bool,
) -> None:
    """Write a cleaned, rewritten or quantized copy of FILE, verified by running it against FILE.

    Exits 0 if it was written, and 1 if nothing was; 2 on bad usage and 3 if FILE is not a model.
    """
    with usage_errors(ValueError):
        sizes = parse_sizes(dims, shapes)
        kept, drop = (None if text is None else parse_share(text) for text in (min_kept, max_accuracy_drop))
    with _tidy_on_termination(), exit_codes(), showing_progress(PROGRESS):
        result = fix(
            file,
            output,
            target=target,
            dims=sizes.dims,
            shapes=sizes.shapes,
            float16=float16,
            int8=int8,
            int8_mode=int8_mode,
            repair=repair,
            min_cosine=min_cosine,
            min_kept=kept,
            max_accuracy_drop=drop,
            samples=samples,
            task=task,
            timeout=timeout,
            memory=memory,
            unconfined=unconfined,
        )
    if as_json:
        print_json(result)
    else:
        print_outline(result.outline())
    sys.exit(0 if result.outcome == "fixed" else 1)


@contextmanager
def _tidy_on_termination() -> Iterator[None]:
    """Turns SIGTERM, with which CI cancels a job, into an exit that removes the scratch files."""
    previous = signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)
