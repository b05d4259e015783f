"""What is known of a constant's elements, from their values or from their statistics."""

from typing import Literal

from onnxray.analysis.tracing.trace import Edge
from onnxray.report.base import Json

Fill = Literal["zeros", "ones", "other"]


def fill(edge: Edge | None) -> Fill | None:
    elements = _elements_or_extremes(edge)
    if elements is None:
        return None
    if elements.count(0) == len(elements):
        return "zeros"
    return "ones" if elements.count(1) == len(elements) else "other"


def is_not_positive(edge: Edge | None) -> bool:
    return any(isinstance(each, int | float) and each <= 0 for each in _elements_or_extremes(edge) or ())


def _elements_or_extremes(edge: Edge | None) -> list[Json] | None:
    if edge is None:
        return None
    if edge.value.value is not None:
        return edge.value.value
    statistics = edge.stored and edge.stored.record.statistics
    return [statistics.min, statistics.max] if statistics else None
