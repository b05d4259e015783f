"""Keep the rows whose decisions changed most, and describe both models' answers for a page to show."""

import ast
import json
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from onnxray.report import Report
from onnxray.report.changed_samples import (
    MOST_BOXES,
    MOST_SAMPLES,
    MOST_SYMBOLS,
    Answer,
    ChangedSample,
    ChangedSamples,
    LabelledBox,
    Picture,
    ScoredLabel,
)
from onnxray.running.compare.detections import Boxes
from onnxray.running.compare.pictures import find_image, image_picture, mask_picture
from onnxray.running.compare.tasks import SMALLEST_VOCABULARY
from onnxray.running.findings import bounded
from onnxray.running.runtimes.base import Array
from onnxray.text.cleaning import clean_text

if TYPE_CHECKING:
    from onnxray.running.inputs.trials import Trial

_THUMBNAIL_SIDE = 128
_SHOWN_TOKENS = 24
_LONGEST_NAME = 80
_LARGEST_SHARE = 2  # A box's corners up to this are shares of the image, and beyond it pixels.


@dataclass(frozen=True)
class Row:
    """One item of a trial's batch."""

    trial: "Trial"
    index: int
    batch: int

    @property
    def name(self) -> str:
        parts = [self.trial.name, f"row {self.index}" if self.batch > 1 else ""]
        return bounded(", ".join(filter(None, parts)) or "the sample")

    @property
    def image(self) -> Array | None:
        return find_image(self.trial.feed, self.index)


@dataclass(frozen=True)
class Decided:
    """What one model decided for a row. The task says which fields are set."""

    best: list[tuple[object, float | None]] = field(default_factory=list)  # Classes with their probabilities.
    boxes: Boxes | None = None
    matched: Collection[int] = ()  # Of the boxes.
    line: Array | None = None
    mask: Array | None = None
    neighbour: tuple[Row, float] | None = None


@dataclass(frozen=True)
class ChangedRow:
    row: Row
    changed: int
    total: int
    before: Decided
    after: Decided
    position: int | None = None  # Of the first token whose decision changed, counted back from -1.


class WorstRows:
    """The few rows with the most changed decisions. Of equals, the first stay."""

    def __init__(self) -> None:
        self.rows: list[ChangedRow] = []

    def takes(self, changed: int) -> bool:
        return changed > (self.rows[-1].changed if len(self.rows) == MOST_SAMPLES else 0)

    def add(self, row: ChangedRow) -> None:
        self.rows = sorted([*self.rows, row], key=lambda each: -each.changed)[:MOST_SAMPLES]


def describe_changes(report: Report, **comparisons: list[ChangedRow]) -> ChangedSamples | None:
    """The keywords are the run's comparisons. Returns None if no decision changed."""
    if not any(comparisons.values()):
        return None
    describer = _Describer(_class_names(report))
    described = {name: list(map(describer.sample, rows)) for name, rows in comparisons.items()}
    return ChangedSamples(**described, has_names=bool(describer.names))


def _class_names(report: Report) -> dict[str, object]:
    """Reads Ultralytics' `names`, Transformers' `id2label` or RapidOCR's `character` from the metadata."""
    properties = report.structure.metadata.properties
    if alphabet := properties.get("character"):
        return {str(index): each for index, each in enumerate([*alphabet.splitlines(), " "], 1)}
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            names = parse(properties.get("names") or properties.get("id2label") or "")
            pairs = names.items() if isinstance(names, dict) else enumerate(names)
            return {str(index): name for index, name in pairs}
    return {}


@dataclass(frozen=True)
class _Describer:
    names: dict[str, object]

    def sample(self, changed: ChangedRow) -> ChangedSample:
        row, before, after = changed.row, changed.before, changed.after
        labels = row.trial.labels
        has_label = labels is not None and labels.size == row.batch and before.best and changed.total == 1
        label = labels.ravel()[row.index] if labels is not None and has_label else -1
        return ChangedSample(
            row.name,
            changed.changed,
            changed.total,
            self._answer(row, before, after),
            self._answer(row, after, before),
            picture=_picture(row, is_thumbnail=bool(before.best or before.neighbour)),
            tokens=_tokens(row, changed.position, self.names),
            label=None if not isinstance(label, str) and label < 0 else self._name(label),
        )

    def _answer(self, row: Row, own: Decided, other: Decided) -> Answer:
        if own.boxes is not None and other.boxes is not None:
            size = _image_size(row, np.concatenate([own.boxes.corners, other.boxes.corners]))
            return Answer(boxes=self._boxes(own.boxes, own.matched, size), box_count=len(own.boxes.scores))
        if own.mask is not None and other.mask is not None:
            return Answer(picture=mask_picture(own.mask, other.mask))
        if own.line is not None:
            return Answer(line=list(map(self._name, own.line[:MOST_SYMBOLS])))
        if own.neighbour:
            nearest, cosine = own.neighbour
            return Answer([ScoredLabel(nearest.name, cosine)], picture=_picture(nearest, is_thumbnail=True))
        return Answer([ScoredLabel(self._name(each), score) for each, score in own.best])

    def _boxes(self, boxes: Boxes, matched: Collection[int], size: Array) -> list[LabelledBox]:
        listed = []
        for index in sorted(range(len(boxes.scores)), key=lambda each: each in matched)[:MOST_BOXES]:
            corners = np.nan_to_num(boxes.corners[index] / np.tile(size, 2)).clip(0, 1).round(4)
            left, top, right, bottom = corners.tolist()
            label, score = self._name(boxes.classes[index]), round(float(boxes.scores[index]), 4)
            listed.append(LabelledBox(left, top, right, bottom, label, score, index in matched))
        return listed

    def _name(self, value: object) -> str:
        key = f"{value:.0f}" if isinstance(value, float | np.floating | np.bool_) else str(value)
        return _short(self.names.get(key, key))


def _short(name: object) -> str:
    return clean_text(str(name))[:_LONGEST_NAME]


def _picture(row: Row, is_thumbnail: bool) -> Picture | None:
    if (image := row.image) is None:
        return None
    return image_picture(image, _THUMBNAIL_SIDE) if is_thumbnail else image_picture(image)


def _image_size(row: Row, corners: Array) -> Array:
    """Returns the width and the height in the boxes' own unit. With no image, the boxes fill the frame."""
    if corners.max() <= _LARGEST_SHARE:
        return np.ones(2)
    return np.full(2, float(corners.max())) if row.image is None else np.array(row.image.shape[1::-1])


def _tokens(row: Row, position: int | None, names: dict[str, object]) -> list[str]:
    """Returns the ids up to the position, or else the first. Only a whole vocabulary can name them."""
    ids, mask = (row.trial.feed.get(name) for name in ("input_ids", "attention_mask"))
    if not isinstance(ids, np.ndarray) or ids.ndim != 2 or len(ids) != row.batch:
        return []
    has_mask = isinstance(mask, np.ndarray) and mask.shape == ids.shape
    is_data = (np.asarray(mask) if has_mask else np.ones(ids.shape))[row.index] != 0
    end = None if position is None else position + 1 or None
    own = ids[row.index, :end][is_data[:end]]
    keys = list(map(str, own[:_SHOWN_TOKENS] if position is None else own[-_SHOWN_TOKENS:]))
    is_vocabulary = position is not None and len(names) >= SMALLEST_VOCABULARY
    return [_short(names.get(key, key)) for key in keys] if is_vocabulary else keys
