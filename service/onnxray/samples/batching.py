"""Recognise an item saved without its batch axis, and a stack of items that the model takes one at a time."""

from collections.abc import Sequence
from enum import Enum

import numpy as np

from onnxray.report.dimensions import is_named_as_batch, is_named_as_length
from onnxray.report.graph import Port
from onnxray.samples.records import Item


class Layout(Enum):
    """How a saved array relates to what one inference takes. The examples are for an input of [1, 3]."""

    EXACT = "exact"  # [1, 3]
    ITEM = "item"  # [3]
    ITEMS = "items"  # [8, 3]
    BATCHES = "batches"  # [8, 1, 3]

    @property
    def is_stack(self) -> bool:
        return self in (Layout.ITEMS, Layout.BATCHES)

    def shape_of_one(self, shape: list[int]) -> list[int]:
        """Returns the shape of what one inference gets."""
        rest = shape[1:] if self.is_stack else shape
        return [1, *rest] if self in (Layout.ITEM, Layout.ITEMS) else rest

    def take(self, item: Item, index: int) -> Item:
        """Returns what the inference with this index gets."""
        if self is Layout.EXACT or not isinstance(item, np.ndarray):
            return item
        return (item[index : index + 1] if self.is_stack else item).reshape(self.shape_of_one([*item.shape]))


def input_layout(shape: list[int] | None, port: Port) -> Layout | None:
    """Returns the layout in which an array of this shape fits the input, or None if there is none."""
    if shape is None or port.shape is None:
        return Layout.EXACT
    for layout in Layout:
        is_possible = not layout.is_stack or (shape and shape[0] > 0)
        if is_possible and shape_fits(layout.shape_of_one(shape), port.shape):
            return layout
    return None


def other_reading(shape: list[int], port: Port, layout: Layout) -> str | None:
    """Says what else the array may be, if taking it in this layout would be a guess."""
    declared = port.shape or []
    names = [size if isinstance(size, str) else "" for size in declared]
    is_time_first = any(map(is_named_as_length, names[:1])) or any(map(is_named_as_batch, names[1:]))
    if layout is Layout.ITEM and is_time_first and not is_named_as_batch(names[0]):
        return "It lacks an axis, and the input's first is not its batch. Save it with every axis."
    is_dynamic = not all(isinstance(size, int) for size in declared)
    if layout is Layout.ITEMS and is_dynamic and set(shape[1:]) == {1}:
        return (
            f"It may be {shape[0]:,} items, or one with its axes in another order. Save one case to a file."
        )
    return None


def output_layout(shape: list[int] | None, port: Port, of_inputs: Layout) -> Layout:
    """Returns the layout of an expected output, which was saved in the same way as the inputs."""
    if shape is None or of_inputs is Layout.EXACT:
        return Layout.EXACT
    if port.shape is None:
        return of_inputs
    if of_inputs.is_stack:
        return Layout.BATCHES if len(shape) > len(port.shape) else Layout.ITEMS
    return Layout.ITEM if len(shape) == len(port.shape) - 1 else Layout.EXACT


def shape_fits(shape: Sequence[int], declared: Sequence[int | str | None]) -> bool:
    if len(shape) != len(declared):
        return False
    return all(size == fixed for size, fixed in zip(shape, declared, strict=True) if isinstance(fixed, int))
