"""Checks of the graph's wiring and operators."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from onnxray.analysis.facts import Facts
from onnxray.analysis.figures.modules import find_odd_nodes
from onnxray.analysis.findings.registry import Found, at_node, at_tensor, check, grouped, quoted
from onnxray.analysis.operators.shapes.microsoft import MICROSOFT, RUNTIME_ONLY_OPERATORS
from onnxray.analysis.reading.reader import is_newer_than_onnx
from onnxray.analysis.reading.source import SourceNode
from onnxray.analysis.tracing.trace import Step
from onnxray.report.base import DEFAULT_DOMAIN
from onnxray.report.findings import Place
from onnxray.report.graph import Value

_TRAINING_DOMAINS = ("ai.onnx.preview.training", "ai.onnx.training")
_FAMILIAR_DOMAINS = ("ai.onnx.ml", "ai.onnx.preview", MICROSOFT, *_TRAINING_DOMAINS)
_LOSSES = ("SoftmaxCrossEntropyLoss", "NegativeLogLikelihoodLoss")


def _places_of(facts: Facts, nodes: Sequence[SourceNode]) -> list[Place]:
    wanted = set(map(id, nodes))
    return [at_node(step) for step in facts.trace.steps if id(step.source) in wanted] if wanted else []


@check("unsorted_graph")
def unsorted_graph(facts: Facts) -> Iterator[Found]:
    advice = "Sort the nodes topologically before saving: ONNX requires it, and many runtimes rely on it."
    yield from grouped(
        "The file lists {} before the nodes that feed them",
        "node",
        _places_of(facts, facts.model.unsorted),
        advice,
    )


@check("cyclic_graph")
def cyclic_graph(facts: Facts) -> Iterator[Found]:
    advice = "Break the cycle; express repetition with a Loop or Scan node."
    yield from grouped(
        "A cycle keeps {} from ever running", "node", _places_of(facts, facts.model.cyclic), advice
    )
    recursive = [at_node(step) for step in facts.trace.steps if step.recursive]
    yield from grouped("A function calls itself, through {}", "node", recursive, advice)


@check("dangling_input")
def dangling_input(facts: Facts) -> Iterator[Found]:
    if not facts.model.graph.free_names and not any(
        each.body.free_names for each in facts.model.functions.values()
    ):
        return
    cyclic = {name for node in facts.model.cyclic for name in node.outputs}

    def is_undefined(value: Value) -> bool:
        has_origin = value.slot is not None or value.tensor is not None
        return bool(value.name) and not has_origin and value.name not in cyclic

    places = [
        Place(value.name, step.node.id)
        for step in facts.trace.steps
        for value in filter(is_undefined, step.node.inputs)
    ]
    places += [
        Place(value.name, graph.record.parent)
        for graph in facts.trace.graphs
        for value in filter(is_undefined, graph.record.outputs)
    ]
    advice = "Restore the node, input or initializer that provided it, or export the model again."
    yield from grouped("Nothing produces {} that the graph reads", "value", places, advice)


@check("dead_node")
def dead_node(facts: Facts) -> Iterator[Found]:
    steps, graphs = facts.trace.steps, facts.trace.graphs
    dead = [
        step
        for step in steps[: facts.trace.listed]
        if step.node.dead
        and ((parent := graphs[step.node.graph].record.parent) is None or not steps[parent].node.dead)
    ]
    advice = "Remove them, or add the output that was meant to use them."
    yield from grouped("No output depends on {}", "node", [at_node(step) for step in dead], advice)


@check("unused_input")
def unused_input(facts: Facts) -> Iterator[Found]:
    used = {value.slot for step in facts.trace.steps for value in step.node.inputs if value.graph == 0}
    used |= {value.slot for graph in facts.trace.graphs for value in graph.record.outputs if value.graph == 0}
    places = [Place(value.name) for value in facts.trace.graphs[0].record.inputs if value.slot not in used]
    advice = "Callers must still feed it. Remove it, or check whether tracing turned it into a constant."
    yield from grouped("No node reads {}", "input", places, advice)


@check("initializer_as_input")
def initializer_as_input(facts: Facts) -> Iterator[Found]:
    graph = facts.model.graph
    if facts.model.proto.ir_version >= 4:  # Before that, every initializer had to be an input.
        places = [
            at_tensor(graph.initializers[name].record)
            for name in graph.input_names
            if name in graph.initializers
        ]
        advice = (
            "Runtimes do not fold weights that a caller may override. Remove them from the graph's inputs."
        )
        yield from grouped("The inputs include {}", "initializer", places, advice)


@check("duplicate_node_name")
def duplicate_node_name(facts: Facts) -> Iterator[Found]:
    places = []
    for graph in facts.trace.graphs:
        # A runtime turns Constant nodes into initializers, so their names do not count.
        named = [step for step in graph.steps if step.node.name and step.node.op_type != "Constant"]
        counts = Counter([step.node.name for step in named])
        if graph.record.kind != "function" and len(counts) < counts.total():
            places += [at_node(step) for step in named if counts[step.node.name] > 1]
    advice = "Give each node its own name, or none: ONNX Runtime refuses repeated names."
    yield from grouped("Names are shared between {}", "node", places, advice)


@check("custom_operator")
def custom_operator(facts: Facts) -> Iterator[Found]:
    functions = {key[:2] for key in facts.model.functions}
    by_domain: dict[str, list[Step]] = defaultdict(list)
    for (domain, op_type), steps in facts.steps_by_operator.items():
        if domain == DEFAULT_DOMAIN:
            is_custom = not (
                steps[0].schema or op_type in RUNTIME_ONLY_OPERATORS or is_newer_than_onnx(facts.model)
            )
        else:
            is_custom = domain not in _FAMILIAR_DOMAINS and not domain.startswith(f"{MICROSOFT}.")
        if is_custom and (domain, op_type) not in functions:
            by_domain[domain] += steps
    for domain, steps in list(by_domain.items())[:100]:
        yield Found(
            f"The domain {quoted([domain])} has operators that ONNX does not define: "
            f"{quoted(step.node.op_type for step in steps)}.",
            "Every runtime needs a plugin for them. Ship one, or export them as standard operators.",
            [at_node(step) for step in steps],
        )


@check("float64_compute")
def float64_compute(facts: Facts) -> Iterator[Found]:
    places = [
        at_node(step)
        for step in facts.trace.steps
        for value in step.node.outputs[:1]
        if value.dtype == "float64" and value.constant != "always" and not step.graphs
    ]
    advice = "Most accelerators have no float64 and CPUs run it slower. Cast to float32 before exporting."
    yield from grouped("float64 is computed by {}", "node", places, advice)


@check("training_leftover")
def training_leftover(facts: Facts) -> Iterator[Found]:
    places = [Place("training_info")] if facts.model.proto.training_info else []
    for (domain, op_type), steps in facts.steps_by_operator.items():
        if domain in _TRAINING_DOMAINS or op_type in _LOSSES:
            places += map(at_node, steps)
        elif op_type in ("Dropout", "BatchNormalization"):
            places += map(at_node, filter(_is_in_training_mode, steps))
    advice = "Export in inference mode (`model.eval()` in PyTorch), without the loss and the optimiser."
    yield from grouped("Training shows in {}", "place", places, advice)


def _is_in_training_mode(step: Step) -> bool:
    node = step.node
    if node.op_type == "Dropout":
        return len(node.inputs) > 2 and bool(node.inputs[2].name) and node.inputs[2].value != [False]
    return bool(node.attributes.get("training_mode")) or any(value.name for value in node.outputs[1:])


@check("odd_block")
def odd_block(facts: Facts) -> Iterator[Found]:
    advice = "Check that this is by design: a block that differs from its siblings often marks a bad export."
    if not any(block.count >= 3 for block in facts.structure.repeated_blocks):
        steps = facts.trace.steps
        for node, after, repeats in find_odd_nodes([step.node for step in steps]):
            yield Found(
                f"One block holds {quoted([node.op_type])} after its {quoted([after.op_type])}, "
                f"which {repeats} like blocks lack.",
                advice,
                [at_node(steps[node.id])],
            )
    for block in facts.structure.repeated_blocks:
        for odd in block.odd:
            places = [
                at_node(step)
                for (_, op_type), steps in facts.steps_by_operator.items()
                for step in (steps if op_type in odd.extra_operators else ())
                if f"{step.node.module}/".startswith(f"{odd.path}/")
            ]
            yield Found(
                f"{quoted([odd.path])} holds {quoted(odd.extra_operators)}, "
                f"which the other {block.count - 1} of {quoted([block.pattern])} lack.",
                advice,
                places,
            )
