"""Read the boxes out of a detector's outputs, in whichever usual layout, and match those of two models."""

import re
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from onnxray.running.compare.parts import Join
from onnxray.running.items import is_float
from onnxray.running.runtimes.base import Array

_LEAST_SCORE = 0.25
_LEAST_OVERLAP = 0.5  # Intersection over union.
# The overlap above which YOLOv5 and YOLOv8 suppress a box by default, and how many they keep.
_SUPPRESSION, _SUPPRESSION_IN_V8, _MOST_BOXES = 0.45, 0.7, 300
# A model with no more candidates than this, and logits, is trained to need no suppression.
_MOST_QUERIES = 1000
_FEWEST_CANDIDATES = 16
_SLACK = 0.01  # Rounding and quantization carry a value this far beyond its range.

Arrays = Mapping[str, Array]


class Boxes(NamedTuple):
    """The detections in one image, best first."""

    corners: Array
    scores: Array
    classes: Array


@dataclass(frozen=True)
class Column:
    """Where one quantity lies: an output, and perhaps some of its channels."""

    output: str
    start: int | None = None
    end: int | None = None
    channels_first: bool = False

    def read(self, outputs: Arrays, images: int, candidates: int) -> Array:
        """Returns an array of [images, candidates, channels]."""
        array = outputs[self.output].astype(np.float32)
        rows = array.swapaxes(-1, -2) if self.channels_first else array
        return np.nan_to_num(rows.reshape(images, candidates, -1)[..., self.start : self.end])


@dataclass(frozen=True)
class BoxLayout:
    boxes: Column
    scores: Column  # One for each class, unless there are `classes`.
    is_centred: bool = False  # A box is its centre and size, and not two corners.
    classes: Column | None = None
    objectness: Column | None = None
    activation: Literal["softmax", "sigmoid"] | None = None
    background: int | None = None  # The class that means no object.
    suppression: float | None = None

    @property
    def outputs(self) -> list[str]:
        return [each.output for each in (self.scores, self.boxes, self.classes) if each]

    def read(self, outputs: Arrays) -> list[Boxes]:
        """Returns each image's boxes. Raises ValueError if the outputs do not have this layout."""
        *batch, first, second = outputs[self.boxes.output].shape
        size = int(np.prod(batch)), second if self.boxes.channels_first else first
        if not size[0] * size[1]:
            return [Boxes(np.zeros((0, 4)), np.zeros(0), np.zeros(0))] * size[0]
        corners, scores = (
            self.boxes.read(outputs, *size),
            self._probabilities(self.scores.read(outputs, *size)),
        )
        if self.is_centred:
            centres, halves = corners[..., :2], corners[..., 2:] / 2
            corners = np.concatenate([centres - halves, centres + halves], -1)
        if self.objectness:
            scores = scores * self.objectness.read(outputs, *size)
        classes = self.classes.read(outputs, *size)[..., 0].round() if self.classes else scores.argmax(-1)
        return [self._chosen(Boxes(*image)) for image in zip(corners, scores.max(-1), classes, strict=True)]

    def _probabilities(self, scores: Array) -> Array:
        if self.activation == "softmax":
            scores = np.exp(scores - scores.max(-1, keepdims=True))
            scores /= scores.sum(-1, keepdims=True)
        elif self.activation == "sigmoid":
            scores = (1 + np.tanh(scores / 2)) / 2
        if self.background is not None:
            scores[..., self.background] = 0
        return scores

    def _chosen(self, image: Boxes) -> Boxes:
        left = np.flatnonzero(image.scores > _LEAST_SCORE)
        left = left[np.argsort(-image.scores[left], kind="stable")]
        if self.suppression is None:
            return Boxes(*(column[left[:_MOST_QUERIES]] for column in image))
        chosen: list[int] = []
        while left.size and len(chosen) < _MOST_BOXES:
            best, left = left[0], left[1:]
            chosen.append(best)
            is_clear = _overlaps(image.corners[best], image.corners[left]) <= self.suppression
            left = left[is_clear | (image.classes[left] != image.classes[best])]
        return Boxes(*(column[chosen] for column in image))


def match_boxes(head: Boxes, base: Boxes) -> dict[int, int]:
    """Gives as many boxes of the head as possible a matching box of their own in the base, by index.

    Pairing the closest first would lose some in a crowd, so this is a maximum matching by augmenting paths.
    """
    matches = [
        np.flatnonzero((_overlaps(box, head.corners) >= _LEAST_OVERLAP) & (head.classes == label)).tolist()
        for box, label in zip(base.corners, base.classes, strict=True)
    ]
    owners: dict[int, int] = {}  # For a box of the head, the base's box that it is paired with.
    for start in range(len(matches)):
        seen: set[int] = set()
        # A box of the base that seeks a partner, and the pairs that would change to set it free.
        paths: deque[tuple[int, dict[int, int]]] = deque([(start, {})])
        while paths:
            old, changes = paths.popleft()
            reached = [new for new in matches[old] if new not in seen]
            if free := [new for new in reached if new not in owners]:
                owners |= changes | {free[0]: old}
                break
            seen.update(reached)
            paths.extend((owners[new], changes | {new: old}) for new in reached)
    return owners


def _overlaps(box: Array, others: Array) -> Array:
    shared = (np.minimum(box[2:], others[:, 2:]) - np.maximum(box[:2], others[:, :2])).clip(0).prod(1)
    union = (box[2:] - box[:2]).clip(0).prod() + (others[:, 2:] - others[:, :2]).clip(0).prod(1) - shared
    # A box with no area still matches itself.
    return np.where((others == box).all(1), 1, shared / np.maximum(union, 1e-30))


def find_layout(outputs: Arrays, joins: Mapping[str, Join | None], is_certain: bool) -> BoxLayout | None:
    """Recognises a detector from its outputs on one sample. `is_certain` means that the user said it is one."""
    for name, array in outputs.items():
        if is_float(array) and array.ndim in (2, 3):
            layout = _in_separate_outputs(name, outputs, is_certain)
            if layout := layout or _in_one_output(
                name, array.astype(np.float32), joins.get(name), is_certain
            ):
                return layout
    return None


def _in_separate_outputs(name: str, outputs: Arrays, is_certain: bool) -> BoxLayout | None:
    boxes = outputs[name].astype(np.float32)
    others = {other: array for other, array in outputs.items() if other != name and not array.dtype.hasobject}
    single = [other for other, array in others.items() if array.shape == boxes.shape[:-1]]
    classes = next((Column(other) for other in single if _holds_classes(other, others[other])), None)
    if boxes.shape[-1] == 5 and classes and _are_corners(boxes) and _are_scores(boxes[..., 4]):
        return BoxLayout(Column(name, 0, 4), Column(name, 4, 5), classes=classes)
    is_named = is_certain or re.search("box", name, re.IGNORECASE)
    if boxes.shape[-1] != 4 or not (_are_corners(boxes) or (is_named and _have_sizes(boxes))):
        return None
    is_centred = not _are_corners(boxes)
    for other in single:
        if Column(other) != classes and (classes or is_named) and _are_scores(others[other]):
            is_dense = boxes.shape[-2] > _MOST_QUERIES
            suppression = _SUPPRESSION if is_dense else None
            return BoxLayout(Column(name), Column(other), is_centred, classes, suppression=suppression)
    if not is_named and boxes.shape[-2] < _FEWEST_CANDIDATES:
        return None
    # Embeddings and masks can have a row for each box too, so a telling name comes first.
    for other in sorted(others, key=lambda each: not re.search("logit|score|conf", each, re.IGNORECASE)):
        array = others[other]
        if is_float(array) and array.ndim == boxes.ndim and array.size:
            for is_first, rows in ((False, array), (True, array.swapaxes(-1, -2))):
                if rows.shape[:-1] == boxes.shape[:-1]:
                    column = Column(other, channels_first=is_first)
                    return _with_class_scores(Column(name), is_centred, column, rows.astype(np.float32))
    return None


def _with_class_scores(boxes: Column, is_centred: bool, column: Column, scores: Array) -> BoxLayout:
    """DETR's last class and SSD's first mean no object. Later detectors have no such class, and a sigmoid."""
    count, best = scores.shape[-1], scores.argmax(-1)
    are_logits = not _are_scores(scores)
    # Under a sigmoid, most candidates have a negative logit for every class.
    can_sum_to_one = (
        np.median(scores.max(-1)) > 0 if are_logits else np.allclose(scores.sum(-1), 1, atol=0.05)
    )
    ends = (count - 1, 0) if can_sum_to_one and count > 1 else ()
    background = max(ends, key=lambda index: int((best == index).sum()), default=None)
    return BoxLayout(
        boxes,
        column,
        is_centred,
        activation=None if not are_logits else "sigmoid" if background is None else "softmax",
        background=background,
        suppression=None if are_logits and scores.shape[-2] <= _MOST_QUERIES else _SUPPRESSION,
    )


def _in_one_output(name: str, array: Array, join: Join | None, is_certain: bool) -> BoxLayout | None:
    for is_first in sorted((False, True), key=lambda first: array.shape[-2 if first else -1]):
        rows = array.swapaxes(-1, -2) if is_first else array
        candidates, width = rows.shape[-2:]
        if width < 5 or not rows.size or not _have_sizes(rows):
            continue
        cuts = join.bounds[1:-1] if join and join.axis == array.ndim - 1 - is_first else ()
        is_dense = array.ndim == 3 and candidates >= _FEWEST_CANDIDATES
        if not is_certain and not (is_dense and (4 in cuts or rows[..., :4].max((0, 1)).min() > 2)):
            continue
        boxes = Column(name, 0, 4, is_first)
        if width == 6 and _are_corners(rows) and _are_scores(rows[..., 4]) and _are_whole(rows[..., 5]):
            return BoxLayout(boxes, Column(name, 4, 5, is_first), classes=Column(name, 5, 6, is_first))
        # YOLOv5's class scores assume an object, so they are high even where there is none.
        has_objectness = not is_first and width > 5
        if has_objectness:
            has_objectness = cuts != (4,) if cuts else bool(np.median(rows[..., 5:].max(-1)) > 0.05)
        start = 4 + has_objectness
        end = next((cut for cut in cuts if cut > start), width)  # Keypoints or mask weights may follow.
        if _are_scores(rows[..., 4:end]):
            return BoxLayout(
                boxes,
                Column(name, start, end, is_first),
                is_centred=not _are_corners(rows),
                objectness=Column(name, 4, 5, is_first) if has_objectness else None,
                suppression=_SUPPRESSION if has_objectness else _SUPPRESSION_IN_V8,
            )
    return None


def _are_scores(array: Array) -> bool:
    return is_float(array) and bool(((array >= -_SLACK) & (array <= 1 + _SLACK)).all())


def _are_whole(array: Array) -> bool:
    return bool((array == np.round(array)).all())


def _holds_classes(name: str, array: Array) -> bool:
    if not is_float(array) or re.search("label|class", name, re.IGNORECASE):
        return True
    return _are_whole(array) and not _are_scores(array)


def _are_corners(rows: Array) -> bool:
    return not rows.size or bool((rows[..., 2:4] >= rows[..., :2]).all(-1).mean() > 0.98)


def _have_sizes(rows: Array) -> bool:
    """Offsets from anchors are often negative, and cannot be read without the anchors."""
    return not rows.size or bool((rows[..., 2:4] >= -_SLACK).all(-1).mean() > 0.98)
