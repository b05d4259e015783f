"""Reads a command line and runs `push` or `accept`, for the installed command and the one-file client alike."""

from __future__ import annotations

import argparse
from collections.abc import Sequence

from onnxray import __version__
from onnxray.client import accept, push
from onnxray.client.arguments import Parser
from onnxray.client.errors import CommandError
from onnxray.client.progress import note

COMMANDS = {"push": push, "accept": accept}


def parser_for(name: str) -> Parser:
    parser = Parser(f"onnxray {name}", COMMANDS[name].DESCRIPTION)
    COMMANDS[name].add_arguments(parser)
    return parser


def main(arguments: Sequence[str]) -> int:
    """Runs the command that the first argument names, and returns its exit code."""
    choice = argparse.ArgumentParser(prog="onnxray", description="Push ONNX models to an onnxray service.")
    choice.add_argument("--version", action="version", version=f"onnxray, version {__version__}")
    choice.add_argument("command", choices=COMMANDS, help="Add --help for its options.")
    name = choice.parse_args(arguments[:1]).command

    options = parser_for(name).read(arguments[1:])
    try:
        exit_code: int = COMMANDS[name].run(options)
    except CommandError as error:
        note(f"Error: {error}")
        return error.exit_code
    except KeyboardInterrupt:
        note("Aborted!")
        return 1
    return exit_code
