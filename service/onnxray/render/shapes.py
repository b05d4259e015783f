"""Shapes as people should read them: as the model declares them, or marked as holding only at some sizes."""

from onnxray.report.graph import Value
from onnxray.report.structure import Summary
from onnxray.text.units import format_shape

MARK = "*"


class ShapeText:
    """A report's shapes are worked out at `summary.dims`, which are often assumed."""

    def __init__(self, summary: Summary) -> None:
        self._is_sized = bool(summary.dims or summary.values)
        # An output whose axes are merely unset says less than its computed shape does.
        named = [port for port in summary.outputs if any(isinstance(size, str) for size in port.shape or ())]
        free = [
            port for port in summary.inputs if not all(isinstance(size, int) for size in port.shape or ())
        ]
        self._declared = {port.name: format_shape(port.shape) for port in named + free}

    def declared(self, value: Value, graph_id: int = 0) -> str | None:
        """Returns the shape of a model's input or output that has free dimensions, as seen from that graph."""
        return self._declared.get(value.name) if 0 in (graph_id, value.graph) else None

    def computed(self, value: Value) -> str:
        """Returns the shape, marked if other input sizes could change it."""
        has_sizes = any(isinstance(size, int) for size in value.shape or ())
        may_change = self._is_sized and has_sizes and value.static != "always"
        return format_shape(value.shape) + (MARK if may_change else "")
