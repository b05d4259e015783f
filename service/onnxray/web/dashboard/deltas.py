"""How a figure moved between two versions, and when the two do not compare."""

from dataclasses import dataclass

from onnxray.compare.figures import Figure
from onnxray.compare.matching.ports import pair_ports
from onnxray.compare.records import FigureChange
from onnxray.report.graph import Port
from onnxray.report.structure import Summary
from onnxray.text.units import format_percent


@dataclass(frozen=True)
class Delta:
    """How a figure moved, in words."""

    direction: str  # "up", "down", "same" or "unknown".
    amount: str
    share: str = ""
    partial: bool = False  # A side is a lower bound.
    note: str = ""


def delta_of(figure: Figure, change: FigureChange) -> Delta:
    if change.delta is None:
        return Delta("unknown", "unknown")
    if not change.delta:
        return Delta("same", "no change", partial=not change.complete)
    direction, sign = ("up", "+") if change.delta > 0 else ("down", "−")
    relative = ""
    if change.base and figure.name not in ("opset", "ir_version"):
        relative = format_percent(change.delta / change.base, below="<")
    return Delta(direction, sign + figure.show(abs(change.delta)), relative, not change.complete)


def delta_between(figure: Figure, base: Summary, head: Summary) -> Delta:
    if reason := why_incomparable(figure, base, head):
        return Delta("unknown", "other sizes", note=f"The two do not compare: {reason}.")
    return delta_of(figure, figure.change(base, head))


def why_incomparable(figure: Figure, base: Summary, head: Summary) -> str | None:
    """Names an input size or value that differs, if the figure depends on those.

    It follows a diff's `size_mismatch`, but needs only the summaries, so a list of versions decodes no report.
    """
    if not figure.completeness:
        return None
    for before, after in _paired_inputs(base, head):
        if reason := _other_axis(before, base, after, head):
            return reason
        old, new = base.values.get(before.name, "not given"), head.values.get(after.name, "not given")
        if old != new:
            return f'the value of "{after.name}" went from {old} to {new}'
    for name, size in head.dims.items():
        if base.dims.get(name, size) != size:
            return f'"{name}" went from {base.dims[name]} to {size}'
    return None


def _paired_inputs(base: Summary, head: Summary) -> list[tuple[Port, Port]]:
    names, later = pair_ports(base.inputs, head.inputs), {port.name: port for port in head.inputs}
    return [(port, later[names[port.name]]) for port in base.inputs if port.name in names]


def _other_axis(before: Port, base: Summary, after: Port, head: Summary) -> str | None:
    """An axis that is fixed on both sides is part of the model, so a difference there is a real change."""
    old_sizes, new_sizes = _sizes(before, base), _sizes(after, head)
    if len(old_sizes) != len(new_sizes):
        return None
    for axis, (old, new) in enumerate(zip(old_sizes, new_sizes, strict=True)):
        fixed = all(port.shape and isinstance(port.shape[axis], int) for port in (before, after))
        if old != new and not fixed:
            return f'axis {axis} of "{after.name}" went from {old} to {new}'
    return None


def _sizes(port: Port, summary: Summary) -> list[int | None]:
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
