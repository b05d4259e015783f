"""The summary figures that a diff compares and a policy can limit."""

from collections.abc import Callable
from dataclasses import dataclass

from onnxray.compare.matching.ports import pair_ports
from onnxray.compare.records import FigureChange
from onnxray.report import Report
from onnxray.report.structure import Summary
from onnxray.text.quantities import Unit
from onnxray.text.units import format_bytes, format_count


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


def size_mismatch(base: Report, head: Report) -> str | None:
    """Names an input that the two sides were analysed at different sizes of, if there is one.

    It compares sizes rather than `dims`, whose names an export can change. An axis that is fixed on both
    sides is part of the model, so a difference there is a real change.
    """
    # The base's inputs go by the names that the head has for them.
    names = pair_ports(base.summary.inputs, head.summary.inputs)
    base_sizes = {names.get(value.name): value.shape for value in base.graphs[0].inputs}
    base_values = {names.get(name): value for name, value in base.summary.values.items()}
    head_sizes = {value.name: value.shape for value in head.graphs[0].inputs}
    base_declared = {names.get(port.name): port.shape for port in base.summary.inputs}
    for port in head.summary.inputs:
        before, after = base_sizes.get(port.name), head_sizes.get(port.name)
        if before is None or after is None or len(before) != len(after):
            continue
        for axis, (old, new) in enumerate(zip(before, after, strict=True)):
            declarations = (base_declared.get(port.name), port.shape)
            if old != new and not all(_is_fixed(shape, axis) for shape in declarations):
                return f'axis {axis} of "{port.name}" is {old} in the base and {new} in the head'
    for name, size in head.summary.dims.items():
        if base.summary.dims.get(name, size) != size:
            return f'"{name}" is {base.summary.dims[name]} in the base and {size} in the head'
    for name in (port.name for port in head.summary.inputs if port.name in base_declared):
        before_value, after_value = (
            base_values.get(name, "not given"),
            head.summary.values.get(name, "not given"),
        )
        if before_value != after_value:
            return f'the value of "{name}" is {before_value} in the base and {after_value} in the head'
    return None


def _is_fixed(shape: list[int | str | None] | None, axis: int) -> bool:
    return shape is not None and axis < len(shape) and isinstance(shape[axis], int)
