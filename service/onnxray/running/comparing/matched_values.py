"""Pair the float values of two models' main graphs.

Quantization replaces the very nodes that matter, and fusing or renaming moves what a name stands for. So a
value of the head gets several candidates in the base, and the data decides between them.
"""

from collections import defaultdict

from onnxray.report import Report
from onnxray.report.dtypes import FLOAT_TYPES
from onnxray.report.graph import Node, Value
from onnxray.running.comparing.matched_nodes import is_own_name, match_main_nodes
from onnxray.running.comparing.ports import pair_across_precision
from onnxray.running.comparing.quantized import output_quantization
from onnxray.running.dataflow import Dataflow

_MOST_CANDIDATES = 4
_LONGEST_FUSED_CHAIN = 3
_COMMUTATIVE = {"Add", "Mul", "Sum", "Max", "Min"}


def match_values(base: Report, head: Report) -> dict[str, list[str]]:
    """Returns, in the head's execution order, each value's candidates in the base, the likeliest first."""
    matched = {head_id: base.node(base_id) for head_id, base_id in match_main_nodes(base, head).items()}
    base_values, head_values = _computed_values(base, False), _computed_values(head, True)
    base_flow, matched_in_base = Dataflow(base), {node.id for node in matched.values()}
    as_output: dict[str, list[str]] = defaultdict(list)
    as_input: dict[str, list[str]] = defaultdict(list)
    for head_id, base_node in matched.items():
        node = head.node(head_id)
        for new, old in zip(node.outputs, base_node.outputs, strict=False):
            as_output[new.name] += [old.name, *_fused_into(base_flow, old, matched_in_base)]
        # A quantized operator has scales between its operands.
        inputs = node.inputs if node.op_type == base_node.op_type else node.inputs[:1]
        for new, old in zip(inputs, base_node.inputs, strict=False):
            others = base_node.inputs if node.op_type in _COMMUTATIVE else []
            as_input[new.name] += [old.name, *(other.name for other in others)]
            if source := _before_dynamic_quantization(head, new):
                as_input[source.name].append(old.name)
    for base_name, head_name in pair_across_precision(base.summary.outputs, head.summary.outputs).items():
        as_input[head_name].insert(0, base_name)

    candidates = {}
    for name in head_values:
        found = dict.fromkeys([*as_output[name][:1], *as_input[name], *as_output[name][1:]])
        if name in base_values and is_own_name(name):
            found[name] = None
        if usable := [each for each in found if each in base_values]:
            candidates[name] = usable[:_MOST_CANDIDATES]
    return candidates


def _computed_values(report: Report, with_quantized: bool) -> dict[str, Value]:
    nodes = (report.node(node_id) for node_id in report.graphs[0].nodes)
    return {
        value.name: value
        for node in nodes
        if not node.dead
        for value in node.outputs
        if value.name and value.constant != "always"
        if value.dtype in FLOAT_TYPES or (with_quantized and output_quantization(node))
    }


def _before_dynamic_quantization(report: Report, value: Value) -> Value | None:
    """Returns the float value that this one is the dynamically quantized form of, if it is one."""
    producer = None if value.producer is None else report.node(value.producer)
    if producer and producer.op_type == "DynamicQuantizeLinear" and value.slot == 0 and producer.inputs:
        return producer.inputs[0]
    return None


def _fused_into(flow: Dataflow, value: Value, matched: set[int]) -> list[str]:
    """Returns the outputs of the unmatched nodes that alone follow a value, such as a BatchNormalization."""
    names = []
    for _ in range(_LONGEST_FUSED_CHAIN):
        readers: list[Node] = [node for node, _ in flow.readers(value)]
        if len(readers) != 1 or readers[0].id in matched or not readers[0].outputs:
            break
        value = readers[0].outputs[0]
        names.append(value.name)
    return names
