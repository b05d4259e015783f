"""Pair the inputs, or the outputs, of two models."""

from onnxray.compare import pair_ports
from onnxray.report.dtypes import FLOAT_TYPES
from onnxray.report.graph import Port


def pair_across_precision(base: list[Port], head: list[Port]) -> dict[str, str]:
    """Maps base names to head names as a diff does, though a port may also have changed its float type."""
    return pair_ports(_in_float32(base), _in_float32(head))


def _in_float32(ports: list[Port]) -> list[Port]:
    return [Port(port.name, "float32", port.shape) if port.dtype in FLOAT_TYPES else port for port in ports]
