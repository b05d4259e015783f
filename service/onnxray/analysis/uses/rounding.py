"""Whether a node's sizes make it round in a way that engines often leave out."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from onnxray.report.base import Json
from onnxray.report.compatibility import Trait
from onnxray.report.graph import Node

_MOST_PIXELS = 4096  # Of an axis, that are compared.
_SLACK = 1e-6  # So that an error of rounding does not decide a tie.
_NEGLIGIBLE_SHIFT = 0.01  # In pixels.
_BEFORE_OPSET_11: dict[str, Json] = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}

Positions = NDArray[np.float64]


def rounds_unusually(node: Node, result: Sequence[object] | None) -> bool:
    """`result` is the shape of the output of a pool or a Resize. An unknown size counts as usual."""
    source = node.inputs[0].shape
    if source is None or result is None or len(source) != len(result):
        return False
    sizes = {
        axis: (old, new)
        for axis, (old, new) in enumerate(zip(source, result, strict=True))
        if isinstance(old, int) and isinstance(new, int) and old > 0 and new > 0
    }
    if node.op_type == "Resize":
        return any(_reads_other_pixels(node, old, new) for old, new in sizes.values() if old != new)
    return node.attributes.get("ceil_mode") == 1 and any(
        _overhangs(node, axis - 2, len(source) - 2, old) for axis, (old, _) in sizes.items() if axis > 1
    )


def scale_traits(resize: Node, source: Sequence[int], result: Sequence[int]) -> set[Trait]:
    """A scale that gives no whole size differs from the ratio of the sizes. Engines take one or the other."""
    is_old = resize.op_type == "Upsample" or (resize.opset or 0) < 11
    settings = _BEFORE_OPSET_11 | resize.attributes if is_old else resize.attributes
    mode = settings.get("coordinate_transformation_mode", "half_pixel")
    rounding = settings.get("nearest_mode", "round_prefer_floor")
    scales = next((value.value for value in resize.inputs[1 if is_old else 2 :]), None)
    named = settings.get("axes")
    found: set[Trait] = set()
    for axis, scale in zip(
        named if isinstance(named, list) else range(len(source)), scales or (), strict=False
    ):
        if not (isinstance(scale, float) and scale > 0 and isinstance(axis, int)) or abs(axis) >= len(source):
            continue
        old, new = source[axis], result[axis]
        if abs(old * scale - new) <= _NEGLIGIBLE_SHIFT:
            continue
        found.add("rounded_size")
        given, by_sizes = _positions(mode, old, new, scale), _positions(mode, old, new, new / old)
        if settings.get("mode", "nearest") == "nearest":
            given, by_sizes = _rounded(given, rounding), _rounded(by_sizes, rounding)
        if np.abs(given - by_sizes).max() > _NEGLIGIBLE_SHIFT:
            found.add("inexact_scale")
    return found


def _overhangs(pool: Node, axis: int, axes: int, size: int) -> bool:
    def setting(name: str, default: int, position: int = axis) -> int:
        values = pool.attributes.get(name)
        value = values[position] if isinstance(values, list) and position < len(values) else default
        return value if isinstance(value, int) else default

    window = (setting("kernel_shape", 1) - 1) * setting("dilations", 1) + 1
    padded = size + setting("pads", 0) + setting("pads", 0, axes + axis)
    return (padded - window) % max(setting("strides", 1), 1) != 0


def _reads_other_pixels(resize: Node, old: int, new: int) -> bool:
    """The usual nearest pixel is found by rounding down if the mode is asymmetric, and else half up."""
    mode = resize.attributes.get("coordinate_transformation_mode", "half_pixel")
    if mode == "pytorch_half_pixel" and new == 1:  # It reads the first pixel, and not the middle one.
        return True
    if resize.attributes.get("mode", "nearest") != "nearest" or (resize.opset or 0) < 11:
        return False
    positions = _positions(mode, old, new, new / old)
    usual = "floor" if mode == "asymmetric" else "round_prefer_ceil"
    own = resize.attributes.get("nearest_mode", "round_prefer_floor")
    return not np.array_equal(_rounded(positions, own), _rounded(positions, usual))


def _positions(mode: object, old: int, new: int, scale: float) -> Positions:
    """Returns where on an axis of the input each pixel of the output lies."""
    pixels = np.arange(min(new, _MOST_PIXELS), dtype=np.float64)
    if mode == "asymmetric":
        positions = pixels / scale
    elif mode == "align_corners":
        positions = pixels * (old - 1) / max(new - 1, 1)
    else:
        positions = (pixels + 0.5) / scale - 0.5
    return positions.clip(0, old - 1)


def _rounded(positions: Positions, mode: object) -> Positions:
    half = 0 if mode in ("floor", "ceil") else 0.5
    if mode in ("floor", "round_prefer_ceil"):
        return np.floor(positions + half + _SLACK)
    return np.ceil(positions - half - _SLACK)
