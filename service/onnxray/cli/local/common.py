"""How the local commands take a model, end on an error and print their results."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import click
import msgspec

from onnxray.library.errors import ArgumentError, MachineFailedError, UnreadableFileError
from onnxray.library.remote import is_address
from onnxray.report import ModelError
from onnxray.text.blocks import Block
from onnxray.text.cleaning import printable
from onnxray.text.plain import print_text, shows_styles, to_text


class _PathOrAddress(click.Path):
    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        return value if is_address(str(value)) else super().convert(value, param, ctx)


MODEL = _PathOrAddress(exists=True, dir_okay=False)


class BadInput(click.ClickException):
    exit_code = 2


class NoModelError(click.ClickException):
    exit_code = 3


class MachineFailed(click.ClickException):
    exit_code = 4


@contextmanager
def exit_codes(
    *, bad_input: tuple[type[Exception], ...] = (), machine_failed: tuple[type[Exception], ...] = ()
) -> Iterator[None]:
    """Turns the library's errors, and these others, into a message and an exit code. A warning becomes one line."""
    machine_failed += (MachineFailedError,)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: click.echo(printable(str(message)), err=True)
            yield
    except ArgumentError as error:
        if error.option:
            raise click.BadParameter(printable(str(error)), param_hint=error.option) from None
        raise click.UsageError(printable(str(error))) from None
    except bad_input as error:
        raise BadInput(printable(str(error))) from None
    except ModelError as error:
        raise NoModelError(printable(f"{error.message} ({error.code})")) from None
    except UnreadableFileError as error:
        raise NoModelError(printable(str(error))) from None
    except machine_failed as error:
        raise MachineFailed(printable(str(error))) from None


def print_outline(blocks: list[Block]) -> None:
    """Prints the blocks as text, with bold headings and coloured results on a terminal."""
    print_text(to_text(blocks, styled=shows_styles()))


def print_json(value: object) -> None:
    click.echo(msgspec.json.format(msgspec.json.encode(value)))
