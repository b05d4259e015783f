"""`onnxray fix`: write a fixed and verified copy of a local model."""

import os
import signal
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import click

from onnxray.cli.local.common import MODEL_FILE, exit_if_not_a_model, print_json, print_outline
from onnxray.cli.options import limit_options, samples_option, usage_errors
from onnxray.fixing import DEFAULT_LIMITS, OptionsError, fix_model
from onnxray.render.fix import fix_blocks
from onnxray.report.fixes import FixOptions, check_options
from onnxray.report.input_sizes import parse_dims, parse_shapes
from onnxray.running import RunLimits, open_model
from onnxray.samples import SamplesError
from onnxray.targets import load_target
from onnxray.text.cleaning import clean_text, printable


@click.command("fix")
@click.argument("file", type=MODEL_FILE)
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
@click.option("--int8", is_flag=True, help="Quantize to int8: calibrated QDQ with --samples, else dynamic.")
@click.option(
    "--min-cosine",
    type=float,
    metavar="X",
    help="The least cosine similarity that any output may have with FILE's. Nodes stay in float to reach it.",
)
@samples_option("Real inputs to verify and calibrate on: an .npz or .npy, or a folder or archive of cases.")
@limit_options("fix", DEFAULT_LIMITS.seconds)
@click.option("--json", "as_json", is_flag=True, help="Print the answer as JSON.")
def command(
    file: Path,
    output: Path,
    target: str | None,
    dims: tuple[str, ...],
    shapes: tuple[str, ...],
    float16: bool,
    int8: bool,
    min_cosine: float | None,
    samples: Path | None,
    timeout: int,
    memory: int,
    as_json: bool,
) -> None:
    """Write a cleaned, rewritten or quantized copy of FILE, verified by running it against FILE.

    Exits 0 if it was written, and 1 if nothing was; 2 on bad usage and 3 if FILE is not a model.
    """
    with usage_errors(ValueError):
        options = FixOptions(
            dims=parse_dims(dims),
            shapes=parse_shapes(shapes),
            float16=float16,
            int8=int8,
            min_cosine=min_cosine,
        )
        check_options(options)
        limits = RunLimits(timeout, memory)
        chosen = None if target is None else load_target(target)
    _check_output(output, [file, samples, Path(target) if target else None])
    with _tidy_on_termination(), tempfile.TemporaryDirectory(prefix="onnxray-") as unpacked:
        with exit_if_not_a_model(file):
            model = open_model(file, Path(unpacked))
        with usage_errors(OptionsError, SamplesError):
            result = fix_model(
                model, options, output.parent, name=output.name, target=chosen, samples=samples, limits=limits
            )
    if as_json:
        print_json(result.fix)
    else:
        written = " and ".join(clean_text(str(path)) for path in (output, *result.data.values()))
        print_outline(fix_blocks(result.fix, model.name, written))
    sys.exit(0 if result.path else 1)


def _check_output(output: Path, sources: list[Path | None]) -> None:
    # Unlike pathlib, os.path raises nothing for a name that is too long.
    if not output.name or not os.path.isdir(output.parent) or not os.access(output.parent, os.W_OK | os.X_OK):
        raise click.UsageError(printable(f"{output.parent} is not a folder that can be written to."))
    if os.path.exists(output) and any(each and each.exists() and output.samefile(each) for each in sources):
        raise click.UsageError(
            printable(f"{output} is read by this fix, and is never changed. Choose another name.")
        )


@contextmanager
def _tidy_on_termination() -> Iterator[None]:
    """Turns SIGTERM, with which CI cancels a job, into an exit that removes the scratch files."""
    previous = signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)
