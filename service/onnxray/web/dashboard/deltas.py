"""How a figure moved between two versions, and when the two do not compare."""

from dataclasses import dataclass

from onnxray.compare.figures import Figure, size_differences
from onnxray.compare.records import FigureChange
from onnxray.report.base import Shape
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
    """Describes an input size or value that differs, if the figure depends on those.

    It needs only the summaries, so a list of versions decodes no report.
    """
    if not figure.completeness:
        return None
    shapes = [{port.name: _sizes(port, summary) for port in summary.inputs} for summary in (base, head)]
    found = next(size_differences(base, head, *shapes), None)
    return f"{found.subject} went from {found.base} to {found.head}" if found else None


def _sizes(port: Port, summary: Summary) -> Shape:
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
