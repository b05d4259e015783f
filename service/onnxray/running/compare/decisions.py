"""Count the decisions that two models share on the samples, and those that match the samples' labels."""

import math
from collections import Counter
from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from onnxray.report.runs import Accuracy, AccuracyChange, Decisions
from onnxray.running.compare.changed_samples import ChangedRow, Decided, Row, WorstRows
from onnxray.running.compare.detections import BoxLayout, match_boxes
from onnxray.running.compare.pictures import shrink_mask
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
    """Recognises the task on the first sample. Of the outputs it keeps only embeddings and the worst rows."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._has_started = False
        self._reading: Reading | None = None
        self._total = self._kept = self._added = 0
        self._changed: dict[str, None] = {}
        self._embeddings: list[tuple[Row, Array, Array]] = []  # With the head's and the base's.
        self._worst = WorstRows()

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

    @property
    def changed_rows(self) -> list[ChangedRow]:
        """Those with the most changes. Neighbours have theirs once `result` was called."""
        return self._worst.rows if self._reading else []

    def _count(self, sample: str, kept: int, total: int) -> None:
        self._kept += kept
        self._total += total
        if kept < total and len(self._changed) < _LISTED_SAMPLES:
            self._changed[bounded(sample)] = None

    def _add_boxes(
        self, trial: "Trial", layout: BoxLayout, head: dict[str, Array], base: dict[str, Array]
    ) -> None:
        images = list(zip(layout.read(head), layout.read(base), strict=True))
        for index, (new, old) in enumerate(images):
            pairs = match_boxes(new, old)
            kept, added = len(pairs), len(new.scores) - len(pairs)
            total = len(old.scores) + added
            self._added += added
            self._count(trial.name, kept, total)
            if self._worst.takes(total - kept):
                answers = (
                    Decided(boxes=old, matched=set(pairs.values())),
                    Decided(boxes=new, matched=set(pairs)),
                )
                self._worst.add(ChangedRow(Row(trial, index, len(images)), total - kept, total, *answers))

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
            self._embeddings += [(Row(trial, index, len(base)), *pair) for index, pair in enumerate(rows)]
            del self._embeddings[_MOST_EMBEDDINGS:]
            if len({old.shape for _, _, old in (self._embeddings[0], self._embeddings[-1])}) > 1:
                raise ValueError("The embeddings differ in length.")
            return
        new, old = best_classes(reading, head), best_classes(reading, base)
        is_data = _holds_data(reading, trial.feed, old.shape, padded)
        if reading.task == "text":
            self._add_lines(
                trial, *(_lines(reading, np.where(is_data, each, reading.blank)) for each in (new, old))
            )
            return
        new, old = np.atleast_1d(new, old)
        counts = ((new != 0) | (old != 0) if reading.task == "masks" else is_data).reshape(len(old), -1)
        differs = (new != old).reshape(counts.shape) & counts
        self._count(trial.name, int(counts.sum() - differs.sum()), int(counts.sum()))
        for index, changed in enumerate(differs.sum(1).tolist()):
            if not self._worst.takes(changed):
                continue
            first, position = int(differs[index].argmax()), None
            if reading.task == "masks":
                before, after = (Decided(mask=shrink_mask(each[index])) for each in (old, new))
            else:
                before, after = (Decided(_best_two(reading, each, index, first)) for each in (base, head))
                if reading.task == "tokens" or counts.shape[1] > 1:
                    position = first - counts.shape[1]
            row, total = Row(trial, index, len(old)), int(counts[index].sum())
            self._worst.add(ChangedRow(row, changed, total, before, after, position))

    def _add_lines(self, trial: "Trial", head: list[Array], base: list[Array]) -> None:
        for index, (new, old) in enumerate(zip(head, base, strict=True)):
            changed = int(not np.array_equal(new, old))
            self._count(trial.name, 1 - changed, 1)
            if self._worst.takes(changed):
                self._worst.add(
                    ChangedRow(Row(trial, index, len(base)), 1, 1, Decided(line=old), Decided(line=new))
                )

    def _count_neighbours(self) -> None:
        self._total = self._kept = 0
        self._worst = WorstRows()
        rows, heads, bases = zip(*self._embeddings, strict=True)
        head, base = np.stack(heads), np.stack(bases)
        for index, row in enumerate(rows):
            new, old = np.einsum("ij,j", head, head[index]), np.einsum("ij,j", base, base[index])
            new[index] = old[index] = -np.inf
            # Where a sample is given twice, either copy is the nearest.
            kept = int(old[new.argmax()] >= old.max() - _TIE)
            self._count(row.trial.name, kept, 1)
            if self._worst.takes(1 - kept):
                before, after = (
                    Decided(neighbour=(rows[each.argmax()], float(each.max()))) for each in (old, new)
                )
                self._worst.add(ChangedRow(row, 1, 1, before, after))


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


def _best_two(reading: Reading, array: Array, row: int, position: int) -> list[tuple[object, float | None]]:
    """Returns the two best classes at one position of a row, with their probabilities."""
    array = np.atleast_1d(array)
    if reading.class_axis is None:
        return [(array.reshape(len(array), -1)[row, position], None)]
    by_class = np.moveaxis(array, reading.class_axis, -1) if array.ndim > 1 else array[:, None]
    scores = by_class[row].reshape(-1, by_class.shape[-1])[position].astype(np.float64)
    if not np.isfinite(scores.max()):
        return [("NaN or infinity", None)]
    if scores.size == 1:
        chance = scores[0] if reading.threshold else (1 + np.tanh(scores[0] / 2)) / 2
        scores = np.array([1 - chance, chance])
    elif scores.min() < 0 or scores.max() > 1:
        scores = np.exp(scores - scores.max())
        scores /= scores.sum()
    return [(best, float(scores[best])) for best in np.argsort(-scores, kind="stable")[:2].tolist()]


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
