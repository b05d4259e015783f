"""Which nodes matter to the outputs, and which nodes use and own each stored tensor."""

from collections.abc import Sequence
from operator import attrgetter

from onnxray.analysis.operators.roles import PREPARING
from onnxray.analysis.reading.attributes import bounded
from onnxray.analysis.reading.payloads import Stored
from onnxray.analysis.tracing.trace import Step, Trace

_PRODUCER_OF = attrgetter("producer")


def mark_dead_nodes(trace: Trace) -> None:
    live = [False] * len(trace.steps)
    pending = [value.producer for value in trace.graphs[0].record.outputs]
    while pending:
        node_id = pending.pop()
        if node_id is not None and not live[node_id]:
            live[node_id] = True
            step = trace.steps[node_id]
            pending += map(_PRODUCER_OF, step.node.inputs)
            for graph in step.graphs:
                pending += map(_PRODUCER_OF, trace.graphs[graph].record.outputs)
    for step, is_live in zip(trace.steps, live, strict=True):
        step.node.dead = not is_live


def attribute_weights(trace: Trace, tensors: Sequence[Stored]) -> None:
    first_reader: dict[int, Step] = {}
    for step in trace.steps:
        node = step.node
        for value in node.inputs:
            if value.tensor is not None:
                users = tensors[value.tensor].record.users
                if not users or users[-1] != node.id:
                    users.append(node.id)
            elif value.constant == "always" and value.producer is not None:
                first_reader.setdefault(value.producer, step)
        if node.op_type in ("MatMulNBits", "MatMulBnb4"):
            _count_packed_parameters(step, tensors)

    for stored in tensors:
        record = stored.record
        if not record.users:
            continue
        owner = trace.steps[record.users[0]]
        if len(record.users) > 1:
            readers = [trace.steps[user] for user in record.users]
            owner = min(
                readers, key=lambda step: (step.node.dead, step.node.op_type in ("Identity", "Shape"))
            )
        while owner.node.op_type in PREPARING and owner.node.id in first_reader:
            owner = first_reader[owner.node.id]
        node = trace.listed_step(owner).node
        record.owner = node.id
        node.weight_bytes = bounded(node.weight_bytes + record.bytes)


def _count_packed_parameters(step: Step, tensors: Sequence[Stored]) -> None:
    node = step.node
    depth, width = node.attributes.get("K"), node.attributes.get("N")
    packed = node.inputs[1].tensor if len(node.inputs) > 1 else None
    if packed is not None and isinstance(depth, int) and isinstance(width, int) and min(depth, width) > 0:
        tensors[packed].record.parameters = bounded(depth * width)
