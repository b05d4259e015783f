"""What samples hold, and the limits on them."""

import re
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from onnxray.report.base import Record
from onnxray.text.units import format_bytes

if TYPE_CHECKING:
    from onnxray.samples.recording import Recording

MAX_SAMPLES_BYTES = 512 * 2**20  # For the file, for its unpacked members, and for its arrays in memory.
MAX_CASES = 1000
MAX_ARRAYS = 20_000  # In all cases together.
MAX_STRINGS = 1_000_000  # Likewise.

Array = np.ndarray[Any, Any]
# A list is a sequence, or an optional that holds its one item.
Item = Array | list["Item"]
Side = Literal["input", "output"]


class SamplesError(ValueError):
    """The samples cannot be read, or do not fit a model. The message says what to change."""


class ArraySummary(Record):
    name: str  # A key of an .npz, or the name inside a .pb file. It may be empty, as a lone .npy's is.
    dtype: str  # A sequence reads "seq(float32)".
    shape: list[int] | None  # None for a sequence.
    # From the name of a .pb file: input_2.pb is the side "input" and the position 2.
    side: Side | None = None
    position: int | None = None
    # The types of its own kind, integer or float, whose range holds all of its values.
    fits: list[str] = []
    recorded: bool = False  # From a PyTorch module. It has a side and a position, and may have no port.


class CaseSummary(Record):
    name: str  # Its file or folder within the samples; "" for a lone .npz.
    arrays: list[ArraySummary]


class SampleSummary(Record):
    case_count: int
    cases: list[CaseSummary]


@dataclass
class Case:
    """One inference's arrays, in the order of `summary.arrays`."""

    summary: CaseSummary
    items: list[Item]
    recording: "Recording | None" = None


class Allowance:
    """Counts what has been read against the limits, before the memory is taken."""

    def __init__(self) -> None:
        self._bytes = self._arrays = self._strings = 0

    def take(self, byte_count: int, strings: int = 0) -> None:
        self._bytes += byte_count
        self._arrays += 1
        self._strings += strings
        if self._bytes > MAX_SAMPLES_BYTES:
            raise too_large()
        if self._arrays > MAX_ARRAYS:
            raise too_many(MAX_ARRAYS, "arrays")
        if self._strings > MAX_STRINGS:
            raise too_many(MAX_STRINGS, "strings")


def too_large() -> SamplesError:
    return SamplesError(
        f"The samples are larger than the limit of {format_bytes(MAX_SAMPLES_BYTES)} when unpacked. "
        "Keep fewer cases."
    )


def too_many(limit: int, things: str) -> SamplesError:
    return SamplesError(f"The samples hold more than {limit:,} {things}. Keep fewer cases.")


def natural_order(name: str) -> list[str]:
    """So that test_data_set_2 comes before test_data_set_10."""
    return [part.zfill(20) if part.isdigit() else part for part in re.split("([0-9]+)", name)]
