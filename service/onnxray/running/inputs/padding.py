"""Which positions of a batch of sequences are padding, as a mask or a list of lengths says."""

import difflib
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from onnxray.analysis.decoders import axis_names
from onnxray.report.graph import Port
from onnxray.report.structure import Summary
from onnxray.running.inputs.roles import InputRole
from onnxray.running.runtimes.base import Array, Feed

_OTHER_LENGTHS = re.compile(r"past|cache|total|max|min", re.IGNORECASE)


@dataclass(frozen=True)
class TimeAxis:
    """The axis of an input whose length another input gives."""

    port: Port
    axis: int


class Padding:
    def __init__(self, summary: Summary, roles: Mapping[str, InputRole], feed: Feed) -> None:
        """`feed` is one that the model runs on."""
        self._outputs = {port.name: port for port in summary.outputs}
        ports = [
            port for port in summary.inputs if port.shape and isinstance(feed.get(port.name), np.ndarray)
        ]
        data = [port for port in ports if roles[port.name].meaning == "data" and feed[port.name].ndim >= 2]
        # Attention over a cache takes the count of ones as the length, so padding would cut into the past.
        has_cache = any(re.search("past|cache", port.name) for port in summary.inputs)
        self._masks = [
            port
            for port in ports
            if roles[port.name].meaning == "mask" and _is_right_padded(feed[port.name]) and not has_cache
        ]
        self.lengths: dict[str, TimeAxis] = {}
        for port in ports:
            is_length = roles[port.name].meaning == "length" and not _OTHER_LENGTHS.search(port.name)
            if is_length and (time := _described_axis(port, data, feed)):
                self.lengths[port.name] = time

    def shows_padding(self, feed: Feed) -> bool:
        valid = self._valid(feed)
        return valid is not None and not valid.all()

    def shortened(self, feed: Feed, shares: Sequence[float]) -> Feed:
        """Returns the feed with each item cut to its share of its length. The data stays, as padding."""
        feed = dict(feed)
        for port in self._masks:
            mask = feed[port.name]
            counts = _shares_of(np.count_nonzero(mask, axis=1), shares)
            feed[port.name] = (np.arange(mask.shape[1]) < counts[:, None]).astype(mask.dtype)
        for name in self.lengths:
            feed[name] = _shares_of(feed[name], shares).astype(feed[name].dtype)
        return feed

    def padded_positions(self, feed: Feed, outputs: Feed) -> dict[str, Array]:
        """Marks the elements at padded positions, where no caller reads them, in each output that has any."""
        valid = self._valid(feed)
        valid = _tokens_of_prompts(feed) if valid is None else valid
        if valid is None or valid.all():
            return {}
        return {
            name: padded
            for name, output in outputs.items()
            if name in self._outputs and isinstance(output, np.ndarray)
            if (padded := self._padded_part(self._outputs[name], output, valid)) is not None
        }

    def _valid(self, feed: Feed) -> Array | None:
        """Returns, for each item and position, whether it holds data."""
        for port in self._masks:
            return np.asarray(feed[port.name] != 0)
        for name, time in self.lengths.items():
            return np.asarray(np.arange(feed[time.port.name].shape[time.axis]) < feed[name][:, None])
        return None

    def _padded_part(self, port: Port, output: Array, valid: Array) -> Array | None:
        count, length = valid.shape
        if output.ndim < 2 or not output.size or output.dtype.hasobject:
            return None
        declared = port.shape if port.shape and len(port.shape) == output.ndim else [None] * output.ndim
        dynamic = [axis for axis, size in enumerate(declared) if not isinstance(size, int)]
        batch = next((axis for axis, size in enumerate(output.shape) if size == count), None)
        axes = [axis for axis in dynamic or range(output.ndim) if axis != batch]
        time = next((axis for axis in axes if output.shape[axis] == length), None)
        if time is None and output.ndim >= 3 and len(axes) == 1 and dynamic:
            time = axes[0]  # A stride has shortened it.
        if batch is None or time is None:
            return None
        steps = output.shape[time]
        padded = ~valid[:, (np.arange(1, steps + 1) * length - 1) // steps]
        shape = [size if axis in (batch, time) else 1 for axis, size in enumerate(output.shape)]
        return np.broadcast_to((padded if batch < time else padded.T).reshape(shape), output.shape)


def _tokens_of_prompts(feed: Feed) -> Array | None:
    """By this name a mask is understood also if it pads on the left, as a decoder's does, unless it covers a past."""
    mask, ids = feed.get("attention_mask"), feed.get("input_ids")
    if isinstance(mask, np.ndarray) and mask.ndim == 2 and mask.dtype.kind in "iub":
        return np.asarray(mask != 0) if mask.shape == getattr(ids, "shape", None) else None
    return None


def _is_right_padded(mask: Array) -> bool:
    """Whether each row is ones and then zeros. Other masks may mean the opposite, or be added to scores."""
    if mask.ndim != 2 or not mask.size or mask.dtype.hasobject:
        return False
    counts = np.count_nonzero(mask, axis=1)
    return bool(counts.all()) and np.array_equal(mask, np.arange(mask.shape[1]) < counts[:, None])


def _described_axis(lengths: Port, data: list[Port], feed: Feed) -> TimeAxis | None:
    counts = feed[lengths.name]
    if not data or counts.ndim != 1 or not counts.size or counts.dtype.kind not in "iu":
        return None
    [name] = difflib.get_close_matches(lengths.name, [port.name for port in data], n=1, cutoff=0)
    port = next(port for port in data if port.name == name)
    shape, names = feed[name].shape, axis_names(port)
    if len(shape) != len(names):
        return None
    batches = [axis for axis in (0, 1) if shape[axis] == counts.size]
    if not batches:
        return None
    [batch_name, *_] = axis_names(lengths)
    batch = next((axis for axis in batches if names[axis] == batch_name), batches[0])
    others = [axis for axis in range(len(shape)) if axis != batch and shape[axis] >= counts.max()]
    dynamic = [axis for axis in others if isinstance(names[axis], str)]
    if dynamic:
        return TimeAxis(port, max(dynamic, key=lambda axis: shape[axis]))
    return TimeAxis(port, others[0]) if others else None


def _shares_of(counts: Array, shares: Sequence[float]) -> Array:
    return np.asarray(np.ceil(counts * np.resize(shares, counts.shape)), np.int64)
