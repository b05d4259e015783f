"""Checks of shapes: those given, those declared and those inferred."""

from collections.abc import Iterator

from onnxray.analysis.facts import Facts
from onnxray.analysis.findings.registry import Found, at_node, check, grouped, quoted
from onnxray.analysis.operators.checks import agreements
from onnxray.analysis.operators.roles import OperandSlot
from onnxray.analysis.reading.dtypes import describe_type
from onnxray.analysis.tracing.pinning import Pin
from onnxray.analysis.tracing.trace import Repeats, Step
from onnxray.report.base import Shape
from onnxray.report.findings import Place
from onnxray.report.graph import Value
from onnxray.text.units import format_shape


@check("unknown_dim")
def unknown_dim(facts: Facts) -> Iterator[Found]:
    binding = facts.binding
    dims = f"Its dimensions are {quoted(binding.dims, 20)}" if binding.dims else "Its input tensors have none"
    inputs = quoted((port.name for port in facts.model.inputs), 20) or "none"
    if places := [Place(name) for name in binding.unused]:
        yield Found(
            f"A given size or value was not used: {'; '.join(list(binding.unused.values())[:5])}. {dims}.",
            f"Use one of those names with `dim`, or `shape` or `value` with one of its inputs: {inputs}.",
            places,
            named=places[:5],
        )


def _invalid_steps(facts: Facts, *, by_assumption: bool) -> list[Step]:
    """Those that cannot run, leaving out graphs that may not run at these dims."""
    trace = facts.trace

    def is_reached(step: Step) -> bool:
        graph = trace.graphs[step.node.graph]
        while graph.record.parent is not None and graph.repeats.times:
            graph = trace.graphs[trace.steps[graph.record.parent].node.graph]
        return graph.record.parent is None

    return [
        step
        for step in trace.steps
        if step.gap and step.is_invalid and step.gap.by_assumption == by_assumption and is_reached(step)
    ]


def _cannot_run(steps: list[Step], when: str, advice: str) -> Iterator[Found]:
    if steps and (gap := steps[0].gap):
        first = steps[0]
        shapes = ", ".join(format_shape(value.shape) for value in first.node.inputs[:4] if value.name)
        others = f" Nor can {len(steps) - 1:,} more." if len(steps) > 1 else ""
        message = (
            f"{quoted([at_node(first).name])} cannot run{when} on {shapes or 'no inputs'}: {gap.detail}."
        )
        yield Found(message + others, advice, [at_node(step) for step in steps], named=[at_node(first)])


@check("shape_error")
def shape_error(facts: Facts) -> Iterator[Found]:
    advice = "If you gave a `dim`, `shape` or `value`, check that the model takes them; otherwise the graph is broken."
    yield from _cannot_run(_invalid_steps(facts, by_assumption=False), "", advice)


@check("assumed_dims_unfit")
def assumed_dims_unfit(facts: Facts) -> Iterator[Found]:
    advice = f"Give real sizes for {quoted(facts.binding.assumed, 8)} with `dim` or `shape`."
    yield from _cannot_run(_invalid_steps(facts, by_assumption=True), ", at the assumed sizes,", advice)


@check("pinned_dimension")
def pinned_dimension(facts: Facts) -> Iterator[Found]:
    pins = [pin for pin in facts.pins if not _is_width_of_weights(pin, facts.trace.steps[pin.node_id])]
    sentences = []
    for pin in pins:
        step = facts.trace.steps[pin.node_id]
        sentences.append(
            f"The dimension {quoted([pin.dim])} is declared free but works only at {pin.size}: "
            f"at other sizes the {step.node.op_type} node {quoted([at_node(step).name])} fails."
        )
    if places := [Place(pin.dim, pin.node_id) for pin in pins]:
        yield Found(
            " ".join(sentences),
            "If the size should be free, the export stored the size of its example input: compute it from the "
            "input's shape and export again. Otherwise declare the size as fixed.",
            places,
            named=places,
        )


def _is_width_of_weights(pin: Pin, step: Step) -> bool:
    """Sound exports give a name to an image's channels or a row's features, which nobody expects to vary."""
    node = step.node
    if node.op_type == "GroupQueryAttention":  # The size of a head, which onnxruntime-genai names.
        return True
    has_weights = any(
        value.constant == "always" and OperandSlot(node.domain, node.op_type, position).is_matrix_operand
        for position, value in enumerate(node.inputs)
    )
    if not has_weights or pin.agreement != 0:  # A matrix operator's first agreement is on its width.
        return False
    return any(pin.size in (width.first, width.second) for width in agreements(step.call())[:1])


@check("data_dependent_shape")
def data_dependent_shape(facts: Facts) -> Iterator[Found]:
    places = [at_node(step) for step in facts.trace.steps if step.gap and step.gap.reason == "data_dependent"]
    advice = (
        "What follows them is left out of MACs and memory, and targets that need fixed shapes cannot take it."
    )
    yield from grouped("Output shapes are known only at run time for {}", "node", places, advice)


@check("shape_mismatch")
def shape_mismatch(facts: Facts) -> Iterator[Found]:
    described: dict[bytes, tuple[str | None, Shape]] = {}
    wrong = []
    # Exporters reuse an input's name for an output's length. That is no fault at a size that nobody asked for.
    binding = facts.binding
    chosen = {name for name in binding.assumed if binding.dims[name] != 1}
    main_dims = {name: size for name, size in binding.dims.items() if name not in chosen}
    for graph in facts.trace.graphs:
        declared = graph.source.declared
        # A function's types are those of one call, and it may have others.
        if not declared or graph.repeats == Repeats(0, exact=True) or graph.record.kind == "function":
            continue
        # A branch may be meant for other sizes, as a merged decoder's is for an empty cache.
        dims = main_dims if graph.record.kind == "main" else {}
        for value in [value for step in graph.steps for value in step.node.outputs if value.name in declared]:
            key = declared[value.name].SerializeToString()
            if key not in described:
                described[key] = describe_type(declared[value.name])
            if _contradicts(value, *described[key], dims):
                wrong.append((value, *described[key]))
    if wrong:
        # A wrong type comes first: it stops ONNX Runtime from loading the model, and a wrong shape does not.
        wrong.sort(key=lambda each: not _is_other_dtype(each[0], each[1]))
        value, dtype, shape = wrong[0]
        others = f" So it is with {len(wrong) - 1:,} more." if len(wrong) > 1 else ""
        stated, inferred = f"{dtype} {format_shape(shape)}", f"{value.dtype} {format_shape(value.shape)}"
        yield Found(
            f"{quoted([value.name])} is declared as {stated} but comes out as {inferred}.{others}",
            "Correct the declared outputs and clear stale value_info: runtimes may trust them, or refuse the model.",
            [Place(value.name, value.producer) for value, _, _ in wrong],
            (dtype, value.dtype),
            named=[Place(value.name, value.producer)],
        )


def _is_other_dtype(value: Value, dtype: str | None) -> bool:
    return bool(dtype and value.dtype and dtype != value.dtype and "?" not in dtype + value.dtype)


def _contradicts(value: Value, dtype: str | None, shape: Shape, dims: dict[str, int]) -> bool:
    if _is_other_dtype(value, dtype):
        return True
    if shape is None or value.shape is None or shape == value.shape:
        return False
    return len(shape) != len(value.shape) or any(
        size is not None and (dims.get(stated) if isinstance(stated, str) else stated) not in (None, size)
        for stated, size in zip(shape, value.shape, strict=True)
    )
