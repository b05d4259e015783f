"""The constants that ONNX Runtime leaves unfolded behind a DequantizeLinear, and the shapes that this hides."""

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from onnx import TypeProto

from onnxray.analysis.operators.inference import is_shaping_input
from onnxray.analysis.tracing.trace import Step, Trace
from onnxray.analysis.uses.loaded_shapes import LoadedShape, loaded_shapes, with_declared


class Unfolded(NamedTuple):
    node_id: int
    positions: tuple[int, ...]  # Of the inputs that are constant, but not to ONNX Runtime.
    is_unsized: bool  # It does not know the shape of an input or an output, although that is fixed.


def behind_dequantizers(trace: Trace, folded: Collection[int]) -> Iterator[Unfolded]:
    """`folded` has the ids of the DequantizeLinear nodes that it does fold."""
    unfolded: set[int | None] = set()
    hidden: dict[str, LoadedShape] = {}
    for step in trace.steps:
        node = step.node
        positions = tuple([at for at, value in enumerate(node.inputs) if value.producer in unfolded])
        is_unsized = bool(hidden) and any(value.name in hidden for value in node.inputs)
        if is_unsized or (positions and is_shaping_input(node.op_type, positions[-1])):
            found = _hidden_shapes(step, trace.graphs[node.graph].source.declared, hidden, positions)
            hidden |= found
            is_unsized = is_unsized or bool(found)
        if node.op_type in ("Shape", "Size") and not is_unsized:
            continue
        if positions or is_unsized:
            yield Unfolded(node.id, positions, is_unsized)
        elif node.op_type != "DequantizeLinear" or node.id in folded:
            continue
        if node.outputs and node.outputs[0].constant != "never":
            unfolded.add(node.id)


def _hidden_shapes(
    step: Step, declared: dict[str, TypeProto], hidden: dict[str, LoadedShape], unfolded: Sequence[int]
) -> dict[str, LoadedShape]:
    """Returns what is known of those of the node's outputs whose fixed shapes cannot be inferred."""
    inputs = step.node.inputs
    given = [hidden.get(value.name) for value in inputs]
    folded = [
        value.constant == "always" and at not in unfolded and not given[at] for at, value in enumerate(inputs)
    ]
    found = {}
    for value, inferred in zip(step.node.outputs, loaded_shapes(step, given, folded), strict=True):
        shape = with_declared(inferred, declared.get(value.name))
        if value.static == "always" and value.shape is not None and shape != tuple(value.shape):
            found[value.name] = (None,) * len(value.shape) if shape is None else shape
    return found
