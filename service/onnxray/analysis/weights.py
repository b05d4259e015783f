"""One streaming pass over every stored tensor, for its hash, statistics and sample, and the duplicates among them."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise

import numpy as np
import xxhash
from msgspec import Struct
from onnx import AttributeProto

from onnxray.analysis.reading.attributes import NonFinite, finite
from onnxray.analysis.reading.dtypes import Array, aligned_empty
from onnxray.analysis.reading.payloads import PayloadReader, Stored, UnreadableError
from onnxray.report.graph import Statistics, StoredTensor
from onnxray.report.size import with_originals

_BLOCK = 1 << 17
_ZERO = np.array(0, np.float32)
_ONES = aligned_empty(4 * _BLOCK).view(np.float32)
_ONES[:] = 1
SAMPLE_SIZE = 64
# A few bytes of sparse tensor can stand for any number of zeros, so the work on them is bounded.
_DENSIFIED_ELEMENTS = 2**30
_STRING_WORK = 256
# Stored samples are compared between releases: these positions must never change.
_SAMPLE_FRACTIONS = np.sort(np.arange(1, SAMPLE_SIZE + 1) * (math.sqrt(5) - 1) / 2 % 1)
_MODULUS = 1 << 64
_LONGEST_SIDE = 1 << 22


class RunningStatistics:
    """Call inside `np.errstate(all="ignore")`."""

    def __init__(self) -> None:
        self.elements = self.finite = self.zeros = self.nans = self.infinities = 0
        self.has_positive_infinity = False
        self.low, self.high = math.inf, -math.inf
        self.mean = self.squared_deviations = 0.0

    def add(self, chunk: Array) -> None:
        if len(chunk) <= _BLOCK:
            self._add(as_floats(chunk))
        else:
            for start in range(0, len(chunk), _BLOCK):
                self.add(chunk[start : start + _BLOCK])

    def result(self) -> Statistics | None:
        if not self.elements:
            return None
        zero_share = self.zeros / self.elements
        if not self.finite:
            return Statistics(None, None, None, None, zero_share, self.nans, self.infinities)
        std = math.sqrt(self.squared_deviations / self.finite)
        return Statistics(
            self.low, self.high, finite(self.mean), finite(std), zero_share, self.nans, self.infinities
        )

    def non_finite(self) -> NonFinite | None:
        """Describe the NaN and infinity seen so far. Returns None if there was none."""
        if self.finite == self.elements:
            return None
        return NonFinite(
            elements=self.elements,
            has_nan=self.nans > 0,
            has_infinity=self.infinities > 0,
            has_positive_infinity=self.has_positive_infinity,
            rest_is_zero=self.zeros == self.finite,
        )

    def _add(self, values: Array) -> None:
        self.elements += len(values)
        # Both find a NaN if there is one, and start up several times faster than min and max.
        low, high = values.item(values.argmin()), values.item(values.argmax())
        if not (math.isfinite(low) and math.isfinite(high)):
            values = self._without_non_finite(values)
            if not len(values):
                return
            low, high = float(values.min()), float(values.max())
        if low <= 0 <= high:
            self.zeros += int(np.count_nonzero(values == _ZERO))
        self.low, self.high = min(self.low, low), max(self.high, high)
        mean, deviations = (low, 0.0) if low == high else _moments(values, max(-low, high))
        # Chan's formula for merging two sets' moments.
        count, shift = self.finite + len(values), mean - self.mean
        self.squared_deviations += deviations
        if self.finite:
            self.squared_deviations += shift * shift * self.finite * len(values) / count
        self.mean += shift * (len(values) / count)
        self.finite = count

    def _without_non_finite(self, values: Array) -> Array:
        self.nans += int(np.count_nonzero(np.isnan(values)))
        self.infinities += int(np.count_nonzero(np.isinf(values)))
        self.has_positive_infinity |= bool((values == np.inf).any())
        return values[np.isfinite(values)]


def non_finite_floats(attribute: AttributeProto) -> NonFinite | None:
    """Describe an attribute's float or list of floats. Returns None if they are all finite."""
    if not attribute.floats and math.isfinite(attribute.f):
        return None
    statistics = RunningStatistics()
    statistics.add(np.array(attribute.floats or [attribute.f], np.float32))
    return statistics.non_finite()


def as_floats(values: Array) -> Array:
    """float32 where that is exact, else float64. Complex numbers give their magnitudes."""
    if values.dtype.kind == "c":
        return np.abs(values)
    if values.dtype.kind == "f" and values.itemsize >= 4:
        return values
    return values.astype(np.float32 if values.itemsize <= 2 else np.float64)


def _moments(values: Array, magnitude: float) -> tuple[float, float]:
    """The mean, and the sum of squared deviations from it."""
    count = len(values)
    if values.itemsize == 4 and 1e-12 < magnitude < 1e12:
        mean, squares = float(values.dot(_ONES[:count])) / count, float(values.dot(values))
        # Far from zero the subtraction would cancel most of float32's digits, so centre the values first.
        if mean * mean * count > squares / 2:
            centre = np.float32(mean)
            values = values - centre
            mean, squares = float(values.dot(_ONES[:count])) / count, float(values.dot(values))
            return float(centre) + mean, max(0.0, squares - mean * mean * count)
        return mean, squares - mean * mean * count
    wide = values.astype(np.float64)
    mean = float(np.add.reduce(wide)) / count
    wide -= mean
    wide *= wide
    return mean, float(np.add.reduce(wide))


class Scanned(Struct, gc=False):
    hash: str
    statistics: Statistics | None
    sample: Array | None
    string_bytes: int = 0
    non_finite: NonFinite | None = None


def scan_weights(tensors: Sequence[Stored], reader: PayloadReader) -> None:
    """Fill in each tensor's record, but for its sample. Reads every weight once."""
    readable: list[Stored] = []
    densifiable = _DENSIFIED_ELEMENTS
    for stored in tensors:
        record, values, indices = stored.record, stored.values, stored.indices
        record.disk_bytes = values.disk_bytes + (indices.disk_bytes if indices else 0)
        record.bytes = stored.memory_bytes()
        if values.dtype is None or values.missing or (indices and indices.missing):
            continue
        if indices:
            work = stored.elements * (_STRING_WORK if record.dtype == "string" else 1)
            if work > densifiable:
                continue
            densifiable -= work
        readable.append(stored)
    _scan_each(readable, reader)


def _scan_each(tensors: Iterable[Stored], reader: PayloadReader) -> None:
    # Exports repeat a few small constants by the thousand.
    seen: dict[tuple[str | None, int, bytes], Scanned] = {}
    with np.errstate(all="ignore"):
        for stored in tensors:
            record, values = stored.record, stored.values
            key = None
            if values.path is None and values.encoding == "raw" and values.elements and not stored.indices:
                key = (record.dtype, values.elements, values.proto.raw_data)
            try:
                scan = (key and seen.get(key)) or scan_chunks(stored.chunks(reader), stored.elements)
            except UnreadableError as error:
                stored.problem = str(error)
                continue
            if key:
                seen[key] = scan
            record.hash, record.statistics, stored.sample = scan.hash, scan.statistics, scan.sample
            record.bytes += scan.string_bytes
            stored.non_finite = scan.non_finite


def scan_chunks(chunks: Iterable[Array], elements: int) -> Scanned:
    digest = xxhash.xxh3_128()
    statistics = RunningStatistics()
    positions = _sample_positions(elements)
    samples = []
    string_bytes = start = taken = 0
    for chunk in chunks:
        if chunk.dtype.kind == "O":
            for text in chunk:
                digest.update(len(text).to_bytes(8, "little") + text)
                string_bytes += len(text)
            continue
        digest.update(chunk.view(np.uint8).data)
        statistics.add(chunk)
        end = start + len(chunk)
        if len(chunk) == elements:
            samples.append(as_floats(chunk.take(positions)))
        elif taken < len(positions) and positions.item(taken) < end:
            inside = positions[taken : positions.searchsorted(end)]
            samples.append(as_floats(chunk.take(inside - start)))
            taken += len(inside)
        start = end
    sample = np.concatenate(samples) if len(samples) > 1 else samples[0] if samples else None
    return Scanned(digest.hexdigest(), statistics.result(), sample, string_bytes, statistics.non_finite())


def listed_sample(sample: Array) -> list[float | None]:
    """Return a sample as a report holds it."""
    numbers = sample.tolist()
    return numbers if all(map(math.isfinite, numbers)) else [finite(number) for number in numbers]


@lru_cache(maxsize=256)
def _sample_positions(elements: int) -> Array:
    """Spread by the golden ratio, so that they do not all fall in one column of a matrix."""
    if elements <= SAMPLE_SIZE:
        return np.arange(elements)
    return np.asarray(_SAMPLE_FRACTIONS * elements, np.int64)


@dataclass(frozen=True)
class Duplicate:
    """A weight that is stored a second time, as it is or transposed."""

    copy: StoredTensor
    original: StoredTensor
    transposed: bool


def find_duplicates(tensors: Sequence[Stored], reader: PayloadReader) -> list[Duplicate]:
    """Reads a matrix again only when another has the same statistics and a different hash."""
    duplicates = []
    by_id = {stored.record.id: stored for stored in tensors}
    distinct = []
    for record, original in with_originals([stored.record for stored in tensors]):
        if original is record:
            distinct.append(by_id[record.id])
        else:
            duplicates.append(Duplicate(record, original, transposed=False))

    fingerprints: dict[tuple[object, ...], StoredTensor] = {}
    for stored in _alike_matrices(distinct):
        record = stored.record
        rows, columns = record.shape
        as_stored, transposed = _fingerprints(stored, reader)
        if mirror := fingerprints.get((record.dtype, columns, rows, transposed)):
            duplicates.append(Duplicate(record, mirror, transposed=True))
        else:
            fingerprints[record.dtype, rows, columns, as_stored] = record
    return duplicates


def _alike_matrices(tensors: list[Stored]) -> list[Stored]:
    groups = defaultdict(list)
    for stored in tensors:
        record, found = stored.record, stored.record.statistics
        is_matrix = (
            len(record.shape) == 2
            and max(record.shape) <= _LONGEST_SIDE
            and "complex" not in str(record.dtype)
        )
        if is_matrix and found and found.mean is not None and found.std is not None:
            key = (record.dtype, *sorted(record.shape), found.min, found.max, found.zero_share)
            groups[key].append((found.mean, found.std, record.id, stored))
    alike: dict[int, Stored] = {}
    for group in groups.values():
        for (mean, std, _, first), (next_mean, next_std, _, second) in pairwise(sorted(group)):
            if max(next_mean - mean, abs(next_std - std)) <= 1e-3 * std + 1e-6 * abs(mean):
                alike |= {first.record.id: first, second.record.id: second}
    return [alike[index] for index in sorted(alike)]


def _fingerprints(stored: Stored, reader: PayloadReader) -> tuple[int, int]:
    """u·A·v and v·A·u over the elements' bits, modulo 2^64, for fixed random u and v. Transposing swaps them."""
    rows, columns = stored.record.shape
    left, right = (
        np.random.default_rng(seed).integers(0, _MODULUS, max(rows, columns), np.uint64) | np.uint64(1)
        for seed in (1, 2)
    )
    as_stored = transposed = row = 0
    pending = np.empty(0, np.uint64)
    for chunk in stored.chunks(reader):
        pending = np.concatenate([pending, chunk.view(f"u{chunk.itemsize}")])
        whole = len(pending) // columns
        block, pending = pending[: whole * columns].reshape(whole, columns), pending[whole * columns :]
        as_stored += int(left[row : row + whole] @ (block @ right[:columns]))
        transposed += int(right[row : row + whole] @ (block @ left[:columns]))
        row += whole
    return as_stored % _MODULUS, transposed % _MODULUS
