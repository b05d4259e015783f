"""Options that `run`, `runner` and `probe` share, and the checks of their values."""

import os
from argparse import ArgumentTypeError
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from onnxray.report.runs import Runtime
from onnxray.running.process.client import RuntimeProcess
from onnxray.running.runtimes import DEFAULT_RUNTIME, RUNTIMES
from onnxray.running.runtimes.base import RuntimeFailure
from onnxray.text.cleaning import printable


def runtime_options(command: Callable[..., Any]) -> Callable[..., Any]:
    runtimes = click.Choice(list(RUNTIMES), case_sensitive=False)
    runtime = click.option(
        "--runtime", type=runtimes, default=DEFAULT_RUNTIME, show_default=True, help="The runtime to use."
    )
    provider = click.option(
        "--provider", metavar="NAME", help="An execution provider of ONNX Runtime, such as CUDA or CoreML."
    )
    return runtime(provider(command))


def installed_runtime(runtime: str, provider: str | None) -> Runtime:
    """Starts the runtime once, and returns its version and its provider's full name. Raises UsageError."""
    with RuntimeProcess(runtime, provider=provider) as process:
        return identify_or_exit(process)


def identify_or_exit(process: RuntimeProcess) -> Runtime:
    """Returns the runtime's version and its provider's full name. Raises UsageError if it is not installed."""
    try:
        return process.identify()
    except RuntimeFailure as failure:
        raise click.UsageError(printable(failure.message)) from None


def read_by(read: Callable[[str], object]) -> Callable[[click.Context, click.Parameter, str | None], object]:
    """Turns a function that reads an option's text into a callback for click."""

    def callback(_context: click.Context, _option: click.Parameter, text: str | None) -> object:
        try:
            return None if text is None else read(text)
        except (ArgumentTypeError, ValueError) as error:
            raise click.BadParameter(printable(str(error))) from None

    return callback


def default_cache(*names: str) -> Path:
    """Returns the folder to use when there is no --cache-dir."""
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "onnxray", *names).expanduser()
