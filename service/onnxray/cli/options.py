"""The options that several commands share, and the checks of their values."""

import os
from argparse import ArgumentTypeError
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import wraps
from pathlib import Path
from typing import Any, TypeVar

import click

from onnxray.client.arguments import service_token
from onnxray.report.input_sizes import parse_sizes
from onnxray.report.runs import TASK_CHOICES
from onnxray.running.runtimes import DEFAULT_RUNTIME, RUNTIMES
from onnxray.text.cleaning import printable
from onnxray.text.quantities import parse_amount

Command = TypeVar("Command", bound=Callable[..., Any])


@contextmanager
def usage_errors(*kinds: type[Exception], option: str | None = None) -> Iterator[None]:
    """Turns these errors into a message about the usage, or about that option, and exit code 2."""
    try:
        yield
    except kinds as error:
        message = printable(str(error))
        if option:
            raise click.BadParameter(message, param_hint=option) from None
        raise click.UsageError(message) from None


def read_by(read: Callable[[str], object]) -> Callable[[click.Context, click.Parameter, str | None], object]:
    """Turns a function that reads an option's text into a callback for click."""

    def callback(_context: click.Context, _option: click.Parameter, text: str | None) -> object:
        try:
            return None if text is None else read(text)
        except (ArgumentTypeError, ValueError) as error:
            raise click.BadParameter(printable(str(error))) from None

    return callback


def bytes_option(flag: str, default: str, meaning: str) -> Callable[[Command], Command]:
    read = read_by(lambda text: parse_amount(text, "bytes"))
    return click.option(flag, default=default, show_default=True, metavar="SIZE", callback=read, help=meaning)


def token_option(scope: str) -> Callable[[Command], Command]:
    read, meaning = read_by(service_token), f"A token of the {scope} scope."
    return click.option("--token", envvar="ONNXRAY_TOKEN", show_envvar=True, callback=read, help=meaning)


def size_options(command: Callable[..., None]) -> Callable[..., None]:
    """Adds `--dim`, `--shape` and `--value`, and passes them to the command together, as `sizes`."""

    @wraps(command)
    def with_sizes(dims: Sequence[str], shapes: Sequence[str], values: Sequence[str], **others: Any) -> None:
        with usage_errors(ValueError):
            sizes = parse_sizes(dims, shapes, values)
        command(sizes=sizes, **others)

    dim = click.option(
        "--dim", "dims", multiple=True, metavar="NAME=SIZE", help="The size of a named dimension."
    )
    shape = click.option(
        "--shape", "shapes", multiple=True, metavar="INPUT=1x3x224x224", help="An input's shape."
    )
    value = click.option(
        "--value",
        "values",
        multiple=True,
        metavar="INPUT=VALUE",
        help="The value of a small input, such as a flag.",
    )
    return dim(shape(value(with_sizes)))


def samples_option(meaning: str) -> Callable[[Command], Command]:
    return click.option("--samples", type=click.Path(exists=True, path_type=Path), help=meaning)


task_option = click.option(
    "--task",
    type=click.Choice(TASK_CHOICES),
    help="What the model decides on the samples. By default it is recognised.",
)


def limit_options(work: str, default_seconds: float) -> Callable[[Command], Command]:
    """Adds `--timeout` and `--memory`. `work` names what they limit, such as "run"."""
    timeout = click.option(
        "--timeout",
        type=click.IntRange(1, 10**6),
        default=int(default_seconds),
        show_default=True,
        metavar="SECONDS",
        help=f"The longest that the {work} may take.",
    )
    return lambda command: timeout(memory_option()(command))


def memory_option() -> Callable[[Command], Command]:
    return bytes_option("--memory", "8GiB", "The runtime's memory limit.")


unconfined_option = click.option(
    "--unconfined",
    is_flag=True,
    help="Give the runtime all your rights, for a driver that needs them. Only for models that you trust.",
)


def runtime_options(command: Callable[..., Any]) -> Callable[..., Any]:
    runtimes = click.Choice(list(RUNTIMES), case_sensitive=False)
    runtime = click.option(
        "--runtime", type=runtimes, default=DEFAULT_RUNTIME, show_default=True, help="The runtime to use."
    )
    provider = click.option(
        "--provider",
        metavar="NAME",
        help="An execution provider of ONNX Runtime, such as CUDA, QNN or WebGPU.",
    )
    provider_options = click.option(
        "--provider-option",
        "provider_options",
        multiple=True,
        metavar="KEY=VALUE",
        callback=_read_provider_options,
        help="An option of the provider, such as device_id=1.",
    )
    return runtime(provider(provider_options(unconfined_option(command))))


def _read_provider_options(
    _context: click.Context, _option: click.Parameter, texts: Sequence[str]
) -> dict[str, str]:
    options = {}
    for text in texts:
        key, _, value = text.partition("=")
        if not key or not value or not text.isprintable():
            raise click.BadParameter(printable(f"{text!r} is not KEY=VALUE."))
        if key in options:
            raise click.BadParameter(f"{key} is given twice.")
        options[key] = value
    return options


def default_cache(*names: str) -> Path:
    """Returns the folder to use when there is no --cache-dir."""
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "onnxray", *names).expanduser()
