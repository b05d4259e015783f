"""The stages of an analysis, in order."""

import ctypes
import sys
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx

from onnxray import __version__
from onnxray.analysis.facts import Facts
from onnxray.analysis.figures.cost import count_macs
from onnxray.analysis.figures.memory import measure_memory
from onnxray.analysis.figures.modules import assign_modules
from onnxray.analysis.figures.size import find_savings, measure_size
from onnxray.analysis.figures.structure import (
    at_sizes,
    attribute_defaults,
    describe_structure,
    input_names,
    summarise,
)
from onnxray.analysis.figures.usage import attribute_weights, mark_dead_nodes
from onnxray.analysis.findings import find_problems
from onnxray.analysis.limits import Limits
from onnxray.analysis.onnx_checker import first_objection
from onnxray.analysis.operators.schemas import revisions
from onnxray.analysis.reading.dtypes import Array
from onnxray.analysis.reading.reader import open_model
from onnxray.analysis.tracing.binding import Binding, bind_inputs
from onnxray.analysis.tracing.memo import Memo
from onnxray.analysis.tracing.pinning import Pin, find_pins
from onnxray.analysis.tracing.trace import Trace, release
from onnxray.analysis.tracing.tracer import Tracer
from onnxray.analysis.tracing.working_sizes import find_working_sizes
from onnxray.analysis.uses.schema_facts import revision_facts
from onnxray.analysis.uses.table import describe_operators
from onnxray.analysis.weights import find_duplicates, listed_sample, scan_weights
from onnxray.garbage import without_garbage_collection
from onnxray.modelfile.skeleton import Skeleton, read_skeleton
from onnxray.report import FORMAT_VERSION, Report
from onnxray.report.compatibility import OperatorUses
from onnxray.report.input_sizes import InputSizes
from onnxray.targets import builtin_targets, check_targets
from onnxray.targets.catalog import operator_table

# Only glibc has it. It would keep what protobuf and onnx.checker free, which Python's own objects cannot reuse.
_MALLOC_TRIM = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None
_LEAST_GRAPH_BYTES = 1 << 20


def return_freed_memory(graph_bytes: int) -> None:
    """Do so after work on a graph of this size, unless it is too small to matter."""
    if _MALLOC_TRIM and graph_bytes >= _LEAST_GRAPH_BYTES:
        _MALLOC_TRIM(0)


@dataclass(frozen=True)
class Analysis:
    report: Report
    graph: bytes  # The model without its large weights.


@without_garbage_collection()
def run_analysis(
    path: Path,
    skeleton: Skeleton,
    data: Mapping[str, Path],
    given: InputSizes,
    limits: Limits,
) -> Analysis:
    analysis, samples = _describe_model(path, skeleton, data, given, limits)
    # The rest needs only the report, so it waits until the parsed model and the trace are freed.
    return_freed_memory(len(analysis.graph))
    report = analysis.report
    for tensor, sample in zip(report.tensors, samples, strict=True):
        if sample is not None:
            tensor.sample = listed_sample(sample)
    report.compatibility = check_targets(report, builtin_targets().values())
    return analysis


def _describe_model(
    path: Path, skeleton: Skeleton, data: Mapping[str, Path], given: InputSizes, limits: Limits
) -> tuple[Analysis, list[Array | None]]:
    """Return the analysis without its targets and samples, and each tensor's sample."""
    with open_model(path, skeleton, data, limits.max_depth) as (
        model,
        reader,
        payloads,
        file_sizes,
        unreferenced,
    ):
        graph = model.proto.SerializeToString()
        binding = bind_inputs(model.inputs, given.dims, given.shapes, given.values, model.item_dims)
        # The checker needs several times the graph's size, so it runs before the trace takes its share.
        objection = first_objection(model, graph)
        return_freed_memory(len(graph))
        scan_weights(model.tensors, payloads)
        duplicates = find_duplicates(model.tensors, payloads)
        binding, trace, pins, operator_uses = _trace(
            Tracer(model, binding, Memo(payloads), reader, limits.max_nodes)
        )

    attribute_weights(trace, model.tensors)
    assign_modules(trace, model.tensors)
    macs, memory = count_macs(trace), measure_memory(trace)
    nodes = [step.node for step in trace.steps[: trace.listed]]
    tensors = [stored.record for stored in model.tensors]
    structure = describe_structure(model, trace, nodes, tensors, memory.peak)
    size = measure_size(skeleton, model, nodes, structure.modules, file_sizes, unreferenced)
    facts = Facts(
        skeleton=skeleton,
        model=model,
        binding=binding,
        trace=trace,
        tensors=tensors,
        structure=structure,
        size=size,
        pins=pins,
        duplicates=duplicates,
        unreferenced=unreferenced,
        checker_objection=objection,
    )
    size.savings = find_savings(facts)
    report = Report(
        format_version=FORMAT_VERSION,
        analyser_version=__version__,
        summary=at_sizes(summarise(model, pins, structure, size.file_bytes), binding, trace, macs, memory),
        structure=structure,
        size=size,
        findings=find_problems(facts),
        nodes=nodes,
        function_nodes=[step.node for step in trace.steps[trace.listed :]],
        graphs=[traced.record for traced in trace.graphs],
        tensors=tensors,
        attribute_defaults=attribute_defaults(facts),
        input_names=input_names(facts),
        operator_uses=operator_uses,
        compatibility=[],
    )
    release(trace.steps)
    return Analysis(report, graph), [stored.sample for stored in model.tensors]


def _trace(tracer: Tracer) -> tuple[Binding, Trace, list[Pin], OperatorUses]:
    """Trace the model, again if the assumed sizes turn out not to work, and describe its operators."""
    trace = tracer.run()
    pins = find_pins(tracer, trace)
    binding = tracer.binding.with_pins({pin.dim: pin.size for pin in pins})
    if binding.dims != tracer.binding.dims:
        release(trace.steps)
        tracer = tracer.at(binding)
        trace = tracer.run()
    if sizes := find_working_sizes(tracer, trace):
        release(trace.steps)
        binding = binding.assuming(sizes)
        tracer = tracer.at(binding)
        trace = tracer.run()
    mark_dead_nodes(trace)
    return binding, trace, pins, describe_operators(tracer, trace)


# What a process does once before it forks, so that no child does it again for each model.


# Passes through most of the code: a free dimension, shape arithmetic, and nodes that some targets refuse.
_SMALL_MODEL = """<ir_version: 10, opset_import: ["" : 18]>
g (float[n, 8, 4, 4] x) => (float[n, 128] y) <int64[1] rest = {-1}, float low = {0}, float high = {6}> {
    ["/block.0/conv/Conv"] convolved = Conv<pads = [1, 1, 1, 1]>(x, kernel)
    ["/block.0/act/Clip"] clipped = Clip(convolved, low, high)
    ["/block.1/Erf"] curved = Erf(clipped)
    ["/block.1/Add"] summed = Add(curved, x)
    batch = Shape<end = 1>(x)
    flat_shape = Concat<axis = 0>(batch, rest)
    flat = Reshape(summed, flat_shape)
    y = Softmax(flat)
}"""
_WARMING_ROUNDS = 10  # Python 3.11 specialises a function's bytecode only after eight calls.


def warm_up() -> None:
    """Load now what an analysis would load on first use, so that forked processes inherit it."""
    from onnx.reference.ops import load_op

    load_op("", "Add", 13)
    for operator in operator_table():
        domain, _, op_type = operator.partition("::")
        for schema in revisions(domain, op_type):
            revision_facts(schema)
    model = onnx.parser.parse_model(_SMALL_MODEL)
    kernel = np.random.default_rng(0).standard_normal((8, 8, 3, 3), np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(kernel, "kernel"))
    with tempfile.TemporaryDirectory(prefix="onnxray-") as folder:
        path = Path(folder, "model.onnx")
        path.write_bytes(model.SerializeToString())
        for _ in range(_WARMING_ROUNDS):
            run_analysis(path, read_skeleton(path), {}, InputSizes(), Limits())
