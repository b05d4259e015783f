"""What a node's surroundings mean to a target: whether it vanishes, is fused, or belongs to a QDQ group."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from operator import attrgetter
from typing import Any, Literal, NamedTuple

from onnx import TypeProto

from onnxray.analysis.operators.known import FIXITY_NAMES, from_type
from onnxray.analysis.tracing.trace import Step, Trace, TracedGraph
from onnxray.analysis.tracing.tracer import Tracer
from onnxray.analysis.uses.conflicts import first_shape_conflict
from onnxray.analysis.uses.crossings import (
    has_inner_float64,
    int64_ports,
    noise_without_data,
    truncations,
    with_copies,
)
from onnxray.analysis.uses.dequantized import behind_dequantizers
from onnxray.analysis.uses.elements import fill
from onnxray.analysis.uses.free_axes import count_free_axes
from onnxray.analysis.uses.idle import MAYBE_IDLE, passed_on
from onnxray.analysis.uses.padding import absorbs_padding
from onnxray.analysis.uses.patterns import Patterns
from onnxray.analysis.uses.products import Readers, has_bias, kept_for_attention
from onnxray.analysis.uses.qdq import (
    DEQUANTIZE,
    QUANTIZE,
    QdqGroups,
    Quantization,
    is_folded_with_its_reader,
    quantization,
)
from onnxray.analysis.uses.reshapes import StoredShapes
from onnxray.analysis.uses.rounding import rounds_unusually
from onnxray.analysis.uses.transposes import Transposes
from onnxray.report.base import DEFAULT_DOMAIN
from onnxray.report.compatibility import (
    COUNTING_FREE_AXES,
    FUSABLE_OPERATORS,
    NOISE_LIKE,
    NOTING_VALUE_INFO,
    RECURRENT,
    ROUNDING,
    Pattern,
    Trait,
)
from onnxray.report.graph import Fixity, Node, Value

# A provider is known to refuse a whole model if one of these has a free shape, so that must be certain.
_FATAL_IF_FREE = ("Reciprocal", "Tan")
_MOST_AXES = 5  # That any delegate with a limit takes.


class Surroundings(NamedTuple):
    vanishes: Fixity = "never"
    top_level: Fixity = "always"
    dead: bool = False
    shape_conflict: str | None = None  # How its shapes do not fit, if a runtime's own inference gets as far.
    fused: bool = False
    needless: bool = False
    permuted: bool = False
    unsized: bool = False
    sized: bool = False
    merged_rank: int | None = None  # Of the data of the first Reshape that is merged into it.
    qdq: Literal["operator", "member"] | None = None
    follows: str | None = None
    uneven_branches: bool = False
    untyped_body: bool = False
    has_value_info: bool = False
    free_axes: int = 0  # Of its first input.
    dequantized: tuple[int, ...] = ()  # The positions of inputs that are constant behind a DequantizeLinear.
    quantized: tuple[Quantization, ...] = ()
    becomes_gemm: bool = False
    pattern: Pattern | None = None
    at_edge: bool = False
    inner_float64: bool = False
    unusual_rounding: bool = False
    static_outputs: Fixity = "always"
    traits: tuple[Trait, ...] = ()


PLAIN = Surroundings()


def node_contexts(tracer: Tracer, trace: Trace) -> dict[int, Surroundings]:
    """By node id, for the nodes whose context is not plain."""
    return _ContextFinder(trace).contexts(tracer)


class _ContextFinder:
    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._nodes = [step.node for step in trace.steps]
        self._by_type: dict[str, list[Node]] = defaultdict(list)
        self._contexts: dict[int, Surroundings] = {}
        for node in self._nodes:
            self._by_type[node.op_type].append(node)
            if node.dead:
                self._contexts[node.id] = Surroundings(dead=True)

    def contexts(self, tracer: Tracer) -> dict[int, Surroundings]:
        if found := first_shape_conflict(self._trace.graphs[0]):
            node_id, problem = found
            self._mark(node_id, shape_conflict=problem)
        self._mark_copies()
        self._mark_fusions()
        if DEQUANTIZE in self._by_type:
            self._mark_dequantized_weights()
            self._mark_qdq_groups()
        self._mark_qlinear_scales()
        self._mark_gemms()
        self._mark_idle_nodes()
        self._mark_free_shapes()
        self._mark_permuted_shapes()
        self._mark_merged_reshapes()
        self._mark_patterns()
        self._mark_edge_quantizers()
        self._mark_inner_float64()
        self._mark_traits()
        self._mark_unusual_rounding()
        self._mark_dynamic_outputs()
        self._mark_subgraphs()
        self._mark_uneven_branches()
        self._mark_untyped_bodies()
        self._mark_value_info()
        for node_id, count in count_free_axes(tracer, self._standard(*COUNTING_FREE_AXES)).items():
            self._mark(node_id, free_axes=count)
        return self._contexts

    def _get(self, node_id: int) -> Surroundings:
        return self._contexts.get(node_id, PLAIN)

    def _mark(self, node_id: int, **fields: Any) -> None:
        self._contexts[node_id] = self._get(node_id)._replace(**fields)

    def _add_traits(self, found: Iterable[tuple[int, Trait]]) -> None:
        for node_id, trait in found:
            self._mark(node_id, traits=(*self._get(node_id).traits, trait))

    def _standard(self, *op_types: str) -> list[Node]:
        return [
            node for name in op_types for node in self._by_type.get(name, ()) if node.domain == DEFAULT_DOMAIN
        ]

    @cached_property
    def _graph_outputs(self) -> set[int | None]:
        return {value.producer for graph in self._trace.graphs for value in graph.record.outputs}

    @cached_property
    def _reads(self) -> Counter[int | None]:
        """How often each node's outputs are read."""
        reads = Counter([value.producer for node in self._nodes for value in node.inputs])
        reads.update(self._graph_outputs)
        return reads

    def _sole_source(self, node: Node) -> Node | None:
        """The producer of the node's first input, if nothing else reads it."""
        source = node.inputs[0].producer if node.inputs else None
        return self._nodes[source] if source is not None and self._reads[source] == 1 else None

    def _mark_copies(self) -> None:
        for node in self._standard("Identity", "Dropout"):
            if self._later_outputs_read(node):
                continue
            if _may_train(node):  # ONNX Runtime removes it even so, which other runtimes may not.
                if node.id not in self._graph_outputs:
                    self._mark(node.id, fused=True)
            # Between a graph's input and its output something has to make the copy.
            elif node.id not in self._graph_outputs or self._sole_source(node):
                self._mark(node.id, vanishes="always")

    @cached_property
    def _slots_read(self) -> set[tuple[int | None, int | None]]:
        read = [node.inputs for node in self._nodes] + [graph.record.outputs for graph in self._trace.graphs]
        return {(value.producer, value.slot) for values in read for value in values if value.slot}

    def _later_outputs_read(self, node: Node) -> int:
        """Counts those of the node's outputs but the first that something reads."""
        return sum((node.id, slot) in self._slots_read for slot in range(1, len(node.outputs)))

    def _mark_fusions(self) -> None:
        for node in self._standard("BatchNormalization"):
            conv = self._sole_source(node)
            if conv and conv.op_type == "Conv" and len(node.outputs) == 1:
                parameters = (*conv.inputs[1:], *node.inputs[1:])
                if all(each.constant == "always" and not self._is(each, DEQUANTIZE) for each in parameters):
                    self._mark(node.id, fused=True)
        for node in self._standard("Conv", "AveragePool") if "Pad" in self._by_type else ():
            if (source := self._sole_source(node)) and absorbs_padding(node, source):
                self._mark(source.id, fused=True)
        for node in self._standard(*FUSABLE_OPERATORS):
            if source := self._sole_source(node):
                is_merged = source.op_type == "BatchNormalization" and self._get(source.id).fused
                follows = "Conv" if is_merged else source.op_type
                self._mark(node.id, follows=follows)

    def _is(self, value: Value, op_type: str) -> bool:
        return value.producer is not None and self._nodes[value.producer].op_type == op_type

    def _mark_dequantized_weights(self) -> None:
        folded = {
            node.id for node in self._by_type[DEQUANTIZE] if is_folded_with_its_reader(node, self._patterns)
        }
        for node_id in folded:
            self._mark(node_id, needless=True)
        for node_id, positions, is_unsized in behind_dequantizers(self._trace, folded):
            self._mark(node_id, dequantized=positions, unsized=is_unsized)

    @cached_property
    def _readers(self) -> Readers:
        """Without the Shape nodes of fixed shapes, which are gone before a runtime looks for patterns."""
        readers: dict[int | None, list[Node]] = defaultdict(list)
        for node in self._nodes:
            if node.op_type == "Shape" and all(value.constant == "always" for value in node.outputs):
                continue
            for value in node.inputs:
                readers[value.producer].append(node)
        return readers

    def _mark_gemms(self) -> None:
        if "MatMul" not in self._by_type:
            return
        norms = self._standard("LayerNormalization")
        kept = {node_id for norm in norms for node_id in kept_for_attention(norm, self._readers)}
        for node in self._standard("MatMul"):
            readers = self._readers.get(node.id, ())
            is_read_once = len(readers) == 1 and node.id not in self._graph_outputs
            if is_read_once and has_bias(node, readers[0]) and kept.isdisjoint((node.id, readers[0].id)):
                self._mark(node.id, becomes_gemm=True)

    @cached_property
    def _passed_on(self) -> dict[int | None, Value]:
        """By the id of each node that changes nothing, the value that it stands for."""
        found: dict[int | None, Value] = {}
        for node in sorted(self._standard(*MAYBE_IDLE), key=attrgetter("id")):
            value = passed_on(node, self._get(node.id).dequantized)
            if value and node.id not in self._graph_outputs:
                found[node.id] = found.get(value.producer, value)
        return found

    def _mark_idle_nodes(self) -> None:
        for node_id in self._passed_on:
            assert node_id is not None
            self._mark(node_id, fused=True)

    def _mark_free_shapes(self) -> None:
        """Marks what ONNX Runtime does without, or knows the shapes of, although the model has free dimensions."""
        ports = (from_type(port.type).shape or () for port in self._trace.graphs[0].source.inputs)
        # A free batch reaches every tensor, but another free axis may be pooled away.
        may_be_sized = any(None in shape[1:] and shape[0] is not None for shape in ports) or any(
            value.static != "always" for node in self._standard(*_FATAL_IF_FREE) for value in node.inputs
        )
        shapes = (each for node in self._standard("Reshape") for each in node.inputs[1:])
        if not may_be_sized and all(each.constant != "when_fixed" for each in shapes):
            return
        stored = StoredShapes(self._trace, self._nodes, self._readers, self._graph_outputs, self._passed_on)
        needless, sized = stored.follow(finds_sized=may_be_sized)
        for node_id in needless:
            self._mark(node_id, needless=True)
        for node_id in sized - needless:
            self._mark(node_id, sized=True)

    @cached_property
    def _transposes(self) -> Transposes:
        return Transposes(self._nodes, self._readers)

    def _mark_permuted_shapes(self) -> None:
        # Before a Gather or a Slice of the sizes, one more Gather would make no difference.
        read_whole = {
            node.id
            for node in self._standard("Shape")
            if node.outputs and node.outputs[0].constant != "always"
            if any(reader.op_type not in ("Gather", "Slice") for reader in self._readers.get(node.id, ()))
            if not any(node.attributes.values())
        }
        if read_whole and "Transpose" in self._by_type:
            for node_id in read_whole.intersection(self._transposes.permuted_shapes()):
                self._mark(node_id, permuted=True)

    @cached_property
    def _patterns(self) -> Patterns:
        return Patterns(self._nodes, self._readers, self._graph_outputs)

    def _mark_merged_reshapes(self) -> None:
        """ONNX Runtime joins Reshapes in a row, which matters where the tensor between them has too many axes."""
        for node in self._standard("Reshape"):
            if not node.inputs or not node.outputs or len(node.outputs[0].shape or ()) <= _MOST_AXES:
                continue
            reader = self._patterns.sole_reader(node, "Reshape")
            if reader is None or reader.inputs[0].producer != node.id or node.attributes.get("allowzero"):
                continue
            if all(value.static == "always" for value in reader.outputs):
                self._mark(node.id, fused=True)
                self._mark(
                    reader.id, merged_rank=self._get(node.id).merged_rank or len(node.inputs[0].shape or ())
                )

    def _mark_patterns(self) -> None:
        transposes = [
            node
            for node in self._standard("Transpose")
            if node.inputs and len(node.inputs[0].shape or ()) in (5, 6)
        ]
        empty = [
            node for node in self._standard("Slice") if node.outputs and 0 in (node.outputs[0].shape or ())
        ]
        recurrent = [node for node in self._standard(*RECURRENT) if self._has_plain_states(node)]
        for node in (*self._standard("Erf", "DynamicQuantizeLinear"), *recurrent, *transposes, *empty):
            for node_id, pattern in self._patterns.around(node):
                self._mark(node_id, pattern=pattern)

    def _has_plain_states(self, node: Node) -> bool:
        """Whether the last states are all read or none is, and a batch starts from zeros and gives none."""
        first = self._trace.steps[node.id].inputs[5:7]
        read = self._later_outputs_read(node)
        if read and (not any(first) or read < (2 if node.op_type == "LSTM" else 1)):
            return False
        is_batch = bool(node.inputs) and (node.inputs[0].shape or [])[1:2] not in ([], [1], [None])
        return not is_batch or (not read and all(fill(each) in ("zeros", None) for each in first))

    def _mark_edge_quantizers(self) -> None:
        for node in self._by_type.get(QUANTIZE, ()):
            if node.inputs and node.inputs[0].graph == 0:
                self._mark(node.id, at_edge=True)
        for value in self._trace.graphs[0].record.outputs:
            if value.producer is not None and self._is(value, DEQUANTIZE):
                self._mark(value.producer, at_edge=True)

    def _mark_inner_float64(self) -> None:
        if not any(value.dtype == "float64" for node in self._nodes for value in node.outputs):
            return
        main = self._trace.graphs[0].record
        ports = with_copies({value.name for value in (*main.inputs, *main.outputs)}, self._nodes)
        for node in self._nodes:
            if has_inner_float64(node, ports):
                self._mark(node.id, inner_float64=True)

    def _mark_traits(self) -> None:
        found: list[tuple[int, Trait]] = [
            *int64_ports(self._trace.graphs[0].record, self._nodes),
            *truncations(self._standard("Cast"), self._nodes),
            *noise_without_data(self._standard(*NOISE_LIKE), self._nodes),
            *(
                (node.id, "state_read")
                for node in self._standard(*RECURRENT)
                if self._later_outputs_read(node)
            ),
        ]
        for node in self._standard("Reciprocal"):
            if weighting := self._patterns.rms_norm_weighting(node):
                found.append((weighting.id, "rms_norm"))
        for node in self._standard("Reshape"):
            ranks = [len(value.shape or ()) for value in (*node.inputs[:1], *node.outputs)]
            is_flattened = len(ranks) == 2 and ranks[0] > 2 and ranks[1] == 1
            if is_flattened and node.inputs[0].constant == "never" and self._transposes.is_between_two(node):
                found.append((node.id, "flattened_between_transposes"))
        self._add_traits(found)

    def _mark_unusual_rounding(self) -> None:
        for node in self._standard(*ROUNDING):
            if not node.inputs or not node.outputs:
                continue
            result = node.outputs[0]
            declared = self._trace.graphs[node.graph].source.declared.get(result.name)
            shape = (
                result.shape if declared is None or result.static != "never" else from_type(declared).shape
            )
            if rounds_unusually(node, shape):
                self._mark(node.id, unusual_rounding=True)

    def _mark_dynamic_outputs(self) -> None:
        """Marks where a shape first depends on values, as after a Reshape to a computed shape."""
        for node in self._nodes:
            dynamic = [
                value for value in node.outputs if value.static != "always" and value.name and value.dtype
            ]
            if not dynamic:
                continue
            declared = self._trace.graphs[node.graph].source.declared
            fixities = [value.static for value in dynamic if not _has_fixed_sizes(declared.get(value.name))]
            lowest = min(fixities, key=FIXITY_NAMES.index, default="always")
            if lowest != "always" and all(
                FIXITY_NAMES.index(value.static) > FIXITY_NAMES.index(lowest)
                for value in node.inputs
                if value.name
            ):
                self._mark(node.id, static_outputs=lowest)

    def _mark_qlinear_scales(self) -> None:
        for node in self._standard("QLinearMatMul"):
            if len(node.inputs) > 4:  # Each scale follows its tensor.
                self._mark(
                    node.id, quantized=tuple(quantization(at, *node.inputs[at : at + 2]) for at in (0, 3))
                )

    def _mark_qdq_groups(self) -> None:
        groups = QdqGroups(self._nodes, self._readers, self._graph_outputs, self._patterns)
        for node_id, quantized in groups.operators.items():
            self._mark(node_id, qdq="operator", quantized=quantized)
            if groups.has_asymmetric_weight(self._nodes[node_id]):
                self._add_traits([(node_id, "asymmetric_weight")])
        for node_id in groups.members:
            self._mark(node_id, qdq="member")
        for node_id in groups.merged_transposes:
            self._mark(node_id, fused=True)
        self._add_traits(groups.loose_channels())

    def _mark_subgraphs(self) -> None:
        """A parent comes before its graphs, so what it inherited is already marked."""
        unreached_graphs: dict[int, Fixity] = {}
        for graph in self._trace.graphs[1:]:
            assert graph.record.parent is not None
            holder = self._trace.steps[graph.record.parent]
            inherited = self._get(holder.node.id)
            unreached = unreached_graphs.get(holder.node.graph, "never")
            decided = "always" if graph.record.kind == "function" else _known_condition(holder)
            if graph.record.kind == "subgraph" and graph.repeats.exact and not graph.repeats.times:
                unreached = _highest((unreached, decided))
            unreached_graphs[graph.record.id] = unreached
            self._mark(holder.node.id, vanishes=_highest((inherited.vanishes, decided)))
            top_level = min(inherited.top_level, decided, key=FIXITY_NAMES.index)
            if (unreached, top_level) != ("never", "always"):
                for node_id in graph.record.nodes:
                    own = self._get(node_id)
                    step = self._trace.steps[node_id]
                    # An operator that nobody knows is refused before any branch is dropped.
                    vanishes = _highest((own.vanishes, unreached)) if step.schema or step.graphs else "never"
                    self._contexts[node_id] = own._replace(vanishes=vanishes, top_level=top_level)

    def _mark_uneven_branches(self) -> None:
        for node in self._standard("If"):
            branches = [_output_ranks(self._trace.graphs[each]) for each in self._trace.steps[node.id].graphs]
            if any(len(set(ranks) - {None}) > 1 for ranks in zip(*branches, strict=False)):
                self._mark(node.id, uneven_branches=True)

    def _mark_untyped_bodies(self) -> None:
        for node in self._standard("Loop", "Scan"):
            bodies = [self._trace.graphs[each].source for each in self._trace.steps[node.id].graphs]
            if any(port.type.WhichOneof("value") is None for body in bodies for port in body.inputs):
                self._mark(node.id, untyped_body=True)

    def _mark_value_info(self) -> None:
        for node in self._standard(*NOTING_VALUE_INFO):
            graph = self._trace.graphs[node.graph].source
            name = node.outputs[0].name if node.outputs else ""
            is_listed = name in graph.declared and name not in graph.without_value_info
            if is_listed and graph.declared[name].tensor_type.elem_type:
                self._mark(node.id, has_value_info=True)


def _may_train(node: Node) -> bool:
    training = node.inputs[2] if len(node.inputs) > 2 and node.inputs[2].name else None
    return training is not None and (training.constant != "always" or any(training.value or [True]))


def _has_fixed_sizes(declared: TypeProto | None) -> bool:
    shape = None if declared is None else from_type(declared).shape
    return shape is not None and None not in shape


def _output_ranks(graph: TracedGraph) -> list[int | None]:
    """A branch that cannot run at the traced sizes still declares its outputs."""
    ranks: list[int | None] = []
    for value in graph.record.outputs:
        declared = graph.source.declared.get(value.name)
        shape = from_type(declared).shape if value.shape is None and declared is not None else value.shape
        ranks.append(None if shape is None else len(shape))
    return ranks


def _known_condition(holder: Step) -> Fixity:
    node = holder.node
    return (
        node.inputs[0].constant if node.op_type == "If" and node.inputs and node.inputs[0].value else "never"
    )


def _highest(fixities: Sequence[Fixity]) -> Fixity:
    return max(fixities, key=FIXITY_NAMES.index)
