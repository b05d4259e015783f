"""Explains a figure: by what changed it, or by its largest parts if no change does.

A figure that `_EXPLAINERS` does not list, such as the opset, has no causes.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator

from onnxray.compare.figures import Figure
from onnxray.compare.records import ChangedWeight, Weight
from onnxray.gate.causes.compute import macs_changes, peak_changes
from onnxray.gate.causes.naming import (
    MOST_CAUSES,
    ReportPair,
    model_cause,
    module_cause,
    operator_cause,
    value_at_peak,
    weight_cause,
)
from onnxray.gate.verdict import Cause
from onnxray.report import Report
from onnxray.report.size import LargeTensor
from onnxray.report.structure import Module
from onnxray.text.units import format_bytes, format_shape, plural

# A module that holds more than this share of the MACs says too little, so its children are named instead.
_TOO_COARSE = 0.5


def file_changes(change: ReportPair) -> Iterator[Cause]:
    yield from weight_byte_changes(change)
    before, after = change.base.size.by_category, change.head.size.by_category
    for category in after | before:
        if category != "weights":
            old, new = before.get(category, 0), after.get(category, 0)
            growth = f"{category.replace('_', ' ')} {format_bytes(old)} → {format_bytes(new)}"
            yield model_cause("Outside the weights", growth, new - old)


def weight_byte_changes(change: ReportPair) -> Iterator[Cause]:
    return _weight_changes(change, lambda weight: weight.bytes)


def parameter_changes(change: ReportPair) -> Iterator[Cause]:
    return _weight_changes(change, lambda weight: math.prod(weight.shape))


def operator_changes(change: ReportPair) -> Iterator[Cause]:
    before, after = _operator_counts(change.base), _operator_counts(change.head)
    for op_type in after | before:
        old, new = before.get(op_type, 0), after.get(op_type, 0)
        yield operator_cause(op_type, f"{old:,} → {new:,} nodes", new - old)


def _operator_counts(report: Report) -> dict[str, int]:
    counts: Counter[str] = Counter()
    for counted in report.structure.operators:
        counts[counted.op_type] += counted.count
    return counts


def _weight_changes(change: ReportPair, size: Callable[[Weight], int]) -> Iterator[Cause]:
    weights = change.diff.weights
    for weight in weights.added:
        yield _changed_weight(weight, f"added, {_layout(weight)}", size(weight))
    for weight in weights.removed:
        yield weight_cause(weight.name, None, weight.module, f"removed, {_layout(weight)}", -size(weight))
    # A weight that several nodes share is listed once for each of its counterparts, and counts once.
    counted_base: set[int] = set()
    counted_head: set[int] = set()
    for pair in weights.changed:
        old = 0 if pair.base.id in counted_base else size(pair.base)
        new = 0 if pair.head.id in counted_head else size(pair.head)
        counted_base.add(pair.base.id)
        counted_head.add(pair.head.id)
        if new != old:
            yield _changed_weight(pair.head, _weight_change(pair), new - old)


def _weight_change(change: ChangedWeight) -> str:
    if "dtype" in change.aspects:
        return f"{_layout(change.base)} → {_layout(change.head)}"
    if "shape" in change.aspects:
        return f"{format_shape(change.base.shape)} → {format_shape(change.head.shape)}"
    return "shared by other nodes than before"


def _changed_weight(weight: Weight, change: str, amount: int) -> Cause:
    reader = weight.node_ids[0] if weight.node_ids else None
    return weight_cause(weight.name, reader, weight.module, change, amount)


def _layout(weight: Weight | LargeTensor) -> str:
    return f"{weight.dtype} {format_shape(weight.shape)}"


def parts_of_file(report: Report) -> Iterator[Cause]:
    yield from _largest_weights(report, lambda tensor: tensor.bytes)
    for category, size in report.size.by_category.items():
        if category != "weights":
            yield model_cause("Outside the weights", category.replace("_", " "), size)


def weights_by_bytes(report: Report) -> Iterator[Cause]:
    return _largest_weights(report, lambda tensor: tensor.memory_bytes or tensor.bytes)


def weights_by_parameters(report: Report) -> Iterator[Cause]:
    return _largest_weights(report, lambda tensor: math.prod(tensor.shape))


def _largest_weights(report: Report, size: Callable[[LargeTensor], int]) -> Iterator[Cause]:
    for tensor in report.size.largest:
        yield weight_cause(tensor.name, None, tensor.module, _layout(tensor), size(tensor))


def operators_by_count(report: Report) -> Iterator[Cause]:
    for counted in report.structure.operators:
        yield operator_cause(counted.op_type, "all nodes of this operator", counted.count)


def modules_by_macs(report: Report) -> Iterator[Cause]:
    """Yields the modules with their MACs, or the operators if the modules do not account for most of them."""
    root = report.structure.modules
    modules = _informative_modules(root)
    if sum(module.macs for module in modules) > root.macs * _TOO_COARSE:
        for module in modules:
            yield module_cause(module.path, plural(module.node_count, "node"), module.macs)
        return
    for counted in report.structure.operators:
        yield operator_cause(counted.op_type, plural(counted.count, "node"), counted.macs)


def values_at_peak(report: Report) -> Iterator[Cause]:
    return map(value_at_peak, report.structure.peak_memory.tensors)


def _informative_modules(root: Module) -> list[Module]:
    """Returns the top modules, with any that holds most of the MACs replaced by its children."""
    modules = []
    waiting = list(reversed(root.children))
    while waiting:
        module = waiting.pop()
        in_children = sum(child.macs for child in module.children)
        if module.macs > root.macs * _TOO_COARSE and in_children > module.macs * _TOO_COARSE:
            waiting += reversed(module.children)
        else:
            modules.append(module)
    return modules


# By figure: the function that lists its changes, and the one that lists its parts.
_EXPLAINERS: dict[
    str, tuple[Callable[[ReportPair], Iterable[Cause]], Callable[[Report], Iterable[Cause]]]
] = {
    "file_bytes": (file_changes, parts_of_file),
    "weight_bytes": (weight_byte_changes, weights_by_bytes),
    "parameter_count": (parameter_changes, weights_by_parameters),
    "node_count": (operator_changes, operators_by_count),
    "macs": (macs_changes, modules_by_macs),
    "peak_activation_bytes": (peak_changes, values_at_peak),
}


def causes_of_change(figure: Figure, direction: int, change: ReportPair) -> list[Cause]:
    """Returns the changes from the baseline that moved the figure up (1) or down (-1) the most."""
    if figure.name not in _EXPLAINERS:
        return []
    list_changes, _ = _EXPLAINERS[figure.name]
    return _ranked(list_changes(change), figure, direction, "+" if direction > 0 else "-")


def largest_contributors(figure: Figure, report: Report) -> list[Cause]:
    """Returns the largest parts of the figure. It reads only small sections of the report."""
    if figure.name not in _EXPLAINERS:
        return []
    _, list_parts = _EXPLAINERS[figure.name]
    return _ranked(list_parts(report), figure, 1, "")


def _ranked(causes: Iterable[Cause], figure: Figure, direction: int, sign: str) -> list[Cause]:
    """Returns the causes that move the figure furthest in this direction, with their amounts in words."""
    moving = [cause for cause in causes if (cause.amount or 0) * direction > 0]
    moving.sort(key=lambda cause: -(cause.amount or 0) * direction)
    noun = {"macs": " MAC", "parameter_count": " parameter"}.get(figure.name, "")
    for cause in moving[:MOST_CAUSES]:
        amount = int(abs(cause.amount or 0))
        unit = f"{noun}s" if noun and amount != 1 else noun
        cause.message += f" ({sign}{figure.show(amount)}{unit})"
    return moving[:MOST_CAUSES]
