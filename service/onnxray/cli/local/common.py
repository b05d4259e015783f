"""How the local commands read a model and print their results."""

import errno
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import click
import msgspec

from onnxray.analysis import analyze, model_files
from onnxray.report import ModelError, Report
from onnxray.report.input_sizes import InputSizes
from onnxray.text.blocks import Block
from onnxray.text.cleaning import printable
from onnxray.text.plain import print_text, shows_styles, to_text

MODEL_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


class MachineFailed(click.ClickException):
    exit_code = 4


class NoModelError(click.ClickException):
    exit_code = 3


def analyze_or_exit(path: Path, sizes: InputSizes) -> Report:
    with exit_if_not_a_model(path):
        return analyze(path, sizes.dims, shapes=sizes.shapes, values=sizes.values)


@contextmanager
def exit_if_not_a_model(path: Path) -> Iterator[None]:
    """Turns a failure to read the model into a message that names the file, and exit code 3, or 4 on a full disk."""
    try:
        yield
    except ModelError as error:
        raise NoModelError(printable(f"{path}: {error.message} ({error.code})")) from None
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise MachineFailed(printable(f"{path} could not be unpacked: {error.strerror}.")) from None
        raise NoModelError(printable(f"{path} could not be read: {error}")) from None


@contextmanager
def opened_files(path: Path) -> Iterator[tuple[Path, Mapping[str, Path]]]:
    """Gives the model file and its data files by name. An archive is unpacked until the block ends."""
    with tempfile.TemporaryDirectory(prefix="onnxray-") as folder:
        yield model_files(path, Path(folder))


def print_outline(blocks: list[Block]) -> None:
    """Prints the blocks as text, with bold headings and coloured results on a terminal."""
    print_text(to_text(blocks, bold_headings=shows_styles()))


def print_json(value: object) -> None:
    click.echo(msgspec.json.format(msgspec.json.encode(value)))
