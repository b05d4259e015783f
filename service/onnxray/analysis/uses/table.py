"""Reduce a trace to the distinct uses of operators that targets judge."""

from collections.abc import Collection, Sequence

import msgspec

from onnxray.analysis.tracing.trace import Step, Trace
from onnxray.analysis.tracing.tracer import Tracer
from onnxray.analysis.uses.clipping import clip_bounds
from onnxray.analysis.uses.context import PLAIN, Surroundings, node_contexts
from onnxray.analysis.uses.crossings import has_inner_float64, with_copies
from onnxray.analysis.uses.elements import fill, is_not_positive
from onnxray.analysis.uses.products import written_product
from onnxray.analysis.uses.schema_facts import (
    SchemaFacts,
    bind_types,
    form_problem,
    runtime_body,
    schema_facts,
)
from onnxray.analysis.uses.traits import traits_of
from onnxray.report.base import DEFAULT_DOMAIN, Json
from onnxray.report.compatibility import (
    BROADCASTING,
    COUNTING_AXES,
    LARGEST_UNRECORDED,
    MULTIPLYING,
    QUANTIZERS,
    Operand,
    OperatorUse,
    OperatorUses,
)
from onnxray.report.graph import MAX_LISTED_ELEMENTS, Fixity, Node, Value
from onnxray.targets.judging.kernels import lacks_a_cpu_kernel

_DEEPEST_EXPANSION = 8
_LONGEST_TEXT = 200
_CONSTANT = OperatorUse(f"{DEFAULT_DOMAIN}::Constant", vanishes="always", folds="always")


def has_free_sizes_of_one(trace: Trace) -> bool:
    """Whether every free input dimension was traced at 1, so that a long axis cannot owe its length to one."""
    graph = trace.graphs[0]
    traced = {value.name: value.shape or [] for value in graph.record.inputs}
    for port in graph.source.inputs:
        for dim, size in zip(port.type.tensor_type.shape.dim, traced.get(port.name, []), strict=False):
            if dim.dim_value <= 0 and size != 1:
                return False
    return True


def operands(
    step: Step, positions: Sequence[int] | None, context: Surroundings, *, free_sizes_are_one: bool
) -> list[Operand | None]:
    """Returns the node's inputs at their positions in the newest schema."""
    found: list[Operand | None] = []
    is_quantizer = step.node.op_type in QUANTIZERS
    quantized = {each.position: each for each in context.quantized}
    for position, edge in enumerate(step.inputs):
        if edge is None:
            found.append(None)
            continue
        value, quantization = edge.value, quantized.get(position)
        is_constant, is_static = value.constant == "always", value.static == "always"
        has_own_sizes = is_static or (value.static == "when_fixed" and free_sizes_are_one)
        found.append(
            Operand(
                dtype=value.dtype,
                rank=None if value.shape is None else len(value.shape),
                constant=value.constant,
                static=value.static,
                dequantized=position in context.dequantized,
                fill=fill(edge) if is_constant else None,
                empty=is_static and 0 in (value.shape or ()),
                long_axis=_largest(value.shape or ()) if has_own_sizes else None,
                large_value=_large_value(value) if is_constant else None,
                not_positive=is_constant and position == 1 and is_quantizer and is_not_positive(edge),
                free_axes=0 if position else context.free_axes,
                scales=quantization.scales if quantization else None,
                quantized_as=quantization.dtype if quantization else None,
            )
        )
    if context.merged_rank is not None and found[0]:
        found[0].rank = context.merged_rank
    if positions is not None:
        moved = dict(zip(positions, found, strict=False))
        found = [moved.get(position) for position in range(max(positions) + 1)]
    while found and found[-1] is None:
        found.pop()
    return found


def _large_value(value: Value) -> int | None:
    return _largest(value.value) if value.value is not None and len(value.value) == 1 else None


def _largest(numbers: Sequence[object]) -> int | None:
    largest = LARGEST_UNRECORDED
    for number in numbers:
        if isinstance(number, int) and number > largest:
            largest = number
    return largest if largest > LARGEST_UNRECORDED else None


def describe_operators(tracer: Tracer, trace: Trace) -> OperatorUses:
    """Call it once the weights have their statistics and dead nodes are marked, with the files still open."""
    table, contexts = _Table(tracer, trace), node_contexts(tracer, trace)
    known: dict[object, int] = {}
    by_node = []
    for step in trace.steps:
        node = step.node
        context = contexts.get(node.id, PLAIN)
        key: object = step.signature if context is PLAIN else (step.signature, context)
        if node.op_type in QUANTIZERS:  # A signature leaves out the values of long scales and zero points.
            key = (key, *map(is_not_positive, step.inputs[1:2]), *map(fill, step.inputs[2:3]))
        index = known.get(key)
        if index is None:
            index = known[key] = table.add(step, context, 0)
        by_node.append(index)
    return OperatorUses(by_node, table.uses)


class _Table:
    def __init__(self, tracer: Tracer, trace: Trace) -> None:
        self._expand = tracer.expand
        self._free_sizes_are_one = has_free_sizes_of_one(trace)
        self.uses: list[OperatorUse] = []
        self._indices: dict[bytes, int] = {}
        self._encode = msgspec.msgpack.Encoder().encode

    def add(self, step: Step, context: Surroundings, depth: int) -> int:
        node = step.node
        facts = schema_facts(node.domain, node.op_type, node.opset)
        use = _CONSTANT if node.is_constant_node else _use(step, facts, context, self._free_sizes_are_one)
        key = self._encode(use)
        index = self._indices.get(key)
        if index is None:
            index = self._indices[key] = len(self.uses)
            self.uses.append(use)
            worth_tracing = facts.has_body and use.invalid is None and use.vanishes != "always"
            if worth_tracing and depth < _DEEPEST_EXPANSION and lacks_a_cpu_kernel(use):
                use.body = self._body(step, context, depth + 1)
        return index

    def _body(self, step: Step, context: Surroundings, depth: int) -> list[int] | None:
        function = runtime_body(step)
        if function is None:
            return None
        # The body's nodes read the caller's inputs under their own names, and write the function's outputs.
        outer = set() if context.inner_float64 else {*step.source.inputs, *function.output}
        steps = self._expand(function, step)
        ports = with_copies(outer, [inner.node for inner in steps])
        distinct = {(inner.signature, _body_context(inner, ports)): inner for inner in steps}
        indices = (self.add(inner, around, depth) for (_, around), inner in distinct.items())
        return list(dict.fromkeys(indices))


def _body_context(step: Step, ports: Collection[str]) -> Surroundings:
    if step.node.op_type == "Identity":
        return Surroundings(vanishes="always")
    return Surroundings(inner_float64=True) if has_inner_float64(step.node, ports) else PLAIN


def _use(step: Step, facts: SchemaFacts, context: Surroundings, free_sizes_are_one: bool) -> OperatorUse:
    node = step.node
    types, type_problem = bind_types(node, facts)
    invalid = (form_problem(node, facts) or type_problem or context.shape_conflict) if step.schema else None
    folds: Fixity = node.outputs[0].constant if node.outputs else "never"
    vanishes = context.vanishes
    if context.unsized:
        folds = "never"
    if node.op_type == "Shape" and vanishes != "always" and folds != "never":
        vanishes = folds  # It is answered from the shape, without a kernel.
    if context.dequantized or node.op_type == "DequantizeLinear":
        folds = "never"
    output_count = len(node.outputs)
    while output_count > 1 and not node.outputs[output_count - 1].name:
        output_count -= 1
    product = written_product(node) if node.op_type in MULTIPLYING else None
    traits = traits_of(node, facts.defaults)
    return OperatorUse(
        operator=node.operator,
        opset=node.opset,
        first_opset=facts.first_opset,
        inputs=operands(step, facts.positions, context, free_sizes_are_one=free_sizes_are_one),
        output_count=output_count,
        types=types,
        attributes={name: _brief(value) for name, value in node.attributes.items()},
        defaults=facts.defaults,
        invalid=invalid,
        vanishes=vanishes,
        folds=folds,
        top_level=context.top_level,
        dead=context.dead,
        fused=context.fused,
        needless=context.needless,
        permuted=context.permuted,
        unsized=context.unsized,
        sized=context.sized,
        qdq=context.qdq,
        follows=context.follows,
        uneven_branches=context.uneven_branches,
        untyped_body=context.untyped_body,
        has_value_info=context.has_value_info,
        bounds=clip_bounds(node) if node.op_type == "Clip" else None,
        product="matrices" if context.becomes_gemm else product,
        pattern=context.pattern,
        at_edge=context.at_edge,
        inner_float64=context.inner_float64,
        unusual_rounding=context.unusual_rounding,
        static_outputs=context.static_outputs,
        raised_rank=_raised_rank(node),
        axis_count=_axis_count(node) if node.op_type in COUNTING_AXES else None,
        broadcasts=node.op_type in BROADCASTING and _broadcasts(node),
        traits=None if traits is None else [*traits, *context.traits],
    )


def _broadcasts(node: Node) -> bool:
    inputs = node.inputs[2:] if node.op_type == "Gemm" else node.inputs
    shapes = (value.shape for value in (*inputs, *node.outputs[:1]) if value.name)
    known = (shape for shape in shapes if shape is not None and None not in shape)
    return len({tuple(size for size in shape if size != 1) for shape in known}) > 1


def _axis_count(node: Node) -> int | None:
    if isinstance(axes := node.attributes.get("axes"), list):
        return len(axes)
    if len(node.inputs) < 2 or not node.inputs[1].name:
        return 0
    shape = node.inputs[1].shape
    return shape[0] if shape and isinstance(shape[0], int) and node.inputs[1].static == "always" else None


def _raised_rank(node: Node) -> int | None:
    rank = len(node.outputs[0].shape or ()) if node.outputs else 0
    return rank if rank > 4 and all(len(value.shape or ()) < rank for value in node.inputs) else None


def _brief(value: Json) -> Json:
    if isinstance(value, list):
        fits = len(value) <= MAX_LISTED_ELEMENTS and not (value and isinstance(value[0], dict))
        return value if fits else None
    return (
        None if isinstance(value, dict) or (isinstance(value, str) and len(value) > _LONGEST_TEXT) else value
    )
