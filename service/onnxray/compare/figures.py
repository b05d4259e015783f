"""The summary figures that a diff compares and a policy can limit."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from onnxray.compare.matching.ports import pair_ports
from onnxray.compare.records import FigureChange
from onnxray.report import Report
from onnxray.report.base import Json, Shape
from onnxray.report.graph import Port
from onnxray.report.structure import Summary
from onnxray.text.quantities import Unit
from onnxray.text.units import format_bytes, format_count, format_percent


class Movement(NamedTuple):
    """The words for a figure's change."""

    sign: str
    amount: str
    share: str  # Of the base. Empty where a percentage would say nothing.


@dataclass(frozen=True)
class Figure:
    name: str
    title: str
    unit: Unit
    # Set for the figures that are worked out from shapes, and so depend on the input sizes.
    completeness: Callable[[Summary], bool] | None = None

    def value(self, summary: Summary) -> int | None:
        value: int | None = getattr(summary, self.name)
        return value

    def is_complete(self, summary: Summary) -> bool:
        return self.completeness is None or self.completeness(summary)

    def change(self, base: Summary, head: Summary) -> FigureChange:
        complete = self.is_complete(base) and self.is_complete(head)
        before, after = self.value(base), self.value(head)
        if self.name == "parameter_count" and predates_estimators(base) != predates_estimators(head):
            # Compare what both sides counted.
            before = base.parameter_count - (base.attribute_parameter_count or 0)
            after = head.parameter_count - (head.attribute_parameter_count or 0)
        return FigureChange.of(before, after, complete)

    def movement(self, change: FigureChange) -> Movement | None:
        """Returns None if the change is unknown or nil."""
        if not change.delta:
            return None
        is_version = self.name in ("opset", "ir_version")
        share = format_percent(change.delta / change.base) if change.base and not is_version else ""
        return Movement("+" if change.delta > 0 else "-", self.show(abs(change.delta)), share)

    def show(self, value: int | None) -> str:
        if self.unit == "number" and value is not None:
            return f"{value:,}"
        return format_bytes(value) if self.unit == "bytes" else format_count(value)


FIGURES = {
    figure.name: figure
    for figure in (
        Figure("file_bytes", "File size", "bytes"),
        Figure("weight_bytes", "Weight size", "bytes"),
        Figure("parameter_count", "Parameters", "count"),
        Figure("node_count", "Nodes", "number"),
        Figure("macs", "MACs", "count", lambda summary: summary.macs_complete),
        Figure("peak_activation_bytes", "Peak activations", "bytes", lambda s: s.peak_activation_complete),
        Figure("working_memory_bytes", "Working memory", "bytes", lambda s: s.working_memory_complete),
        Figure("kv_cache_bytes_per_token", "KV cache per token", "bytes"),
        Figure("tree_count", "Trees", "number"),
        Figure("tree_node_count", "Tree nodes", "number"),
        Figure("opset", "Opset", "number"),
        Figure("ir_version", "IR version", "number"),
    )
}


def predates_estimators(summary: Summary) -> bool:
    """Return whether the analysis is older than the counts of trees, coefficients, caches and working memory."""
    return summary.attribute_parameter_count is None


class SizeDifference(NamedTuple):
    """An input size or value at which two models were not analysed alike."""

    subject: str  # Such as 'axis 0 of "x"'.
    base: Json
    head: Json


def size_mismatch(base: Report, head: Report) -> str | None:
    """Describes an input size or value that differs between the two analyses, if there is one."""
    shapes = [{value.name: value.shape for value in report.graphs[0].inputs} for report in (base, head)]
    found = next(size_differences(base.summary, head.summary, *shapes), None)
    return f"{found.subject} is {found.base} in the base and {found.head} in the head" if found else None


def size_differences(
    base: Summary, head: Summary, base_shapes: Mapping[str, Shape], head_shapes: Mapping[str, Shape]
) -> Iterator[SizeDifference]:
    """Yields the input sizes and values that differ, given the shape at which each input was analysed.

    Axes come before named dimensions, since an export can rename those. An axis that is fixed on both sides is
    part of the model, so a difference there is a real change and is not yielded.
    """
    head_names = pair_ports(base.inputs, head.inputs)
    base_ports = {head_names.get(port.name): port for port in base.inputs}
    pairs = [(base_ports[port.name], port) for port in head.inputs if port.name in base_ports]
    for old, new in pairs:
        before, after = base_shapes.get(old.name), head_shapes.get(new.name)
        if before is None or after is None or len(before) != len(after):
            continue
        for axis, (old_size, new_size) in enumerate(zip(before, after, strict=True)):
            if old_size != new_size and not (_is_fixed(old.shape, axis) and _is_fixed(new.shape, axis)):
                yield SizeDifference(f'axis {axis} of "{new.name}"', old_size, new_size)
    for name, size in head.dims.items():
        if base.dims.get(name, size) != size:
            yield SizeDifference(f'"{name}"', base.dims[name], size)
    for old, new in pairs:
        values = base.values.get(old.name, "not given"), head.values.get(new.name, "not given")
        if values[0] != values[1]:
            yield SizeDifference(f'the value of "{new.name}"', *values)


def analysed_shape(port: Port, summary: Summary) -> list[int | str | None]:
    """Returns the shape at which the input was analysed. It is empty if that is unknown."""
    declared = port.shape
    if declared is None:
        declared = []
        while f"{port.name}[{len(declared)}]" in summary.dims:
            declared.append(None)
    return [
        summary.dims.get(
            f"{port.name}[{axis}]", size if isinstance(size, int) else summary.dims.get(size or "")
        )
        for axis, size in enumerate(declared)
    ]


def _is_fixed(shape: Shape, axis: int) -> bool:
    return shape is not None and axis < len(shape) and isinstance(shape[axis], int)
