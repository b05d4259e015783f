"""The options that the client's commands share, and the checks on what people type."""

from __future__ import annotations

import argparse
import os
import re
from collections.abc import Callable, Sequence
from typing import Any
from urllib.parse import urlsplit

from onnxray.text.names import MODEL_NAME

_DEFAULT_URL = "http://127.0.0.1:8000"


class Parser(argparse.ArgumentParser):
    """Reads options as onnxray's other commands do: none is abbreviated, and a value may start with a dash."""

    def __init__(self, name: str, description: str) -> None:
        super().__init__(prog=name, description=description, allow_abbrev=False)
        self.declared: list[argparse.Action] = []
        self.variables: dict[str, str] = {}  # By flag, the environment variable that gives its default.

    def argument(self, name: str, metavar: str, meaning: str, **details: Any) -> None:
        self.declared.append(self.add_argument(name, metavar=metavar, help=meaning, **details))

    def switch(self, flag: str, meaning: str) -> None:
        self.declared.append(self.add_argument(flag, action="store_true", help=meaning))

    def option(self, flag: str, metavar: str, meaning: str, variable: str = "", **details: Any) -> None:
        """Adds an option that takes a value."""
        if variable:
            self.variables[flag] = variable
            # argparse checks a default that is a string, just as it checks a typed value.
            details["default"] = os.environ.get(variable) or details.get("default")
        self.argument(flag, metavar, meaning, **details)

    def repeated(self, flag: str, metavar: str, meaning: str) -> None:
        self.option(flag, metavar, meaning, action="append", default=[])

    def read(self, arguments: Sequence[str]) -> argparse.Namespace:
        taking_values = {flag for each in self.declared if each.nargs != 0 for flag in each.option_strings}
        joined = []
        remaining = list(arguments)
        while remaining and remaining[0] != "--":
            argument = remaining.pop(0)
            if argument in taking_values and remaining and remaining[0] != "--":
                argument += "=" + remaining.pop(0)
            joined.append(argument)
        return self.parse_args(joined + remaining)


def add_service_options(parser: Parser) -> None:
    meaning = f"The service. Default: ONNXRAY_URL, or {_DEFAULT_URL}."
    parser.option("--url", "URL", meaning, "ONNXRAY_URL", type=service_url, default=_DEFAULT_URL)
    parser.option(
        "--token", "TOKEN", "A write token. Default: ONNXRAY_TOKEN.", "ONNXRAY_TOKEN", type=service_token
    )
    parser.option(
        "--retries", "N", "How often to retry a request. Default: 5.", type=whole_number(100), default=5
    )


def whole_number(most: int | None = None) -> Callable[[str], int]:
    def read(text: str) -> int:
        if not text.strip().isdecimal() or (most is not None and int(text) > most):
            bounds = "0 or more" if most is None else f"from 0 to {most}"
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number, {bounds}.")
        return int(text)

    return read


def model_name(name: str) -> str:
    if not re.fullmatch(MODEL_NAME, name):
        raise argparse.ArgumentTypeError("use up to 128 letters, digits, dots, dashes and underscores.")
    return name


def is_web_address(url: str) -> bool:
    """Returns whether this is an http or https address with no password or query."""
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        return False
    return bool(valid) and not re.search(r"[\s?#@<>]", url)


def is_token(text: str) -> bool:
    return re.fullmatch(r"[!-~]*", text) is not None


def service_url(text: str) -> str:
    """Returns the service's root address. Raises ArgumentTypeError with the remedy."""
    url = text.strip()
    if not is_web_address(url):
        raise argparse.ArgumentTypeError(
            "write it like https://onnxray.example.com, with no password or query."
        )
    return url.rstrip("/").removesuffix("/api/v1")


def service_token(text: str) -> str | None:
    """Returns the token, or None for a blank one. Raises ArgumentTypeError with the remedy."""
    if not is_token(text.strip()):
        raise argparse.ArgumentTypeError("a token has no spaces and only ASCII characters.")
    return text.strip() or None
