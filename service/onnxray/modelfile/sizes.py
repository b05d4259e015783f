"""The `dim` and `shape` values that people type."""

import re
from collections.abc import Iterable
from typing import TypeVar

LARGEST_DIM = 2**31 - 1
_LARGEST_RANK = 32

T = TypeVar("T")


def parse_dims(texts: Iterable[str]) -> dict[str, int]:
    """`["batch=2"]` gives `{"batch": 2}`. Raises ValueError."""
    dims: dict[str, int] = {}
    for text in texts:
        name, size = _split(text, "a dim is NAME=VALUE, such as batch_size=1")
        _put(dims, name, _size(size, text))
    return dims


def parse_shapes(texts: Iterable[str]) -> dict[str, list[int]]:
    """`["image=1x3x8x8"]` gives `{"image": [1, 3, 8, 8]}`; commas and brackets work too. Raises ValueError."""
    shapes: dict[str, list[int]] = {}
    for text in texts:
        name, sizes = _split(text, "a shape is INPUT=SIZES, such as image=1x3x224x224")
        inner = sizes.strip("[]() ")
        shape = [_size(size, text) for size in re.split("[xX×,]", inner)] if inner else []
        if len(shape) > _LARGEST_RANK:
            raise ValueError(f"{text!r}: a shape has at most {_LARGEST_RANK} dimensions.")
        _put(shapes, name, shape)
    return shapes


def _split(text: str, form: str) -> tuple[str, str]:
    name, _, value = text.rpartition("=")
    if not name.strip() or not value.strip() or not name.isprintable():
        raise ValueError(f"{text!r}: {form}.")
    return name.strip(), value.strip()


def _size(size: str, text: str) -> int:
    if not re.fullmatch(r"\s*[0-9]{1,10}\s*", size) or int(size) > LARGEST_DIM:
        raise ValueError(f"{text!r}: {size!r} is not a whole number from 0 to {LARGEST_DIM:,}.")
    return int(size)


def _put(given: dict[str, T], name: str, value: T) -> None:
    if given.setdefault(name, value) != value:
        raise ValueError(f"{name!r} is given twice, as {given[name]} and as {value}.")
