"""Small PNG pictures of a sample's input and of a mask."""

import struct
import zlib

import numpy as np

from onnxray.report.changed_samples import LONGEST_SIDE, PNG_SIGNATURE, Picture
from onnxray.running.items import is_float
from onnxray.running.runtimes.base import Array, Feed

_SHORTEST_SIDE = 8
_IMAGENET_MEAN, _IMAGENET_SPREAD = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])
_SLACK = 0.02
_KEPT_BITS = 0b11111000  # Dropping the others halves a photo's bytes.
# Okabe and Ito's colours, which colour-blind people can tell apart.
_CLASS_COLOURS = np.array(
    [
        (230, 159, 0),
        (86, 180, 233),
        (0, 158, 115),
        (240, 228, 66),
        (0, 114, 178),
        (213, 94, 0),
        (204, 121, 167),
    ]
)
_UNCHANGED_OPACITY, _CHANGED_OPACITY = 100, 220


def find_image(feed: Feed, row: int) -> Array | None:
    """Returns a row of the first input that has the shape of an image, as [height, width, channels]."""
    for item in feed.values():
        if not isinstance(item, np.ndarray) or not (is_float(item) or item.dtype.name in ("uint8", "int8")):
            continue
        # With three axes it has no batch. Only colour then tells it from a batch of one spectrogram.
        images = item[None] if item.ndim == 3 and 3 in item.shape[::2] else item
        if images.ndim == 4 and row < len(images):
            for image in (images[row].transpose(1, 2, 0), images[row]):
                if image.shape[2] in (1, 3) and min(image.shape[:2]) >= _SHORTEST_SIDE:
                    return np.asarray(image)
    return None


def image_picture(image: Array, longest_side: int = LONGEST_SIDE) -> Picture:
    pixels = _in_unit_range(np.nan_to_num(image.astype(np.float32), posinf=0, neginf=0))
    for axis, starts in enumerate(_grid(image.shape, longest_side)):
        counts = np.diff(starts, append=image.shape[axis]).reshape(-1, *[1] * (2 - axis))
        pixels = np.add.reduceat(pixels, starts, axis) / counts
    return _encode((pixels.clip(0, 1) * 255).round().astype(np.uint8) & _KEPT_BITS)


def shrink_mask(classes: Array) -> Array:
    """Returns a small copy of one row's classes. Where the row is a stack of masks, they are laid over each other."""
    plane = np.atleast_2d(classes.squeeze())
    plane = plane.reshape(-1, *plane.shape[-2:]).max(0)
    return np.asarray(plane[np.ix_(*_grid(plane.shape, LONGEST_SIDE))])


def mask_picture(classes: Array, others: Array) -> Picture:
    """Gives each class a colour, which is strong where `others` has another class. The background is clear."""
    colours = _CLASS_COLOURS[(classes.astype(np.int64) - 1) % len(_CLASS_COLOURS)]
    opacity = np.where(classes == others, _UNCHANGED_OPACITY, _CHANGED_OPACITY) * (classes != 0)
    return _encode(np.dstack([colours, opacity]).astype(np.uint8))


def _grid(shape: tuple[int, ...], longest_side: int) -> list[Array]:
    """Returns the row and the column at which each pixel of the smaller picture begins."""
    scale = min(1, longest_side / max(shape[:2]))
    counts = [max(1, round(side * scale)) for side in shape[:2]]
    return [np.arange(count) * side // count for count, side in zip(counts, shape, strict=False)]


def _in_unit_range(pixels: Array) -> Array:
    """Undoes the usual normalisations. Any other is stretched to the full range."""
    low, high = float(pixels.min()), float(pixels.max())
    if low >= 0 and high <= 255:
        return pixels if high <= 1 + _SLACK else pixels / 255
    if low >= -1 - _SLACK and high <= 1 + _SLACK:
        return np.asarray((pixels + 1) / 2)
    if pixels.shape[2] == 3:
        restored = pixels * _IMAGENET_SPREAD + _IMAGENET_MEAN
        if restored.min() >= -_SLACK and restored.max() <= 1 + _SLACK:
            return np.asarray(restored)
    return np.asarray((pixels.astype(np.float64) - low) / (high - low or 1))


def _encode(pixels: Array) -> Picture:
    """Writes grey, RGB or RGBA bytes. PNG's filter 2 stores each row as its difference from the one above."""
    height, width, channels = pixels.shape
    rows = np.diff(pixels.reshape(height, -1), axis=0, prepend=np.uint8(0))
    chunks = (
        b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, {1: 0, 3: 2, 4: 6}[channels], 0, 0, 0),
        b"IDAT" + zlib.compress(np.insert(rows, 0, 2, axis=1).tobytes()),
        b"IEND",
    )
    framed = (
        struct.pack(">I", len(each) - 4) + each + struct.pack(">I", zlib.crc32(each)) for each in chunks
    )
    return Picture(PNG_SIGNATURE + b"".join(framed), width, height)
