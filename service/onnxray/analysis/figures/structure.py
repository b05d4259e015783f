"""Gather a report's `structure` and its `summary`."""

from collections import Counter
from collections.abc import Sequence

from msgspec.structs import replace

from onnxray.analysis.decoders import bytes_per_token, find_decoder
from onnxray.analysis.facts import Facts
from onnxray.analysis.figures.cost import Total
from onnxray.analysis.figures.estimators import find_estimators
from onnxray.analysis.figures.memory import Memory
from onnxray.analysis.figures.modules import module_tree, repeated_blocks
from onnxray.analysis.figures.quantization import describe_quantization
from onnxray.analysis.reading.attributes import bounded
from onnxray.analysis.reading.source import SourceModel
from onnxray.analysis.tracing.binding import Binding
from onnxray.analysis.tracing.pinning import Pin
from onnxray.analysis.tracing.trace import Trace
from onnxray.analysis.uses.schema_facts import SchemaFacts, schema_facts
from onnxray.report.base import DEFAULT_DOMAIN, Json
from onnxray.report.graph import Node, StoredTensor
from onnxray.report.structure import (
    Function,
    Metadata,
    OperatorCount,
    PeakMemory,
    ShapeCoverage,
    ShapeGap,
    Structure,
    Subgraph,
    Summary,
)
from onnxray.text.cleaning import clean_text

_LISTED_GAPS = 100


def describe_structure(
    model: SourceModel, trace: Trace, nodes: list[Node], tensors: Sequence[StoredTensor], peak: PeakMemory
) -> Structure:
    estimators = find_estimators(trace)
    modules = module_tree(nodes, tensors, estimators)
    return Structure(
        metadata=_metadata(model),
        operators=_operators(nodes),
        modules=modules,
        repeated_blocks=repeated_blocks(modules, nodes),
        subgraphs=_subgraphs(trace),
        functions=_functions(model, trace),
        quantization=describe_quantization(trace, tensors),
        peak_memory=peak,
        shapes=_coverage(trace),
        estimators=estimators,
    )


def _metadata(model: SourceModel) -> Metadata:
    proto = model.proto
    return Metadata(
        ir_version=proto.ir_version if proto.HasField("ir_version") else None,
        opsets=model.opsets,
        producer_name=clean_text(proto.producer_name) or None,
        producer_version=clean_text(proto.producer_version) or None,
        domain=clean_text(proto.domain) or None,
        model_version=proto.model_version if proto.HasField("model_version") else None,
        doc_string=clean_text(proto.doc_string or proto.graph.doc_string) or None,
        graph_name=model.graph.name or None,
        properties={clean_text(entry.key): clean_text(entry.value) for entry in proto.metadata_props},
    )


def _operators(nodes: Sequence[Node]) -> list[OperatorCount]:
    counts: dict[tuple[str, str], OperatorCount] = {}
    for node in nodes:
        count = counts.get((node.op_type, node.domain))
        if count is None:
            count = counts[node.op_type, node.domain] = OperatorCount(
                node.op_type, node.domain, 0, 0, True, 0
            )
        count.count += 1
        count.macs += node.macs or 0
        count.macs_complete &= node.macs_complete
        count.weight_bytes += node.weight_bytes
    for count in counts.values():
        count.macs, count.weight_bytes = bounded(count.macs), bounded(count.weight_bytes)
    return sorted(counts.values(), key=lambda count: (-count.count, count.op_type))


def _subgraphs(trace: Trace) -> list[Subgraph]:
    depths = {0: 0}
    subgraphs = []
    for graph in (traced.record for traced in trace.graphs):
        if graph.kind == "subgraph" and graph.parent is not None and graph.parent < trace.listed:
            holder = trace.steps[graph.parent].node
            depth = depths[graph.id] = depths[holder.graph] + 1
            attribute = graph.attribute or ""
            subgraphs.append(
                Subgraph(graph.id, graph.name, holder.id, holder.op_type, attribute, depth, len(graph.nodes))
            )
    return subgraphs


def _functions(model: SourceModel, trace: Trace) -> list[Function]:
    calls = Counter(id(graph.source) for graph in trace.graphs)
    return [
        Function(name, domain, len(function.body.nodes), calls[id(function.body)], clean_text(overload))
        for (domain, name, overload), function in model.functions.items()
    ]


def _coverage(trace: Trace) -> ShapeCoverage:
    outputs = Counter(
        [edge.known for step in trace.steps[: trace.listed] for edge in step.outputs if edge.value.name]
    )
    gaps = [
        ShapeGap(step.node.id, step.node.name, step.node.op_type, step.gap.reason, step.gap.detail)
        for step in trace.steps
        if step.gap and not all(edge.known.complete for edge in step.outputs)
    ]
    known = sum(count for each, count in outputs.items() if each.complete)
    return ShapeCoverage(known, outputs.total(), gaps[:_LISTED_GAPS])


# What ONNX's schemas say of the operators in a model, kept in the report for readers that have no onnx.


def attribute_defaults(facts: Facts) -> dict[str, dict[str, Json]]:
    return {name: dict(schema.defaults) for name, schema in _schemas(facts).items() if schema.defaults}


def input_names(facts: Facts) -> dict[str, list[str]]:
    return {name: list(schema.input_names) for name, schema in _schemas(facts).items()}


def _schemas(facts: Facts) -> dict[str, SchemaFacts]:
    return {
        f"{domain}::{op_type}": schema_facts(domain, op_type, steps[0].node.opset)
        for (domain, op_type), steps in facts.steps_by_operator.items()
        if steps[0].schema
    }


def summarise(model: SourceModel, pins: list[Pin], structure: Structure, file_bytes: int) -> Summary:
    """Return the figures that hold at any input size. `at_sizes` fills in the others."""
    metadata, totals = structure.metadata, structure.modules
    forests = [estimator.trees for estimator in structure.estimators if estimator.trees]
    return Summary(
        file_bytes=file_bytes,
        ir_version=metadata.ir_version,
        opset=model.opsets.get(DEFAULT_DOMAIN),
        producer=" ".join(filter(None, (metadata.producer_name, metadata.producer_version))) or None,
        inputs=model.inputs,
        outputs=model.outputs,
        node_count=totals.node_count,
        parameter_count=totals.parameter_count,
        weight_bytes=totals.weight_bytes,
        macs=None,
        macs_complete=False,
        peak_activation_bytes=None,
        peak_activation_complete=False,
        dims={},
        assumed_dims=[],
        pinned_dims={pin.dim: pin.size for pin in pins},
        attribute_parameter_count=bounded(sum(estimator.parameters for estimator in structure.estimators)),
        tree_count=sum(trees.count for trees in forests) if forests else None,
        tree_node_count=sum(trees.nodes for trees in forests) if forests else None,
    )


def at_sizes(summary: Summary, binding: Binding, trace: Trace, macs: Total, memory: Memory) -> Summary:
    """Return the summary with the figures of this trace."""
    assumed = binding.assumed_or_resting_on_assumed()
    decoder = find_decoder(summary.inputs, summary.outputs)
    return replace(
        summary,
        macs=macs.reported,
        macs_complete=macs.complete,
        peak_activation_bytes=memory.peak.bytes,
        peak_activation_complete=memory.peak.complete,
        working_memory_bytes=memory.working_bytes,
        working_memory_complete=memory.peak.complete,
        kv_cache_bytes_per_token=bytes_per_token(decoder, trace.graphs[0].record, assumed),
        dims=binding.dims,
        assumed_dims=assumed,
        implied_dims=[name for name in binding.implied if name not in assumed],
        values=binding.values,
    )
