"""How many of a tensor's axes change with the model's free dimensions."""

from collections.abc import Sequence

from onnxray.analysis.tracing.trace import release
from onnxray.analysis.tracing.tracer import Tracer
from onnxray.report import ModelError
from onnxray.report.graph import Node


def count_free_axes(tracer: Tracer, nodes: Sequence[Node]) -> dict[int, int]:
    """Returns by node id how many axes of the first input are free, for the nodes where that is more than one.

    The model is traced again at larger sizes, up to the last of these nodes. An axis that changes is surely free,
    but a free one may happen to stay, so a count is never too high. Only nodes of the main graph are counted.
    """
    sizes = tracer.binding.independent_dims
    free = [
        node for node in nodes if node.graph == 0 and node.inputs and node.inputs[0].static == "when_fixed"
    ]
    if len(sizes) < 2 or not free:
        return {}
    larger = tracer.at(tracer.binding.resized({name: max(1, 2 * size) for name, size in sizes.items()}))
    try:
        steps, _ = larger.run_until_failure(max(node.id for node in free))
    except ModelError:  # Loops can take more rounds at these sizes, and pass the limit on nodes.
        return {}
    release(steps)
    counts = {}
    for node in free:
        if node.id < len(steps) and steps[node.id].node.id == node.id:
            count = _changed_axes(node.inputs[0].shape, steps[node.id].node.inputs[0].shape)
            if count > 1:
                counts[node.id] = count
    return counts


def _changed_axes(before: Sequence[object] | None, after: Sequence[object] | None) -> int:
    if before is None or after is None or len(before) != len(after):
        return 0
    return sum(None not in (old, new) and old != new for old, new in zip(before, after, strict=True))
