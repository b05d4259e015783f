"""Values for a model's inputs. The same name, type, shape and role give the same values on every machine."""

import difflib
import math
import re
import zlib
from collections.abc import Mapping
from typing import Literal

import numpy as np

from onnxray.report.base import Json
from onnxray.report.input_sizes import InputSizes
from onnxray.running.dataflow import Dataflow
from onnxray.running.inputs.given import given_value, numpy_dtype
from onnxray.running.inputs.roles import InputRole, input_roles
from onnxray.running.runtimes.base import Array, Feed, Item

# "usual" comes first. "positive" suits logarithms and roots, and the two others are constant.
Style = Literal["usual", "positive", "ones", "zeros"]

LARGEST_SETTING = 4  # Elements of an input that holds settings, such as a speed, and not data.
# Such a vector is small in use. At full scale a speech model answers with minutes of sound.
_CONDITIONING_SCALE = 0.1
_WORDS = ["the", "model", "reads", "some", "plain", "words", "1", "2"]


class InputGenerator:
    def __init__(self, flow: Dataflow, values: Mapping[str, Json]) -> None:
        self._ports = flow.report.summary.inputs
        self._values = values
        self.roles = input_roles(flow)
        # Attention over a cache takes the count of ones as the length, so padding would cut into the past.
        self._pads_masks = not any(re.search("past|cache", port.name) for port in self._ports)
        self.flags = [port.name for port in self._ports if port.is_flag and port.name not in values]

    def feed(self, sizes: InputSizes, style: Style = "usual", flag: bool = False, draw: int = 0) -> Feed:
        """Each `draw` gives other random numbers."""
        feed = {}
        for port in self._ports:
            shape = tuple(sizes.shapes[port.name])
            if port.name in self._values:
                feed[port.name] = given_value(port, self._values[port.name], shape)
            elif port.name in self.flags:
                feed[port.name] = np.full(shape, flag)
            else:
                # Unlike numpy's newer generators, RandomState promises the same numbers in every release.
                random = np.random.RandomState(zlib.crc32(port.name.encode(), draw))
                feed[port.name] = self._item(port.name, port.dtype or "?", sizes, style, random)
        return feed

    def _item(
        self, name: str, dtype: str, sizes: InputSizes, style: Style, random: np.random.RandomState
    ) -> Item:
        shape = tuple(sizes.shapes[name])
        kind, _, inner = dtype.removesuffix(")").partition("(")
        role = self.roles[name]
        if kind == "optional":
            return self._item(name, inner, sizes, style, random)
        if kind == "seq":
            return [self._item(name, inner, sizes, style, random)] * 2
        if kind == "map":
            keys = role.categories.get(None) or (_WORDS if inner.startswith("string") else [0, 1])
            return {key: 1 if inner.endswith("int64") else float(random.uniform()) for key in keys[:100]}
        if dtype == "string":
            return _strings(role, shape, random)
        numpy_type = numpy_dtype(name, dtype)
        if role.meaning == "mask":
            return self._mask(shape).astype(numpy_type)
        if "float" in dtype or "complex" in dtype:
            is_setting = len(shape) <= 1 and math.prod(shape) <= LARGEST_SETTING and _is_beside_data(sizes)
            numbers = _floats(shape, "ones" if is_setting else style, random)
            if self._is_conditioning(name, sizes):
                numbers *= _CONDITIONING_SCALE
        elif dtype == "bool":
            numbers = random.uniform(size=shape) < 0.8
        else:
            numbers = _integers(name, dtype, role, sizes, style, random)
        if role.compared_with and math.prod(shape) == 1 and "int" in dtype and role.meaning == "data":
            numbers = np.full(shape, role.compared_with[0] if isinstance(role.compared_with[0], int) else 1)
        return _with_categories(np.array(numbers), role, random).astype(numpy_type)

    def _is_conditioning(self, name: str, sizes: InputSizes) -> bool:
        """Returns whether it is a vector that steers a model of tokens, such as a speaker's embedding."""
        port = next(port for port in self._ports if port.name == name)
        is_vector = len(port.shape or ()) == 2 and isinstance((port.shape or [])[1], int)
        has_tokens = any(
            role.table_rows and len(sizes.shapes[other]) == 2 for other, role in self.roles.items()
        )
        return is_vector and has_tokens

    def _mask(self, shape: tuple[int, ...]) -> Array:
        mask = np.ones(shape, np.uint8)
        if self._pads_masks and shape and shape[-1] >= 8:
            mask[..., -(shape[-1] // 8) :] = 0
        return mask


def _is_beside_data(sizes: InputSizes) -> bool:
    return any(math.prod(shape) > LARGEST_SETTING for shape in sizes.shapes.values())


def _floats(shape: tuple[int, ...], style: Style, random: np.random.RandomState) -> Array:
    if style == "usual":
        return np.asarray(random.standard_normal(shape), np.float32)
    if style == "positive":
        return np.asarray(random.uniform(0.1, 0.9, shape), np.float32)
    return np.full(shape, style == "ones", np.float32)


def _integers(
    name: str, dtype: str, role: InputRole, sizes: InputSizes, style: Style, random: np.random.RandomState
) -> Array:
    shape = tuple(sizes.shapes[name])
    rows = role.table_rows
    if style == "zeros":
        return np.zeros(shape, np.int64)
    if role.meaning == "positions" and shape:
        return np.broadcast_to(np.arange(shape[-1]) % (rows or 2**31), shape)
    if role.meaning == "length" and len(shape) <= 2 and style == "usual":
        return np.full(shape, _length(name, sizes))
    if rows:
        # A vocabulary that gains a few tokens keeps its inputs.
        highest = rows if rows <= 1024 else 2 ** int(math.log2(rows))
        return random.randint(0, highest, shape, np.int64)
    if style == "ones" or math.prod(shape) <= LARGEST_SETTING:
        return np.ones(shape, np.int64)
    if dtype in ("uint8", "int8") and style == "usual":
        return random.randint(np.iinfo(dtype).min, np.iinfo(dtype).max + 1, shape, np.int64)
    return random.randint(1, 2 if dtype.endswith("int2") else 8, shape, np.int64)


def _length(name: str, sizes: InputSizes) -> int:
    """Returns the length of the time axis of the input that this one describes."""
    others = [other for other, shape in sizes.shapes.items() if other != name and len(shape) >= 2]
    if not others:
        return 1
    [described] = difflib.get_close_matches(name, others, n=1, cutoff=0)
    shape = sizes.shapes[described]
    free = [size for size in shape if size in sizes.dims.values()]
    return max(free) if max(free, default=1) > 1 else shape[1]


def _strings(role: InputRole, shape: tuple[int, ...], random: np.random.RandomState) -> Array:
    if role.is_text:
        words = [str(word) for known in role.categories.values() for word in known] or _WORDS
        texts = [" ".join(random.choice(words, 8)) for _ in range(math.prod(shape))]
        return np.array(texts, object).reshape(shape)
    return _with_categories(np.full(shape, "1", object), role, random)


def _with_categories(array: Array, role: InputRole, random: np.random.RandomState) -> Array:
    """Replaces the columns that an encoder reads by values that it knows."""
    for column, known in sorted(role.categories.items(), key=lambda entry: entry[0] is not None):
        known = [each for each in known if isinstance(each, str) == array.dtype.hasobject]
        if not known:
            continue
        if column is None or (array.ndim and column < array.shape[-1]):
            part = array if column is None else array[..., column]
            part[...] = np.array(known, object)[random.randint(0, len(known), part.shape)]
    return array
