"""The multiply-accumulates of one real inference."""

from onnx import AttributeProto

from onnxray.analysis import analyze_files
from onnxray.analysis.operators.costs import COST_RULES, has_uncounted_work
from onnxray.analysis.operators.known import BROKEN_NODE_ERRORS, Call, InvalidNodeError, tensor
from onnxray.analysis.reading.source import Attribute
from onnxray.report.graph import Node
from onnxray.report.input_sizes import InputSizes
from onnxray.running.inputs.trials import Trial
from onnxray.running.measuring.latency import thread_count
from onnxray.running.runtimes.base import LoadOptions, NodeEvent
from onnxray.running.staging import StagedModel

_SECONDS_TO_TRACE_A_NODE = 1e-3  # Generous: a trace cannot be interrupted.


def count_macs(model: StagedModel, trial: Trial) -> int | None:
    """Counts from the graph where sizes settle it, and from the shapes of a real inference where data does."""
    report = model.report
    summary = report.summary
    nodes = [*report.nodes, *report.function_nodes]
    has_other_sizes = summary.dims != trial.sizes.dims or any(port.shape is None for port in summary.inputs)
    if has_other_sizes or summary.values or trial.flags:
        if len(nodes) * _SECONDS_TO_TRACE_A_NODE > model.process.seconds_left() / 2:
            return None
        is_settled_by_data = any(gap.reason == "data_dependent" for gap in report.structure.shapes.gaps)
        if summary.macs_complete or trial.flags or not is_settled_by_data:
            model.folder.mkdir(exist_ok=True)
            graph = model.folder / "onnxray-graph.onnx"
            graph.write_bytes(model.skeleton.encoded)
            sizes = InputSizes(shapes=trial.sizes.shapes, values=dict(trial.flags))
            summary = analyze_files(graph, {}, sizes).report.summary
    if summary.macs_complete:
        return summary.macs

    if any(has_uncounted_work(node.domain, node.op_type) and not _has_rule(node) for node in nodes):
        return None
    with model.load(LoadOptions(thread_count(), optimise=False, profile=True)) as session:
        session.run(trial.feed)
        return _count_events(model, session.end_profile())


def _count_events(model: StagedModel, events: list[NodeEvent]) -> int | None:
    costly_operators = {op_type for _, op_type in COST_RULES}
    total, seen = 0, set()
    for event in events:
        if event.op_type not in costly_operators:
            continue
        node = model.names.find(event.name)
        macs = _by_rule(node, event) if node and node.op_type == event.op_type and _has_rule(node) else None
        if node is None or macs is None:
            return None
        total += macs
        seen.add(node.id)
    main_nodes = (node for node in model.report.nodes if node.graph == 0 and not node.dead)
    is_complete = bool(events) and all(node.id in seen for node in main_nodes if _has_rule(node))
    return total if is_complete and total < 2**63 else None


def _has_rule(node: Node) -> bool:
    return (node.domain, node.op_type) in COST_RULES


def _by_rule(node: Node, event: NodeEvent) -> int | None:
    present = [value for value in node.inputs if value.name]
    if len(present) != len(event.input_shapes) or not event.output_shapes:
        return None
    shapes = iter(event.input_shapes)
    inputs = [tensor(value.dtype, next(shapes)) if value.name else None for value in node.inputs]
    attributes = [Attribute(name, AttributeProto(), value, None) for name, value in node.attributes.items()]
    used = [bool(value.name) for value in node.outputs]
    call = Call(node.op_type, node.domain, {node.domain: node.opset or 1}, None, attributes, inputs, used)
    try:
        return COST_RULES[node.domain, node.op_type](call, tensor(None, event.output_shapes[0]))
    except (InvalidNodeError, *BROKEN_NODE_ERRORS):
        return None
