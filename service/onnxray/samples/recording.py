"""A recording: the steps that a PyTorch module took on one case, each with a small sketch of its result.

`onnxray.torch.record` writes it, and reading it needs no PyTorch. In an .npz its arrays are named
onnxray.input_0.NAME, onnxray.output_0.NAME and onnxray.steps. Users store these files, so a new field needs a
default, and `sketch` must never change.
"""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

import msgspec
import numpy as np

from onnxray.report.base import Json, Record
from onnxray.samples.records import Array, SamplesError, Side
from onnxray.text.units import format_shape

STEPS_KEY = "onnxray.steps"
PORT_KEY = re.compile(r"onnxray\.(input|output)_([0-9]{1,6})\.(.*)", re.DOTALL)
MAX_STEPS = 50_000
# The `function` of a step that is an input, and of one whose tensor no PyTorch function was seen to make.
INPUT, OUTSIDE = "<input>", "<outside>"

_COLUMNS, _PROJECTIONS = 31, 4
_LARGEST, _MASKED = 1e30, 1e4


class Step(Record, omit_defaults=True):
    """One tensor that a call of a PyTorch function returned."""

    function: str  # Such as "conv2d".
    module: str  # As `named_modules()` names the innermost module that was running.
    sources: list[int]  # The earlier steps that it read.
    size: int  # How many elements it has.
    sketch: bytes  # Little-endian float32. Empty for a large constant.
    # "activation": floats that depend on an input. "auxiliary": masks, indices and constants, which an
    # exporter is free to compute in another way.
    kind: Literal["activation", "auxiliary"] = "activation"
    line: str | None = None  # Such as "model.py:42": the innermost one outside PyTorch itself.
    args: list[Json] = []  # Numbers, text and lists of them. Anything else is None.
    kwargs: dict[str, Json] = {}
    rank: int = 0
    escape_line: str | None = None  # Where Python had just read a tensor's value, as `if x.sum() > 0` does.

    @property
    def sketch_values(self) -> Array:
        return np.frombuffer(self.sketch, "<f4").astype(np.float64)


class Recording(Record):
    steps: list[Step]  # In the order in which they ran.
    outputs: list[int]  # The step of each recorded output.


@dataclass(frozen=True)
class PairedRecording:
    """A recording whose outputs are paired with a model's."""

    steps: list[Step]
    outputs: dict[str, int]  # The step of each output of the model that has one.


@dataclass(frozen=True, repr=False)
class Samples:
    """One case: a module's inputs and outputs, in order, and the recording of what lay between."""

    inputs: Mapping[str, Array]
    outputs: Mapping[str, Array]
    recording: Recording

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes an .npz file for `--samples`."""
        arrays = {STEPS_KEY: np.frombuffer(msgspec.msgpack.encode(self.recording), np.uint8)}
        sides: dict[Side, Mapping[str, Array]] = {"input": self.inputs, "output": self.outputs}
        for side, named in sides.items():
            for position, (name, array) in enumerate(named.items()):
                arrays[f"onnxray.{side}_{position}.{name}"] = array
        with open(path, "wb") as file:
            np.savez(file, allow_pickle=False, **arrays)

    def __repr__(self) -> str:
        inputs, outputs = (
            ", ".join(f"{name} {format_shape(list(array.shape))}" for name, array in list(named.items())[:6])
            for named in (self.inputs, self.outputs)
        )
        return f"<Samples: {inputs} → {outputs}; {len(self.recording.steps):,} steps>"


def read_recording(array: Array) -> Recording:
    """Decodes the array that is saved under STEPS_KEY. Raises SamplesError."""
    damaged = SamplesError("The recording in the samples is damaged. Record and save it again.")
    try:
        recording = msgspec.msgpack.decode(array.tobytes(), type=Recording)
    except (msgspec.DecodeError, UnicodeDecodeError):
        raise damaged from None
    count = len(recording.steps)
    if count > MAX_STEPS or not all(0 <= index < count for index in recording.outputs):
        raise damaged
    for index, step in enumerate(recording.steps):
        is_in_order = all(0 <= source < index for source in step.sources)
        if not is_in_order or len(step.sketch) not in (0, 4 * _COLUMNS * _PROJECTIONS):
            raise damaged
        if not np.isfinite(step.sketch_values).all():
            raise damaged
    return recording


def sketch(array: Array) -> Array:
    """Returns 124 random projections of the elements, whatever the array's shape.

    Two sketches are about as far apart as their arrays. Every element counts, so a fault in one corner or one
    channel shows, which a sample of the elements would miss.
    """
    flat = np.zeros(-(-array.size // _COLUMNS) * _COLUMNS, np.float32)
    with np.errstate(all="ignore"):
        flat[: array.size].reshape(array.shape)[...] = array.real
        if not -_LARGEST < flat.min(initial=0) <= flat.max(initial=0) < _LARGEST:
            # Infinity and the lowest float are the same mask, and neither may swamp the sum.
            flat = np.where(np.abs(flat) < _LARGEST, flat, np.where(flat < 0, -_MASKED, _MASKED))
    rows = flat.reshape(-1, _COLUMNS)
    projected: Array = np.einsum("pr,rc->pc", _weights(len(rows)), rows)  # BLAS would start its threads.
    return projected.ravel().astype("<f4")


@lru_cache(maxsize=32)
def _weights(rows: int) -> Array:
    """Returns a random unit vector for each row. numpy promises that PCG64's raw stream never changes."""
    raw = np.random.PCG64(0).random_raw(_PROJECTIONS * rows)
    weights = (raw / 2.0**63 - 1).reshape(_PROJECTIONS, rows)
    unit: Array = (weights / np.linalg.norm(weights, axis=0)).astype(np.float32)
    return unit
