"""Count the decisions that two models share on the samples, and those that match the samples' labels."""

import math
from collections import Counter
from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from onnxray.report.runs import Accuracy, AccuracyChange, Decisions
from onnxray.running.compare.detections import BoxLayout, count_kept
from onnxray.running.compare.tasks import Reading, attention_mask, recognise
from onnxray.running.findings import bounded
from onnxray.running.items import is_float
from onnxray.running.options import Model
from onnxray.running.runtimes.base import Array, Feed
from onnxray.text.units import plural

if TYPE_CHECKING:
    from onnxray.running.inputs.trials import Trial

_LISTED_SAMPLES = 20
_FEWEST_EMBEDDINGS, _MOST_EMBEDDINGS = 3, 4096  # Of two, each is the other's nearest whatever the model does.
_TIE = 1e-6
_Z_95 = 1.959964


class DecisionCounter:
    """Recognises the task on the first sample. Only embeddings are kept from one sample to the next."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._has_started = False
        self._reading: Reading | None = None
        self._total = self._kept = self._added = 0
        self._changed: dict[str, None] = {}
        self._embeddings: list[tuple[str, Array, Array]] = []  # The sample, the head's and the base's.

    def add(
        self, trial: "Trial", head_outputs: Feed, base_outputs: Feed, padded: Mapping[str, Array]
    ) -> None:
        """`padded` marks the elements at padded positions, in each output that has any."""
        if not self._has_started:
            self._has_started = True
            self._reading = _reading_of(self._model, trial, base_outputs)
        if not (reading := self._reading):
            return
        names = reading.layout.outputs if reading.layout else [reading.output]
        try:
            head, base = (
                {name: _array(outputs, name) for name in names} for outputs in (head_outputs, base_outputs)
            )
            if reading.layout:
                self._add_boxes(trial, reading.layout, head, base)
            else:
                name = reading.output
                self._add_arrays(trial, reading, head[name], base[name], padded.get(name))
        except ValueError:
            self._reading = None  # The output's own mismatch says why.

    def result(self) -> Decisions | None:
        if not self._reading:
            return None
        if self._reading.task == "neighbours":
            if len(self._embeddings) < _FEWEST_EMBEDDINGS:
                return None
            self._count_neighbours()
        share = self._kept / self._total if self._total else None
        task, output = self._reading.task, self._reading.output
        return Decisions(task, output, self._total, self._kept, share, self._added, list(self._changed))

    def _count(self, sample: str, kept: int, total: int) -> None:
        self._kept += kept
        self._total += total
        if kept < total and len(self._changed) < _LISTED_SAMPLES:
            self._changed[bounded(sample)] = None

    def _add_boxes(
        self, trial: "Trial", layout: BoxLayout, head: dict[str, Array], base: dict[str, Array]
    ) -> None:
        for new, old in zip(layout.read(head), layout.read(base), strict=True):
            kept = count_kept(new, old)
            added = len(new.scores) - kept
            self._added += added
            self._count(trial.name, kept, len(old.scores) + added)

    def _add_arrays(
        self, trial: "Trial", reading: Reading, head: Array, base: Array, padded: Array | None
    ) -> None:
        if head.shape != base.shape:
            raise ValueError("The shapes differ.")
        if not base.size:
            return
        if reading.task == "neighbours":
            if padded is not None and base.ndim == 3:
                head, base = (np.where(padded, 0, each) for each in (head, base))
            rows = zip(_embeddings(head, trial.feed), _embeddings(base, trial.feed), strict=True)
            self._embeddings += [(trial.name, new, old) for new, old in rows]
            del self._embeddings[_MOST_EMBEDDINGS:]
            if len({old.shape for _, _, old in (self._embeddings[0], self._embeddings[-1])}) > 1:
                raise ValueError("The embeddings differ in length.")
            return
        new, old = best_classes(reading, head), best_classes(reading, base)
        is_data = _holds_data(reading, trial.feed, old.shape, padded)
        if reading.task == "text":
            lines = zip(
                *(_lines(reading, np.where(is_data, each, reading.blank)) for each in (new, old)), strict=True
            )
            is_same = np.array([np.array_equal(*pair) for pair in lines])
        elif reading.task == "masks":
            is_same = (new == old)[(new != 0) | (old != 0)]
        else:
            is_same = (new == old)[is_data]
        self._count(trial.name, int(is_same.sum()), is_same.size)

    def _count_neighbours(self) -> None:
        self._total = self._kept = 0
        samples, heads, bases = zip(*self._embeddings, strict=True)
        head, base = np.stack(heads), np.stack(bases)
        for row, sample in enumerate(samples):
            new, old = np.einsum("ij,j", head, head[row]), np.einsum("ij,j", base, base[row])
            new[row] = old[row] = -np.inf
            # Where a sample is given twice, either copy is the nearest.
            self._count(sample, int(old[new.argmax()] >= old.max() - _TIE), 1)


def _reading_of(model: Model, trial: "Trial", outputs: Feed) -> Reading | None:
    """Labels show that a model which is not recognised otherwise is a classifier."""
    reading = recognise(model.report, trial.feed, outputs, model.task)
    if reading is None and model.task is None and trial.labels is not None:
        return recognise(model.report, trial.feed, outputs, "classes")
    return reading


def _array(outputs: Feed, name: str) -> Array:
    item = outputs.get(name)
    if not isinstance(item, np.ndarray):
        raise ValueError(f'There is no tensor "{name}".')
    return item


def best_classes(reading: Reading, array: Array) -> Array:
    """Returns the best class of each row, position or pixel, and -1 where a score is NaN."""
    if reading.class_axis is None:
        return array
    if not is_float(array):
        raise ValueError("The output holds no scores.")
    scores, axis = array.astype(np.float32, copy=False), reading.class_axis
    if scores.ndim < 2:
        scores = scores.reshape(-1, 1)
    best = scores.max(axis)
    chosen = best > reading.threshold if scores.shape[axis] == 1 else scores.argmax(axis)
    return np.where(np.isnan(best), -1, chosen)


def _holds_data(reading: Reading, feed: Feed, shape: tuple[int, ...], padded: Array | None) -> Array:
    """Marks the decisions, of this shape, that are not at padded positions."""
    if (mask := attention_mask(feed, shape)) is not None:
        return mask
    if padded is None:
        return np.ones(shape, bool)
    return np.asarray(~(padded if reading.class_axis is None else padded.all(reading.class_axis)))


def _lines(reading: Reading, frames: Array) -> list[Array]:
    """Decodes greedily, as CTC does: repeats are merged, and then blanks are dropped."""
    lines = frames.T if reading.time_first else frames
    return [line[np.append(True, line[1:] != line[:-1]) & (line != reading.blank)] for line in lines]


def _embeddings(array: Array, feed: Feed) -> Array:
    """Returns a unit vector for each row: the mean of a text's tokens, or an image's first token."""
    rows = np.nan_to_num(array.astype(np.float64), posinf=0, neginf=0)
    if rows.ndim == 3:
        mask = attention_mask(feed, rows.shape[:2])
        rows = rows[:, 0] if mask is None else (rows * mask[..., None]).sum(1)
    rows = rows.reshape(len(rows), -1)
    return np.asarray(rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-30), np.float32)


class LabelCounter:
    """Counts the labelled rows by whether the head and the base get them right. A negative label is none."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._reading: Reading | None = None
        self._rows: Counter[tuple[bool, bool]] = Counter()
        self.fault: str | None = None  # Why the labels cannot be used, as a sentence.

    def add(self, trial: "Trial", head_outputs: Feed, base_outputs: Feed | None = None) -> None:
        if trial.labels is None or self.fault:
            return
        both = head_outputs if base_outputs is None else base_outputs
        self._reading = self._reading or recognise(self._model.report, trial.feed, both, "classes")
        try:
            head, base = (self._are_right(trial.labels.ravel(), outputs) for outputs in (head_outputs, both))
        except ValueError as error:
            self.fault = f"In the case {trial.name}: {error}" if trial.name else str(error)
            return
        self._rows.update(zip(head.tolist(), base.tolist(), strict=True))

    def accuracy(self) -> Accuracy | None:
        count = self._rows.total()
        if self.fault or not count:
            return None
        return Accuracy((self._rows[True, True] + self._rows[True, False]) / count, count)

    def change(self) -> AccuracyChange | None:
        """Uses Agresti and Min's interval for paired proportions, which holds for few rows too."""
        count, gained, lost = self._rows.total(), self._rows[True, False], self._rows[False, True]
        if self.fault or not count:
            return None
        padded = count + 2
        centre = (gained - lost) / padded
        reach = _Z_95 * math.sqrt(gained + lost + 1 - (gained - lost) ** 2 / padded) / padded
        return AccuracyChange((gained - lost) / count, max(centre - reach, -1), min(centre + reach, 1))

    def _are_right(self, labels: Array, outputs: Feed) -> Array:
        if not (reading := self._reading):
            raise ValueError("No output holds classes or their scores.")
        array = _array(outputs, reading.output)
        classes, subject = best_classes(reading, array).ravel(), f'the output "{reading.output}"'
        if classes.size != labels.size:
            raise ValueError(
                f"There are {plural(labels.size, 'label')}, and {subject} has {plural(classes.size, 'row')}."
            )
        if labels.dtype.hasobject != classes.dtype.hasobject:
            kinds = ("names", "numbers") if labels.dtype.hasobject else ("numbers", "names")
            raise ValueError(f"The labels are {kinds[0]}, and {subject} gives {kinds[1]}.")
        if reading.class_axis is None:
            return np.asarray(classes == labels)
        if (labels != np.round(labels)).any():
            raise ValueError("The labels are not whole numbers.")
        count = max(array.shape[reading.class_axis], 2) if array.ndim > 1 else 2
        if labels.max(initial=0) >= count:
            raise ValueError(f"A label is {labels.max()}, and {subject} has the classes 0 to {count - 1}.")
        return np.asarray(classes == labels)[labels >= 0]
