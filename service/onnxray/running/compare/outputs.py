"""How far outputs lie from those of a base or from the expected ones, over any number of cases."""

import math
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from onnxray.compare import pair_ports
from onnxray.report.dtypes import FLOAT_TYPES, LARGEST_FLOAT
from onnxray.report.findings import Finding, Place
from onnxray.report.graph import Port
from onnxray.report.runs import Comparison, Mismatch, OutputComparison, OutputPart, Run, WorstInputs
from onnxray.running.compare.changed_samples import ChangedRow
from onnxray.running.compare.decisions import DecisionCounter, LabelCounter
from onnxray.running.compare.parts import PartSums
from onnxray.running.findings import bounded, run_finding
from onnxray.running.items import arrays_in, is_float, keys_in, type_name
from onnxray.running.options import Model
from onnxray.running.runtimes.base import Array, Feed, Item
from onnxray.text.units import format_shape, plural

if TYPE_CHECKING:
    from onnxray.running.inputs.padding import Padding
    from onnxray.running.inputs.trials import Trial

_CHUNK_ELEMENTS = 1 << 15  # So that the passes over a chunk stay in the processor's cache.
_ORDINARY_SIZE = 60_000  # Just short of float16's mask.
_HUGE = 1e140  # Beyond this, a float64 could not hold the sum of the squares.


@dataclass
class Distance:
    """Running sums, in float64, for one output."""

    product: float = 0
    head_square: float = 0
    base_square: float = 0
    error_square: float = 0
    max_error: float = 0
    agreed: int = 0
    judged: int = 0
    is_numeric: bool = True
    mismatch: Mismatch | None = None
    detail: str | None = None

    def add(self, head: Item, base: Item) -> None:
        heads, bases = arrays_in(head), arrays_in(base)
        if keys_in(head) != keys_in(base):
            self.fail("shape", f"the keys {keys_in(head)[:8]} where {keys_in(base)[:8]} were expected")
        elif len(heads) != len(bases):
            self.fail("shape", f"{len(heads)} tensors where {len(bases)} were expected")
        else:
            for pair in zip(heads, bases, strict=True):
                self._add_arrays(*pair)

    def leave_out(self, padded: Array, holds_floats: bool) -> None:
        """Takes positions that were made equal on both sides out of the agreement."""
        count = int(np.count_nonzero(padded.all(-1) if holds_floats else padded))
        self.agreed -= count
        self.judged -= count

    def fail(self, mismatch: Mismatch, detail: str) -> None:
        if self.mismatch is None:
            self.mismatch, self.detail = mismatch, bounded(detail)

    def merge(self, other: "Distance") -> None:
        self.product += other.product
        self.head_square += other.head_square
        self.base_square += other.base_square
        self.error_square += other.error_square
        self.max_error = max(self.max_error, other.max_error)
        self.agreed += other.agreed
        self.judged += other.judged
        self.is_numeric &= other.is_numeric
        if other.mismatch:
            self.fail(other.mismatch, other.detail or "")

    @property
    def relative_error(self) -> float:
        if not self.base_square:
            return 1.0 if self.error_square else 0.0
        return min(math.sqrt(self.error_square) / math.sqrt(self.base_square), 1e300)

    @property
    def cosine(self) -> float:
        if not self.error_square:
            return 1.0
        norms = math.sqrt(self.head_square) * math.sqrt(self.base_square)
        return max(-1.0, min(1.0, self.product / norms)) if norms else 0.0

    def result(self, name: str, is_random: bool) -> OutputComparison:
        if self.mismatch:
            return OutputComparison(name, None, None, None, None, self.mismatch, self.detail, is_random)
        agreement = self.agreed / self.judged if self.judged else 1.0
        if not self.is_numeric:
            return OutputComparison(name, None, None, None, agreement, random=is_random)
        return OutputComparison(
            name, self.cosine, self.relative_error, self.max_error, agreement, random=is_random
        )

    def _add_arrays(self, head: Array, base: Array) -> None:
        if head.shape != base.shape:
            self.fail("shape", f"{format_shape(head.shape)} where {format_shape(base.shape)} was expected")
        elif head.dtype.hasobject != base.dtype.hasobject:
            self.fail("type", f"{type_name(head)} where {type_name(base)} was expected")
        elif head.size:
            self._add_agreement(head, base)
            self.is_numeric = not head.dtype.hasobject
            if self.is_numeric:
                self._add_numbers(_real(head), _real(base))

    def _add_agreement(self, head: Array, base: Array) -> None:
        if is_float(head) and is_float(base):
            head, base = (_sortable(np.atleast_1d(array)).argmax(-1) for array in (head, base))
        elif not head.dtype.hasobject:
            head, base = _sortable(head), _sortable(base)
        self.agreed += int(np.count_nonzero(head == base))
        self.judged += head.size

    def _add_numbers(self, head: Array, base: Array) -> None:
        for start in range(0, head.size, _CHUNK_ELEMENTS):
            new, old = (array[start : start + _CHUNK_ELEMENTS].astype(np.float64) for array in (head, base))
            if not (_is_ordinary(new) and _is_ordinary(old)):
                left_out = _are_left_out(new, old, head, base)
                new, old = new[~left_out], old[~left_out]
                if not np.isfinite(new).all():
                    return self.fail("non_finite", "NaN or infinity where something else was expected")
                if not np.isfinite(old).all():
                    return self.fail("non_finite", "a number where NaN or infinity was expected")
                new, old = new.clip(-_HUGE, _HUGE), old.clip(-_HUGE, _HUGE)
            error = new - old
            self.product += _dot(new, old)
            self.head_square += _dot(new, new)
            self.base_square += _dot(old, old)
            self.error_square += _dot(error, error)
            self.max_error = max(self.max_error, float(np.abs(error).max(initial=0)))
        return None


class OutputComparer:
    """Takes the head's and the base's outputs trial by trial, and gives their comparison."""

    def __init__(self, head: Model, padding: "Padding | None" = None) -> None:
        self._report = head.report
        self.padding = padding
        self._distances: dict[str, Distance] = defaultdict(Distance)
        self._parts: dict[str, PartSums] = {}
        self._decisions = DecisionCounter(head)
        self._labels = LabelCounter(head)
        self._largest_error = 0.0
        self._case_count = 0
        self.worst_trial: Trial | None = None  # None while nothing differs.

    def add(self, trial: "Trial", head_outputs: Feed, base_outputs: Feed) -> None:
        """Compares each of `base_outputs`, which go by the head's names. One that the head lacks is missing."""
        self._case_count += 1
        padded = self.padding.padded_positions(trial.feed, base_outputs) if self.padding else {}
        for name, base in base_outputs.items():
            if name not in head_outputs:
                self.fail(name, "missing", "this model has no such output")
                continue
            error = self._add_output(trial, name, head_outputs[name], base, padded.get(name))
            if error > self._largest_error:
                self._largest_error, self.worst_trial = error, trial
        if trial.is_sample:
            self._decisions.add(trial, head_outputs, base_outputs, padded)
            self._labels.add(trial, head_outputs, base_outputs)

    @property
    def changed_rows(self) -> list[ChangedRow]:
        return self._decisions.changed_rows

    def fail(self, name: str, mismatch: Mismatch, detail: str) -> None:
        """Records a mismatch that the caller found. An output keeps its first."""
        self._distances[name].fail(mismatch, detail)

    def result(self, random: Collection[str] = ()) -> Comparison:
        """`random` names the outputs that are random by design."""
        outputs = [distance.result(name, name in random) for name, distance in self._distances.items()]
        for output in outputs:
            if output.name in self._parts and not output.mismatch and not output.random:
                _judge_by_parts(output, self._parts[output.name])
        comparison = _summarise(outputs)
        comparison.case_count = self._case_count
        decisions = self._decisions.result()
        comparison.decisions = None if decisions is None or decisions.output in random else decisions
        comparison.accuracy_change = self._labels.change()
        if trial := self.worst_trial:
            comparison.worst_inputs = WorstInputs(trial.name if trial.is_sample else None, trial.sizes.shapes)
        return comparison

    def _add_output(self, trial: "Trial", name: str, head: Item, base: Item, padded: Array | None) -> float:
        """Returns the relative error of its worst part in this trial."""
        own = Distance()
        if padded is not None and (zeroed := with_padding_zeroed(head, base, padded)):
            head, base = zeroed
            own.leave_out(padded, is_float(head) and is_float(base))
        own.add(head, base)
        self._distances[name].merge(own)
        return math.inf if own.mismatch else max(own.relative_error, self._add_parts(trial, name, head, base))

    def _add_parts(self, trial: "Trial", name: str, head: Item, base: Item) -> float:
        if not (isinstance(head, np.ndarray) and isinstance(base, np.ndarray)):
            return 0
        if not base.size or base.dtype.hasobject or "c" in (head.dtype.kind, base.dtype.kind):
            return 0
        new, old = _sortable(head), _sortable(base)
        if is_float(head) and is_float(base) and not (_is_ordinary(new) and _is_ordinary(old)):
            left_out = _are_left_out(new, old, head, base)
            new, old = (
                np.where(left_out, 0, each.astype(np.float64)).clip(-_HUGE, _HUGE) for each in (new, old)
            )
        if name not in self._parts:
            self._parts[name] = PartSums(self._report, name, is_float(base))
        self._parts[name].add(new, old, trial.is_sample)
        return max((part.last_error for part in self._parts[name].parts()), default=0)


def _judge_by_parts(output: OutputComparison, sums: PartSums) -> None:
    """Adds the output's parts, and lowers its figures to those of the worst."""
    for part in sums.parts():
        judged = OutputPart(part.slice, None, None, part.is_dead)
        if part.sums is not None:
            distance = Distance(*part.sums.tolist())
            judged.cosine, judged.relative_error = distance.cosine, distance.relative_error
            output.cosine = min(output.cosine or 0, distance.cosine)
            output.relative_error = max(output.relative_error or 0, distance.relative_error)
        output.parts.append(judged)
    output.dead = sums.is_dead() or any(part.dead for part in output.parts)


def dead_output_finding(run: Run) -> Finding | None:
    """Returns one finding for the outputs that went constant, from the first comparison that shows any."""
    comparisons = (
        (run.against, f"that of {run.against.version}" if run.against else ""),
        (run.expected, "the expected one"),
        (run.reference, "that of ONNX Runtime on the CPU"),
    )
    for comparison, base in comparisons:
        if dead := [output for output in (comparison.outputs if comparison else ()) if output.dead]:
            slices = [part.slice for part in dead[0].parts if part.dead]
            is_whole = len(slices) in (0, len(dead[0].parts))
            subject = "The output" if is_whole else f"The part {slices[0]} of the output"
            others = f" So it is with {plural(len(dead) - 1, 'more output')}." if len(dead) > 1 else ""
            return run_finding(
                "dead_output",
                f'{subject} "{dead[0].name}" is constant, on inputs where {base} varies.{others}',
                "Look for a quantization scale that is too coarse for it, or a layer before it that was lost.",
                [Place(output.name) for output in dead],
            )
    return None


def _summarise(outputs: list[OutputComparison]) -> Comparison:
    held = [output for output in outputs if not output.random]
    if any(output.mismatch for output in held):
        return Comparison(cosine=None, relative_error=None, outputs=outputs)
    cosines = [output.cosine for output in held if output.cosine is not None]
    errors = [output.relative_error for output in held if output.relative_error is not None]
    return Comparison(
        cosine=min(cosines, default=None), relative_error=max(errors, default=None), outputs=outputs
    )


def with_padding_zeroed(head: Item, base: Item, padded: Array) -> tuple[Array, Array] | None:
    """Returns copies that are 0 at the padded positions, or None if those positions count.

    They count if the base fills them with one value, since a caller may rely on that.
    """
    is_alike = isinstance(head, np.ndarray) and isinstance(base, np.ndarray) and head.shape == base.shape
    if not is_alike or np.unique(base[padded]).size <= 1:
        return None
    head, base = head.copy(), base.copy()
    head[padded] = base[padded] = 0
    return head, base


def _is_ordinary(array: Array) -> bool:
    """Whether no element is NaN, infinite, or so large that it could be a mask in any type."""
    return bool(array.min() > -_ORDINARY_SIZE and array.max() < _ORDINARY_SIZE)


def _are_left_out(new: Array, old: Array, head: Array, base: Array) -> Array:
    """Marks what is masked, NaN or infinite alike in both. `head` and `base` give the types they came in.

    A masked element is the lowest float of its type, and would drown all the others.
    """
    is_masked = (new <= np.float64(_mask_level(head))) & (old <= np.float64(_mask_level(base)))
    return np.asarray(is_masked | (np.isnan(new) & np.isnan(old)) | (np.isinf(new) & (new == old)))


def _dot(first: Array, second: Array) -> float:
    """Unlike `np.dot`, this starts no threads, which would disturb what is being timed on the machine."""
    return float(np.einsum("i,i", first, second))


def _real(array: Array) -> Array:
    flat = array.ravel()
    return flat.view(flat.real.dtype) if flat.dtype.kind == "c" else flat


def _sortable(array: Array) -> Array:
    return array if array.dtype.type.__module__ == "numpy" else array.astype(np.float32)


def _mask_level(array: Array) -> float:
    largest = LARGEST_FLOAT.get(array.dtype.name)
    return -min(0.99 * largest, 1e38) if largest else -math.inf


def pair_across_precision(base: list[Port], head: list[Port]) -> dict[str, str]:
    """Maps base names to head names as a diff does, though a port may also have changed its float type."""
    return pair_ports(_in_float32(base), _in_float32(head))


def _in_float32(ports: list[Port]) -> list[Port]:
    return [Port(port.name, "float32", port.shape) if port.dtype in FLOAT_TYPES else port for port in ports]
