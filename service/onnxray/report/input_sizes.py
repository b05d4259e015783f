"""The sizes and values of a model's inputs, and their text: `batch=2`, `image=1x3x8x8`, `flag=true`."""

import json
import math
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import TypeVar

from onnxray.report.base import Json, Record

LARGEST_DIM = 2**31 - 1
MOST_VALUE_ELEMENTS = 64
_LARGEST_RANK = 32

Scalar = bool | int | float | str

T = TypeVar("T")


class InputSizes(Record):
    """The sizes of named dimensions, the shapes of whole inputs, and the values of small inputs."""

    dims: dict[str, int] = {}
    shapes: dict[str, list[int]] = {}
    values: dict[str, Json] = {}  # Each is a scalar or a short list.

    def __bool__(self) -> bool:
        return bool(self.dims or self.shapes or self.values)

    def without(self, names: Collection[str]) -> "InputSizes":
        kinds: tuple[dict[str, Json], ...] = (self.dims, self.shapes, self.values)
        return InputSizes(*({key: each for key, each in kind.items() if key not in names} for kind in kinds))

    def describe(self, most: int | None = None, notes: Mapping[str, str] | None = None) -> str:
        """Returns text such as "batch=1 (assumed), flag=true". `notes` has the words in brackets, by name."""
        notes = notes or {}
        settings = [
            f"{setting} ({notes[name]})" if name in notes else setting
            for kind in (self.dims, self.shapes, self.values)
            for name, setting in zip(kind, format_settings(kind), strict=True)
        ]
        return ", ".join(settings[:most]) + (" and more" if most and len(settings) > most else "")


def format_settings(settings: Mapping[str, Json]) -> list[str]:
    """Writes dims, shapes or values as the NAME=VALUE texts that the parsers below read."""
    return [f"{name}={json.dumps(value, ensure_ascii=False)}" for name, value in settings.items()]


def parse_sizes(dims: Iterable[str], shapes: Iterable[str], values: Iterable[str] = ()) -> InputSizes:
    """Reads the NAME=VALUE texts of each kind. Like every parser here, it raises ValueError."""
    return InputSizes(parse_dims(dims), parse_shapes(shapes), parse_values(values))


def parse_dims(texts: Iterable[str]) -> dict[str, int]:
    return _parse_settings(texts, parse_size, "a dim is NAME=VALUE, such as batch_size=1")


def parse_shapes(texts: Iterable[str]) -> dict[str, list[int]]:
    return _parse_settings(texts, parse_shape, "a shape is INPUT=SIZES, such as image=1x3x224x224")


def parse_values(texts: Iterable[str]) -> dict[str, Scalar | list[Scalar]]:
    form = "a value is INPUT=VALUE, such as use_cache_branch=false or size=2,3"
    return _parse_settings(texts, parse_value, form)


def parse_size(text: str) -> int:
    if not re.fullmatch(r"\s*[0-9]{1,10}\s*", text) or int(text) > LARGEST_DIM:
        raise ValueError(f"{text!r} is not a whole number from 0 to {LARGEST_DIM:,}.")
    return int(text)


def parse_shape(text: str) -> list[int]:
    """Reads "1x3x8x8". Commas and brackets work too."""
    inner = text.strip("[]() ")
    shape = [parse_size(size) for size in re.split("[xX×,]", inner)] if inner else []
    if len(shape) > _LARGEST_RANK:
        raise ValueError(f"a shape has at most {_LARGEST_RANK} dimensions.")
    return shape


def parse_value(text: str) -> Scalar | list[Scalar]:
    """Reads a number, true, false or a word. Commas make a list, with or without brackets."""
    text = text.strip()
    is_bracketed = text[:1] + text[-1:] in ("[]", "()")
    inner = text[1:-1].strip() if is_bracketed else text
    if not is_bracketed and "," not in inner:
        return _parse_scalar(inner)
    elements = [_parse_scalar(each.strip()) for each in inner.removesuffix(",").split(",")] if inner else []
    if len(elements) > MOST_VALUE_ELEMENTS:
        raise ValueError(f"a value has at most {MOST_VALUE_ELEMENTS} elements.")
    return elements


def _parse_scalar(text: str) -> Scalar:
    if not text or not text.isprintable() or "[" in text or "]" in text:
        raise ValueError("a value is a number, true, false, a word, or a flat list of them.")
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    if re.fullmatch(r"[+-]?[0-9]{1,19}", text) and abs(int(text)) < 2**63:
        return int(text)
    if not re.fullmatch(r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?", text):
        return text[1:-1] if re.fullmatch(r"\".*\"|'.*'", text) else text
    if not math.isfinite(float(text)):
        raise ValueError(f"{text!r} is too large.")
    return float(text)


def _parse_settings(texts: Iterable[str], parse: Callable[[str], T], form: str) -> dict[str, T]:
    settings: dict[str, T] = {}
    for text in texts:
        name, _, written = text.rpartition("=")
        if not name.strip() or not written.strip() or not name.isprintable():
            raise ValueError(f"{text!r}: {form}.")
        try:
            name, value = name.strip(), parse(written.strip())
        except ValueError as error:
            raise ValueError(f"{text!r}: {error}") from None
        if settings.setdefault(name, value) != value:
            raise ValueError(f"{name!r} is given twice, as {settings[name]} and as {value}.")
    return settings
