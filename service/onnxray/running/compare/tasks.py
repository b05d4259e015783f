"""Recognise what a model decides, from its graph and its outputs on one sample.

A wrong guess would gate a model on something meaningless, so each task needs evidence beyond a shape.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from onnxray.report import Report
from onnxray.report.graph import Node
from onnxray.report.runs import Task, TaskChoice
from onnxray.running.compare.detections import BoxLayout, find_layout
from onnxray.running.compare.parts import ONLY_MOVES_VALUES, find_join
from onnxray.running.items import is_float
from onnxray.running.runtimes.base import Array, Feed

_SOFTMAXES = ("Softmax", "LogSoftmax", "QLinearSoftmax")
_SIGMOIDS = ("Sigmoid", "QLinearSigmoid")
_CHOOSERS = ("ArgMax", "LinearClassifier", "SVMClassifier", "TreeEnsembleClassifier")
_IMAGENET_CLASSES = (1000, 1001)
SMALLEST_VOCABULARY, _SMALLEST_ALPHABET, _SMALLEST_EMBEDDING = 1000, 10, 16
_LEAST_BLANK_SHARE = 0.2
_LONGEST_ENDING = 20
_SURE_MARGIN = 2  # Between the best two logits, which makes one seven times as likely as the other.


@dataclass(frozen=True)
class Reading:
    """How decisions are read from the outputs."""

    task: Task
    output: str
    class_axis: int | None = -1  # None if the output holds the classes themselves.
    threshold: float = 0.5  # For a single score, which stands for two classes.
    blank: int = 0
    time_first: bool = False
    layout: BoxLayout | None = None


def recognise(report: Report, feed: Feed, outputs: Feed, choice: TaskChoice | None) -> Reading | None:
    """Returns None if the task cannot be told, or if no output suits the one that was chosen."""
    if choice == "none":
        return None
    arrays = {name: item for name, item in outputs.items() if isinstance(item, np.ndarray)}
    if choice in (None, "detections"):
        joins = {value.name: find_join(report, value) for value in report.graphs[0].outputs}
        if layout := find_layout(arrays, joins, is_certain=choice is not None):
            return Reading("detections", layout.scores.output, layout=layout)
        # Its boxes cannot be read, and the best class of each candidate is no decision.
        if choice or any(re.search("box", name, re.IGNORECASE) for name in arrays):
            return None
    candidates = [_Output(report, feed, name, array) for name, array in arrays.items() if array.size]
    # A pooled embedding comes before the states that it was pooled from, and those before BERT's pooler.
    candidates.sort(key=lambda each: (each.is_named("pooler"), each.is_named("hidden|token_emb")))
    for is_certain in (False, True) if choice else (False,):
        for task, read in _READERS.items():
            for output in candidates if choice in (None, task) else ():
                if reading := read(output, is_certain):
                    return reading
    return None


def attention_mask(feed: Feed, shape: tuple[int, ...]) -> Array | None:
    """Returns which of the [batch, length] positions hold a token. With a cache, they are the mask's last."""
    masks = (item for name, item in feed.items() if name in ("attention_mask", "input_mask"))
    mask = next(masks, None)
    if not isinstance(mask, np.ndarray) or mask.ndim != 2 or len(shape) != 2:
        return None
    mask = mask[:, -shape[1] :]
    return np.asarray(mask != 0) if mask.shape == shape else None


@dataclass(frozen=True)
class _Output:
    report: Report
    feed: Feed
    name: str
    array: Array

    def is_named(self, pattern: str) -> bool:
        return re.search(pattern, self.name, re.IGNORECASE) is not None

    @cached_property
    def ending(self) -> list[Node]:
        """The last node that computes the output, and then those that only move or resize its values."""
        nodes: list[Node] = []
        value = next((each for each in self.report.graphs[0].outputs if each.name == self.name), None)
        while value and value.producer is not None and len(nodes) < _LONGEST_ENDING:
            node = self.report.node(value.producer)
            nodes.insert(0, node)
            is_passed = node.op_type in (*ONLY_MOVES_VALUES, "Resize", "Upsample")
            value = node.inputs[0] if is_passed and node.inputs else None
        return nodes

    def ends_with(self, *op_types: str) -> bool:
        return any(node.op_type in op_types for node in self.ending)

    @cached_property
    def _inputs(self) -> list[Array]:
        return [item for item in self.feed.values() if isinstance(item, np.ndarray) and item.ndim]

    @property
    def batch(self) -> int | None:
        return len(self._inputs[0]) if self._inputs else None

    @property
    def takes_tokens(self) -> bool:
        return any(
            isinstance(item, np.ndarray) and item.dtype.name in ("int32", "int64") and item.ndim == 2
            for name, item in self.feed.items()
            if "mask" not in name
        )

    @property
    def takes_images(self) -> bool:
        return not self.takes_tokens and any(item.ndim == 4 for item in self._inputs)

    def sums_to_one(self, axis: int) -> bool:
        values = self.array.astype(np.float32)
        return values.shape[axis] > 1 and values.min() >= 0 and np.allclose(values.sum(axis), 1, atol=0.01)

    def is_sure_of_pixels(self, axis: int) -> bool:
        """Whether it looks like logits for one image's pixels, of which many are background.

        Nearly every pixel then has one channel far ahead. A picture in bytes may too, but it is never negative.
        """
        values = self.array.astype(np.float32)
        second, best = np.moveaxis(np.sort(values, axis), axis, 0)[-2:]
        is_sure = (best - second > _SURE_MARGIN) & (values.min(axis) < 0)
        takes_one_image = len(self._inputs) == 1 and bool({1, 3} & {*self._inputs[0].shape[1::2]})
        return bool(takes_one_image and is_sure.mean() > 0.7 and (values.argmax(axis) == 0).mean() > 0.2)

    @property
    def holds_class_scores(self) -> bool:
        if not is_float(self.array) or self.ends_with(*_SIGMOIDS) or self.is_named("att(n|ention)|emb"):
            return False
        return self.ends_with(*_SOFTMAXES) or self.is_named("logit|prob") or self.sums_to_one(-1)

    @property
    def threshold(self) -> float:
        is_probability = self.ends_with(*_SIGMOIDS) or self.is_named("prob")
        return 0.5 if is_probability else 0


def _tokens(output: _Output, is_certain: bool) -> Reading | None:
    array = output.array
    if not is_float(array) or array.ndim not in (2, 3):
        return None
    has_cache = any(re.search("past|cache", name) for name in output.feed)
    is_vocabulary = has_cache or (array.ndim == 3 and array.shape[-1] >= SMALLEST_VOCABULARY)
    is_evident = output.takes_tokens and is_vocabulary and output.holds_class_scores
    return Reading("tokens", output.name) if is_certain or is_evident else None


def _text(output: _Output, is_certain: bool) -> Reading | None:
    """CTC's blank is the first class or the last, and the commonest."""
    array = output.array
    if not is_float(array) or array.ndim != 3 or (output.takes_tokens and not is_certain):
        return None
    counts = np.bincount(array.astype(np.float32).argmax(-1).ravel(), minlength=array.shape[-1])
    blank = 0 if counts[0] >= counts[-1] else len(counts) - 1
    has_blank = counts[blank] == counts.max() and counts[blank] >= _LEAST_BLANK_SHARE * counts.sum()
    is_scores = output.holds_class_scores or (output.takes_images and not output.is_named("hidden|feat|emb"))
    has_frames = max(array.shape[:2]) > (output.batch or 1)
    if not is_certain and not (has_blank and is_scores and has_frames and len(counts) >= _SMALLEST_ALPHABET):
        return None
    time_first = array.shape[0] != output.batch and array.shape[1] == output.batch
    return Reading("text", output.name, blank=blank, time_first=time_first)


def _masks(output: _Output, is_certain: bool) -> Reading | None:
    array = output.array
    if array.ndim not in (3, 4) or array.dtype.hasobject or not (is_certain or output.takes_images):
        return None
    if not is_float(array):
        is_evident = output.ends_with("ArgMax") or output.is_named("mask|seg")
        return Reading("masks", output.name, None) if is_certain or is_evident else None
    if array.ndim == 3:
        return None
    is_last = output.sums_to_one(-1) or (array.shape[-1] < array.shape[1] == array.shape[2])
    axis = -1 if is_last and not output.sums_to_one(1) else 1
    channels = array.shape[axis]
    if array.size == len(array) * channels:
        return None
    if channels == 1:
        # A grey picture can end in a sigmoid too, but only a mask is nearly all black or white.
        is_sharp = (
            output.ends_with(*_SIGMOIDS) and (np.abs(array.astype(np.float32) - 0.5) > 0.4).mean() > 0.9
        )
        is_evident = is_sharp or output.is_named("mask|seg|logit")
    else:
        # Pictures and optical flow are resized too, and have at most four channels.
        is_resized = (
            output.ends_with("Resize", "Upsample") and channels > 4 and not output.is_named("feat|heat")
        )
        is_scores = output.sums_to_one(axis) or output.is_named("seg|logit") or is_resized
        is_scores = is_scores or (not output.is_named("feat|heat|flow") and output.is_sure_of_pixels(axis))
        is_evident = is_scores and not output.ends_with(*_SIGMOIDS) and not output.is_named("att(n|ention)")
    return Reading("masks", output.name, axis, output.threshold) if is_certain or is_evident else None


def _classes(output: _Output, is_certain: bool) -> Reading | None:
    array = output.array
    if not is_float(array):
        is_chosen = output.ends_with(*_CHOOSERS) or output.is_named("^(output_)?label$")
        return Reading("classes", output.name, None) if is_certain or is_chosen else None
    if array.ndim < 2:
        return Reading("classes", output.name, threshold=output.threshold) if is_certain else None
    has_rows = array.size == array.shape[0] * array.shape[1]  # Also [batch, classes, 1, 1].
    axis = 1 if has_rows else -1
    is_imagenet = has_rows and output.takes_images and array.shape[1] in _IMAGENET_CLASSES
    has_tags = array.ndim == 3 and output.takes_tokens
    is_evident = (
        array.shape[axis] > 1 and (has_rows or has_tags) and (output.holds_class_scores or is_imagenet)
    )
    return Reading("classes", output.name, axis, output.threshold) if is_certain or is_evident else None


def _neighbours(output: _Output, is_certain: bool) -> Reading | None:
    array = output.array
    if not is_float(array) or array.ndim < 2:
        return None
    if array.ndim == 3:
        can_pool = output.takes_images or attention_mask(output.feed, array.shape[:2]) is not None
        is_evident = can_pool and output.is_named("^(last_hidden_state|token_embeddings)$")
    elif array.ndim == 2 and array.shape[1] >= _SMALLEST_EMBEDDING:
        is_unit = np.allclose(np.linalg.norm(array.astype(np.float32), axis=1), 1, atol=0.01)
        is_evident = is_unit or output.is_named("emb|pooler")
    else:
        is_evident = False
    return Reading("neighbours", output.name) if is_certain or is_evident else None


_READERS: dict[Task, Callable[[_Output, bool], Reading | None]] = {
    "tokens": _tokens,
    "masks": _masks,
    "text": _text,
    "classes": _classes,
    "neighbours": _neighbours,
}
