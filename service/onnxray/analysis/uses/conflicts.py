"""The shape conflict that ONNX Runtime finds as it loads a model."""

from onnxray.analysis.operators.known import ALWAYS, InvalidNodeError, Known, from_type
from onnxray.analysis.operators.shapes.standard import infer_standard
from onnxray.analysis.tracing.trace import Step, TracedGraph

# The operators whose shape conflicts every release refuses. Older ones load a Gemm of unequal widths, for one.
_ALWAYS_CHECKED = frozenset(
    {"Add", "Sub", "Mul", "Div", "Pow", "Sum", "Max", "Min", "Where", "Equal", "Less", "Greater", "And", "Or"}
    | {"MatMul", "Concat", "Expand", "Flatten", "Softmax", "Squeeze", "Transpose", "ReduceMean"}
)


def first_shape_conflict(graph: TracedGraph) -> tuple[int, str] | None:
    """Returns the id of the first node that is refused whatever sizes the free dimensions take, and why.

    ONNX Runtime finds it as it loads. It knows less than the trace does: only what ONNX's own inference makes of
    the declared inputs.
    """
    invalid = [index for index, step in enumerate(graph.steps) if step.gap and step.is_invalid]
    if not invalid:
        return None
    known = {port.name: from_type(port.type) for port in graph.source.inputs}
    for step in graph.steps[: invalid[0] + 1]:
        try:
            outputs = _inferred(step, known)
        except InvalidNodeError as error:
            # `bind_types` judges types.
            is_about_shapes = "unsupported type" not in str(error)
            is_certain = step.is_invalid and is_about_shapes and step.node.op_type in _ALWAYS_CHECKED
            return (step.node.id, str(error)) if is_certain else None
        for name, output in zip(step.source.outputs, outputs, strict=False):
            declared = graph.source.declared.get(name)
            # Where a declared shape says otherwise, the runtime trusts neither.
            is_disputed = declared is not None and _disagree(from_type(declared), output)
            known[name] = Known(output.dtype) if is_disputed else output
    return None


def _inferred(step: Step, known: dict[str, Known]) -> list[Known]:
    if step.schema is None or step.graphs:
        return []
    call = step.call()
    call.inputs = [
        traced if traced is None or traced.constant == ALWAYS else known.get(name, Known(traced.dtype))
        for name, traced in zip(step.source.inputs, call.inputs, strict=False)
    ]
    return infer_standard(call, step.schema)


def _disagree(declared: Known, inferred: Known) -> bool:
    if declared.shape is None or inferred.shape is None:
        return False
    if len(declared.shape) != len(inferred.shape):
        return True
    pairs = zip(declared.shape, inferred.shape, strict=True)
    return any(first != second and None not in (first, second) for first, second in pairs)
