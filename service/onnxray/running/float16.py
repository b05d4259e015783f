"""Run a float16 model as float16 hardware computes it.

ONNX Runtime's CPU computes most float16 nodes in float32 and drops the casts between them, even with its
optimisations off. That hides overflow, underflow and cancellation. So answers come from a copy in which every
float16 value is really stored before it is read. Within one node the sums stay in float32, as on a GPU.
"""

from collections.abc import Collection

from onnx import FunctionProto, GraphProto, ModelProto, NodeProto, helper

from onnxray.modelfile.editing import all_graphs, import_default_domain
from onnxray.report import Report
from onnxray.running.runtimes.base import LoadOptions
from onnxray.running.session.client import RemoteSession
from onnxray.running.session.staging import StagedModel

_DEFAULT_DOMAINS = ("", "ai.onnx")


def computes_in_float16(report: Report) -> bool:
    return any(
        value.dtype == "float16" and value.constant == "never"
        for node in (*report.nodes, *report.function_nodes)
        for value in node.outputs
    )


def needs_rounding(model: StagedModel) -> bool:
    """Returns whether its own file would hide float16's faults. Another runtime's answers are taken as they are."""
    return model.process.is_reference and computes_in_float16(model.report)


def load_rounded(model: StagedModel, threads: int = 1) -> RemoteSession:
    """Loads the copy that rounds. Its latency and memory mean nothing. Raises RuntimeFailure."""
    proto = model.editable()
    round_float16(proto, model.report)
    return model.load_edited(proto, LoadOptions(threads, optimise=False))


def round_float16(proto: ModelProto, report: Report, trapped: Collection[str] = ()) -> None:
    """Edits the model to round each float16 value, in subgraphs and functions too. Load it unoptimised.

    A `trapped` value becomes NaN where it overflows upwards, which no later division can hide.
    """
    # The edit changes nothing for another type of tensor, so names that repeat between graphs do no harm.
    names = {
        value.name
        for node in (*report.nodes, *report.function_nodes)
        for value in node.outputs
        if value.name and value.dtype == "float16" and node.op_type != "Constant"
    }
    import_default_domain(proto)
    # The innermost graphs come first, since setting a graph's nodes copies those that they hold.
    for graph in reversed(list(all_graphs(proto))):
        _round_in(graph, names, trapped)
    for function in proto.functions:
        _round_in(function, names, trapped)
        if not any(opset.domain in _DEFAULT_DOMAINS for opset in function.opset_import):
            function.opset_import.extend(
                each for each in proto.opset_import if each.domain in _DEFAULT_DOMAINS
            )


def _round_in(graph: GraphProto | FunctionProto, names: set[str], trapped: Collection[str]) -> None:
    nodes: list[NodeProto] = []
    for node in graph.node:
        nodes.append(node)
        for slot, name in enumerate(node.output):
            if name in names:
                node.output[slot] = f"{name}/onnxray_unrounded"
                nodes += _rounding(node.output[slot], name, name in trapped)
    copies = GraphProto(node=nodes)
    del graph.node[:]
    graph.node.extend(copies.node)


def _rounding(source: str, name: str, is_trapped: bool) -> list[NodeProto]:
    stored, rounded, high, gap = (f"{name}/onnxray_{each}" for each in ("stored", "rounded", "high", "gap"))
    # Identity has a float16 kernel. The runtime would widen one that stands alone, but not two.
    steps = [("Identity", [source], stored), ("Identity", [stored], rounded if is_trapped else name)]
    if is_trapped:
        steps += [("Relu", [rounded], high), ("Sub", [high, high], gap), ("Add", [rounded, gap], name)]
    return [helper.make_node(op_type, inputs, [output]) for op_type, inputs, output in steps]
