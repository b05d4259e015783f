"""Measure the ranges of a model's values."""

from collections.abc import Collection

import numpy as np
from onnx import NodeProto, ValueInfoProto, helper

from onnxray.modelfile.editing import set_nodes
from onnxray.running.inputs.trials import Trial
from onnxray.running.session.staging import StagedModel

Ranges = dict[str, tuple[float, float]]  # By a value's name. An empty value has none.
_REDUCTIONS = ("ReduceMin", "ReduceMax")


def measure_ranges(model: StagedModel, names: Collection[str], trials: list[Trial]) -> Ranges:
    """Returns the least and greatest element of these float32 values of the main graph, over all trials.

    They are measured in the runtime's own process.
    """
    if not names:
        return {}
    proto = model.editable()
    graph = proto.graph

    def probes(values: list[str]) -> list[NodeProto]:
        return [
            helper.make_node(op_type, [name], [f"{name}/onnxray_{op_type}"], keepdims=0)
            for name in values
            if name in names
            for op_type in _REDUCTIONS
        ]

    # Each probe follows its value at once, so that the runtime need not keep the value.
    nodes = probes([port.name for port in graph.input])
    for node in graph.node:
        nodes += [node, *probes(list(node.output))]
    set_nodes(graph, nodes)
    graph.output.extend(ValueInfoProto(name=f"{name}/onnxray_{op}") for name in names for op in _REDUCTIONS)
    ranges: Ranges = {}
    with model.load_edited(proto) as session:
        for trial in trials:
            outputs = session.run(trial.feed)
            for name in names:
                low, high = (float(np.asarray(outputs[f"{name}/onnxray_{op}"])) for op in _REDUCTIONS)
                if low <= high:
                    known_low, known_high = ranges.get(name, (low, high))
                    ranges[name] = min(low, known_low), max(high, known_high)
    return ranges
