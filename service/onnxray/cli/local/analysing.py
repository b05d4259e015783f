"""What the commands that analyse a local file share."""

import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import wraps
from pathlib import Path
from typing import Any, TypeVar

import click

from onnxray.analysis import analyze, model_files
from onnxray.report import ModelError, Report
from onnxray.report.input_sizes import InputSizes, parse_sizes
from onnxray.text.cleaning import printable

MODEL_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)

Command = TypeVar("Command", bound=Callable[..., Any])


class NoModelError(click.ClickException):
    exit_code = 3


def size_options(command: Callable[..., None]) -> Callable[..., None]:
    """Adds `--dim`, `--shape` and `--value`, and passes them to the command together, as `sizes`."""

    @wraps(command)
    def with_sizes(dims: Sequence[str], shapes: Sequence[str], values: Sequence[str], **others: Any) -> None:
        try:
            sizes = parse_sizes(dims, shapes, values)
        except ValueError as error:
            raise click.UsageError(printable(str(error))) from None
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
    memory = click.option(
        "--memory", default="8GiB", show_default=True, metavar="SIZE", help="The runtime's memory limit."
    )
    return lambda command: timeout(memory(command))


def analyze_or_exit(path: Path, sizes: InputSizes) -> Report:
    with exit_if_not_a_model(path):
        return analyze(path, sizes.dims, shapes=sizes.shapes, values=sizes.values)


@contextmanager
def exit_if_not_a_model(path: Path) -> Iterator[None]:
    """Turns a failure to read the model into a message that names the file, and exit code 3."""
    try:
        yield
    except ModelError as error:
        raise NoModelError(printable(f"{path}: {error.message} ({error.code})")) from None
    except OSError as error:
        raise NoModelError(printable(f"{path} could not be read: {error}")) from None


@contextmanager
def opened_files(path: Path) -> Iterator[tuple[Path, Mapping[str, Path]]]:
    """Gives the model file and its data files by name. An archive is unpacked until the block ends."""
    with tempfile.TemporaryDirectory(prefix="onnxray-") as folder:
        yield model_files(path, Path(folder))
