"""Tell from its name and its places in the inputs what a dynamic dimension stands for, and its likely sizes."""

import re
from collections.abc import Collection, Sequence
from itertools import count, takewhile

from onnxray.report.graph import Port
from onnxray.report.structure import Summary

_BATCH_NAME = re.compile(r"batch|^(n|b|bs)$", re.IGNORECASE)
_SEQUENCE_NAME = re.compile(r"seq|len|time|frame|token|sample|past|cache|^t$", re.IGNORECASE)
# A first axis with such a name holds the pieces of one item. "Samples" there are items.
_PIECES_NAME = re.compile(r"seq|len|time|step|frame|token|past|cache|node|edge|point|^t$", re.IGNORECASE)
# The likeliest first.
_USUAL_SIZES = (32, 64, 256, 512, 224, 16_000, 3, 2)
_USUAL_IMAGE_SIDES = (224, 256, 512, 640, 384, 64, 32, 3)
LARGEST_GUESSED_SIZE = 200_000


def axes_of(port: Port, dims: Collection[str]) -> list[str]:
    """Returns for each of an input's axes its name among `dims`, or "". An unnamed one is INPUT[AXIS]."""
    names = [
        size if isinstance(size, str) and size in dims else f"{port.name}[{axis}]"
        for axis, size in enumerate(port.shape or ())
    ]
    return [name if name in dims else "" for name in names]


def dims_of_input(port: Port, dims: Collection[str]) -> set[str]:
    """Returns those of `dims` that are sizes of the input's axes, whether or not it declares its rank."""
    if port.shape is not None:
        return set(axes_of(port, dims)) - {""}
    return set(takewhile(lambda name: name in dims, (f"{port.name}[{axis}]" for axis in count())))


def given_dims(summary: Summary) -> dict[str, int]:
    """Returns the sizes that an analysis was given. A name such as "past + length" follows from its terms."""
    worked_out = {*summary.assumed_dims, *summary.implied_dims}
    return {
        name: size
        for name, size in summary.dims.items()
        if name not in worked_out and not {"+", "*"} & set(name)
    }


def is_named_as_batch(name: str) -> bool:
    return bool(_BATCH_NAME.search(name))


def is_named_as_length(name: str) -> bool:
    return not name.endswith("]") and bool(_SEQUENCE_NAME.search(name))


def is_batch(name: str, inputs: Sequence[Port]) -> bool:
    """Whether the dimension is named like a batch, or is only ever the first axis of the inputs."""
    if is_named_as_batch(name):
        return True
    axes = [axes_of(port, [name]) for port in inputs]
    is_later_axis = any(name in names[1:] for names in axes)
    counts_pieces = not name.endswith("]") and _PIECES_NAME.search(name)
    return not counts_pieces and not is_later_axis and any(len(names) > 1 for names in axes)


def usual_sizes(inputs: Sequence[Port], dims: Collection[str]) -> tuple[int, ...]:
    """Returns the sizes to try for those of `dims` that are no batch."""
    return _USUAL_IMAGE_SIDES if has_image_sides(inputs, dims) else _USUAL_SIZES


def has_image_sides(inputs: Sequence[Port], dims: Collection[str]) -> bool:
    """Whether two of `dims` look like the height and width of an image."""
    for port in inputs:
        later = [name for name in axes_of(port, dims)[1:] if name]
        if len(port.shape or ()) == 4 and len(later) >= 2 and not _SEQUENCE_NAME.search(" ".join(later)):
            return True
    return False
