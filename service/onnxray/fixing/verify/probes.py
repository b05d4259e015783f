"""Probes: inputs unlike the usual ones, on each of which a result is judged alone.

Pooled with the usual inputs, a fault that shows only on silence, on raw values or in one branch would fade.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from onnxray.analysis.tracing.binding import bind_inputs
from onnxray.report import Report
from onnxray.report.graph import Node, Port, Value
from onnxray.report.input_sizes import InputSizes
from onnxray.running.dataflow import Dataflow
from onnxray.running.inputs.generating import LARGEST_SETTING
from onnxray.running.inputs.roles import input_roles
from onnxray.running.inputs.trials import Trial
from onnxray.running.inputs.variations import Variations
from onnxray.running.items import arrays_in, is_float
from onnxray.running.runtimes.base import Array, Feed, Item

# Only exact changes are tried on "huge" values, since every lower precision has a limit somewhere.
ProbeKind = Literal["sizes", "values", "huge", "empty"]

_LARGE, _HUGE, _TINY = 4, 100, 1e-4
_INVERSES = {"Sub": np.add, "Add": np.subtract, "Div": np.multiply, "Mul": np.divide}
_KEEPING_THE_LAYOUT = ("Cast", "Identity")
_CHANGING_THE_LAYOUT = ("Flatten", "Gather", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze")
_SELECTING = "ArgMax ArgMin Ceil Compress Floor Hardmax NonMaxSuppression NonZero Round TopK Unique".split()
_FEWEST_TO_HOLD_OUT = 4


@dataclass(frozen=True)
class Probe:
    what: str  # Such as "tiny values".
    kind: ProbeKind
    trial: Trial


def probes_for(
    flow: Dataflow, variations: Variations, first: Trial, fixed: Collection[str]
) -> Iterator[Iterator[Probe]]:
    """Yields the alternatives for each probe. Use the first of them that the original runs.

    `fixed` names the dimensions that must keep their size. Empty inputs come last, as they may crash a runtime.
    """
    report = flow.report
    pinned = {*report.summary.pinned_dims, *fixed}
    for alternatives in variations.alone(fixed, past_bounds=has_branches(report)):
        yield (Probe(each.in_words, "sizes", each.trial) for each in alternatives)
    for probe in _other_values(flow, replace(first, is_sample=False), first.is_sample):
        yield iter([probe])
    free = [name for name in bind_inputs(report.summary.inputs, {}, {}).assumed if name not in pinned]
    yield (_emptied(report.summary.inputs, first, name) for name in free[:1] if first.sizes.dims.get(name))


def has_branches(report: Report) -> bool:
    return any(use.op_type == "If" for use in report.operator_uses.uses)


def outputs_with_ties(flow: Dataflow) -> set[str]:
    """Returns the outputs that a near tie, which unnatural inputs are full of, can change by any amount."""
    selecting = [node for node in flow.nodes if node.op_type in _SELECTING and node.inputs]
    computed = [node for node in selecting if node.inputs[0].constant == "never"]
    return flow.outputs_after(
        [node for node in computed if not (node.inputs[0].dtype or "").startswith("int")]
    )


def mean_magnitude(output: Item) -> float:
    floats = [each for each in arrays_in(output) if is_float(each) and each.size]
    return max((float(np.abs(each).mean(dtype=np.float64)) for each in floats), default=1)


def _other_values(flow: Dataflow, first: Trial, is_real: bool) -> Iterator[Probe]:
    roles = input_roles(flow)
    data = {
        name: item
        for name, item in first.feed.items()
        if isinstance(item, np.ndarray) and is_float(item) and item.size
        if roles[name].meaning == "data" and not roles[name].categories
    }
    sizes = [item.size for item in first.feed.values() if isinstance(item, np.ndarray)]
    if max(sizes, default=0) > LARGEST_SETTING:
        data = {name: item for name, item in data.items() if item.ndim > 1 or item.size > LARGEST_SETTING}
    ports = {value.name: value for value in flow.report.graphs[0].inputs}

    def probe(what: str, kind: ProbeKind, arrays: dict[str, Array]) -> Probe:
        typed = {name: _like(array, first.feed[name]) for name, array in arrays.items()}
        return Probe(what, kind, replace(first, feed=first.feed | typed))

    large = {name: item * _LARGE for name, item in data.items()}
    if data:
        yield probe("large values", "values", large)
        yield probe("tiny values", "values", {name: item * _TINY for name, item in data.items()})
        yield probe("zeros", "values", {name: np.zeros_like(item) for name, item in data.items()})
        yield probe("huge values", "huge", {name: item * _HUGE for name, item in data.items()})
    if is_real:
        return
    # Integers that the model at once turns into floats are amounts too, such as sound or a count of seconds.
    amounts = {
        name: np.minimum(np.abs(item), 1) * float(_LARGE)
        for name, item in first.feed.items()
        if isinstance(item, np.ndarray) and item.dtype.kind in "iu" and item.dtype.itemsize > 1 and item.size
        if roles[name].meaning == "data" and name in ports and _is_read_as_float(flow, ports[name])
    }
    raw = {name: _before_normalising(flow, ports[name], item) for name, item in (large | amounts).items()}
    grown = [
        name for name, item in (large | amounts).items() if np.abs(raw[name]).max() > 2 * np.abs(item).max()
    ]
    if grown:
        scaled = {name: raw[name] for name in raw if name in large or name in grown}
        yield probe("values at the scale of the model's constants", "values", scaled)


def _like(numbers: Array, model: Item) -> Array:
    dtype = np.asarray(model).dtype
    if dtype.kind in "iu":
        numbers = np.clip(numbers, np.iinfo(dtype).min, min(np.iinfo(dtype).max, 2**53))
    return np.asarray(numbers).astype(dtype)


def _is_read_as_float(flow: Dataflow, value: Value) -> bool:
    readers = [node for node, _ in flow.readers(value) if node.op_type not in ("Shape", "Size")]
    return all(node.op_type == "Cast" and "float" in (node.outputs[0].dtype or "") for node in readers)


def _before_normalising(flow: Dataflow, value: Value, normalised: Array) -> Array:
    """Returns the input that the model's first steps, such as (x - mean) / spread, turn into these values."""
    steps: list[tuple[str, Array]] = []
    shape: tuple[int, ...] = normalised.shape
    while readers := [each for each in flow.readers(value) if each[0].op_type not in ("Shape", "Size")]:
        node, slot = readers[0]
        if node.op_type in _INVERSES and (slot == 0 or node.op_type != "Div"):
            if (constant := _constant(flow.report, node.inputs[1 - slot], shape)) is None:
                break
            steps.append((node.op_type, constant))
        elif node.op_type == "Scaler":
            steps += [("Sub", _listed(node, "offset", 0, shape)), ("Mul", _listed(node, "scale", 1, shape))]
        elif node.op_type in _CHANGING_THE_LAYOUT and slot == 0:
            shape = ()
        elif node.op_type not in _KEEPING_THE_LAYOUT:
            break
        value = node.outputs[0]
    raw = normalised.astype(np.float64)
    for op_type, constant in reversed(steps):
        raw = _INVERSES[op_type](raw, constant)
    return np.where(np.isfinite(raw), raw, normalised)


def _constant(report: Report, value: Value, shape: tuple[int, ...]) -> Array | None:
    if value.constant != "always":
        return None
    if value.value:
        return _fitted(np.array(value.value, np.float64).reshape(value.shape or ()), shape)
    statistics = None if value.tensor is None else report.tensors[value.tensor].statistics
    return _fitted(np.array([statistics.min or 0, statistics.max or 0]), ()) if statistics else None


def _listed(node: Node, attribute: str, default: float, shape: tuple[int, ...]) -> Array:
    numbers = node.attributes.get(attribute)
    return _fitted(np.array(numbers if numbers and isinstance(numbers, list) else default, np.float64), shape)


def _fitted(constant: Array, shape: tuple[int, ...]) -> Array:
    """Returns the constant in this shape or, if it does not broadcast, its largest element."""
    try:
        return np.broadcast_to(constant, shape)
    except ValueError:
        return np.asarray(constant.flat[np.abs(constant).argmax()])


def _emptied(ports: list[Port], trial: Trial, dim: str) -> Probe:
    return Probe("an empty input", "empty", replace(_cut(ports, trial, dim, slice(0)), is_sample=False))


def hold_out(report: Report, samples: list[Trial], batch_dims: list[str]) -> tuple[list[Trial], list[Trial]]:
    """Deals the samples, or the rows of a few, into those to calibrate on and those to judge on.

    Both are the same if there are too few.
    """
    if len(samples) >= _FEWEST_TO_HOLD_OUT:
        return samples[::2], samples[1::2]
    rows = [trial.sizes.dims.get(batch_dims[0], 0) for trial in samples] if len(batch_dims) == 1 else [0]
    if min(rows) < 2 or sum(rows) < _FEWEST_TO_HOLD_OUT:
        return samples, samples
    even, odd = (
        [_cut(report.summary.inputs, trial, batch_dims[0], slice(start, None, 2)) for trial in samples]
        for start in (0, 1)
    )
    return even, odd


def _cut(ports: list[Port], trial: Trial, dim: str, span: slice) -> Trial:
    """Returns the trial with only this span along a dimension."""
    feed: Feed = dict(trial.feed)
    for port in ports:
        if isinstance(item := feed.get(port.name), np.ndarray) and len(port.shape or ()) == item.ndim > 0:
            names = [size or f"{port.name}[{axis}]" for axis, size in enumerate(port.shape or ())]
            feed[port.name] = item[tuple(span if name == dim else slice(None) for name in names)].copy()
    shapes = {name: list(item.shape) for name, item in feed.items() if isinstance(item, np.ndarray)}
    size, labels = trial.sizes.dims[dim], trial.labels
    if labels is not None:
        labels = labels.reshape(size, -1)[span] if labels.size % size == 0 else None
    sizes = InputSizes(trial.sizes.dims | {dim: len(range(size)[span])}, trial.sizes.shapes | shapes)
    return replace(trial, feed=feed, sizes=sizes, labels=labels, expected={})
