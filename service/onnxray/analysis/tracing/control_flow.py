"""Trace the subgraphs of If, Loop and Scan: what they yield, and how often they run."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np

from onnxray.analysis.operators.inference import Gap
from onnxray.analysis.operators.known import (
    ALWAYS,
    NEVER,
    WHEN_FIXED,
    Call,
    Interner,
    Known,
    from_type,
    merge,
    tensor,
    without_shapes,
)
from onnxray.analysis.reading.attributes import LARGEST_INTEGER
from onnxray.analysis.reading.source import SourceGraph
from onnxray.analysis.tracing.counters import counted_trips, scalar
from onnxray.analysis.tracing.trace import Repeats, Step, TracedGraph
from onnxray.report.base import DEFAULT_DOMAIN, Json

# A change can pass from one carried value to the next on each trip, so following it would take a round for
# each value. After this many rounds, all that it can reach lose their sizes at once; after twice as many, their ranks.
_EXACT_ROUNDS = 4


def settle_carried(
    trace_body: Callable[[list[Known]], TracedGraph],
    initial: list[Known],
    first_input: int,
    first_output: int,
) -> tuple[TracedGraph, list[Known]]:
    """Trace the body until the carried shapes stop changing, and return its last trace and those values.

    The carried values start at `first_input` among the body's inputs and at `first_output` among its outputs.
    """
    state = [_with_static(_loosened(known), known.static) for known in initial]
    rounds = 0
    while True:
        body = trace_body(state)
        rounds += 1
        results = [edge.known for edge in body.outputs[first_output:]] + [Known()] * len(state)
        widened = [_widened(before, after) for before, after in zip(state, results, strict=False)]
        changed = [index for index, known in enumerate(state) if known.shape != widened[index].shape]
        if not changed:
            return body, state
        if rounds >= _EXACT_ROUNDS:
            for index in _affected(body.source, changed, first_input, first_output):
                if index < len(widened):
                    widened[index] = _without_sizes(widened[index], keep_rank=rounds < 2 * _EXACT_ROUNDS)
        state = widened


def _with_static(known: Known, static: int) -> Known:
    known.static = static if known.complete else NEVER
    return known


def _loosened(known: Known) -> Known:
    """A carried value's elements change between iterations, and so do a sequence's items."""
    if known.container is None:
        return tensor(known.dtype, known.shape)
    return from_type(without_shapes(known.container))


def _widened(before: Known, after: Known) -> Known:
    if before.container is not None:
        return before
    return _with_static(merge([before, after.without_data()]), WHEN_FIXED)


def _without_sizes(known: Known, *, keep_rank: bool) -> Known:
    if known.container is not None or known.shape is None:
        return known
    shape = [None] * len(known.shape) if keep_rank else None
    return _with_static(tensor(known.dtype, shape), WHEN_FIXED)


def _affected(body: SourceGraph, changed: list[int], first_input: int, first_output: int) -> set[int]:
    """Return the positions of the carried values that depend on the changed ones, after any number of trips."""
    inputs, outputs = body.input_names[first_input:], body.output_names[first_output:]
    # Each name leads to the nodes that read it, by their positions, and each node to the names that it makes.
    leads_to: dict[str | int, list[str | int]] = defaultdict(list)
    for position, node in enumerate(body.nodes):
        for name in filter(None, (*node.inputs, *node.captured)):
            leads_to[name].append(position)
        leads_to[position] += node.outputs
    for output, next_input in zip(outputs, inputs, strict=False):
        leads_to[output].append(next_input)

    reached: set[str | int] = set()
    pending: list[str | int] = [inputs[index] for index in changed if index < len(inputs)]
    while pending:
        current = pending.pop()
        if current not in reached:
            reached.add(current)
            pending += leads_to[current]
    return {*changed, *(index for index, name in enumerate(outputs) if name in reached)}


# What If, Loop and Scan yield, and how often their subgraphs run.


UNKNOWN_REPEATS = Repeats(0, exact=False)
_TRUE = Known("bool", (), np.array(True), static=ALWAYS)


class Subgraphs(Protocol):
    def trace(self, attribute: str, inputs: Sequence[Known]) -> TracedGraph:
        """Trace the node's subgraph. Tracing the same one again replaces the earlier result."""


def infer_control_flow(call: Call, subgraphs: Subgraphs) -> list[Known] | None:
    """None for an operator that is not known to have subgraphs."""
    own_rule, attributes = _RULES.get(call.op_type, (None, []))
    held = sorted(attribute.name for attribute in call.attributes for _ in attribute.graphs)
    if own_rule is None or call.domain != DEFAULT_DOMAIN or held != attributes:
        return None
    return own_rule(call, subgraphs)


def _outputs(graph: TracedGraph) -> list[Known]:
    return [edge.known for edge in graph.outputs]


def _if(call: Call, subgraphs: Subgraphs) -> list[Known]:
    condition = scalar(call.input(0))
    branches = {
        attribute.name: subgraphs.trace(attribute.name, [])
        for attribute in call.attributes
        if attribute.graphs
    }
    if condition is None:
        for branch in branches.values():
            branch.repeats = UNKNOWN_REPEATS
        return [merge(pair) for pair in zip(*map(_outputs, branches.values()), strict=False)]
    branches["else_branch" if condition else "then_branch"].repeats = Repeats(0, exact=True)
    return _outputs(branches["then_branch" if condition else "else_branch"])


def _loop(call: Call, subgraphs: Subgraphs) -> list[Known]:
    initial = [known or Known() for known in call.inputs[2:]]
    # The counter is a scalar, but ONNX Runtime gives it one axis if the body declares that, as PyTorch's may.
    ports = next(each.graphs[0].inputs for each in call.attributes if each.graphs)
    is_list = bool(ports) and from_type(ports[0].type).shape == (1,)
    counter = Known("int64", (1,) * is_list, static=ALWAYS)
    body, carried = settle_carried(
        lambda state: subgraphs.trace("body", [counter, _TRUE, *state]),
        initial,
        first_input=2,
        first_output=1,
    )
    results = _outputs(body)
    limit = scalar(call.input(0))
    starts = scalar(call.input(1)) if call.input(1) else 1
    if starts == 0 or (limit is not None and limit <= 0):
        body.repeats = Repeats(0, exact=True)
    elif starts is None or (limit is None and call.input(0)):
        body.repeats = UNKNOWN_REPEATS
    else:
        body.repeats = _trips_once_started(limit, counted_trips(body, initial))
    trips = body.repeats.times if body.repeats.exact else None
    finals = results[1 : 1 + len(initial)] if body.repeats.times else carried
    return [known.without_data() for known in finals] + [
        _stacked(each, trips) for each in results[1 + len(initial) :]
    ]


def _trips_once_started(limit: int | None, counted: float | None) -> Repeats:
    """`counted` is when the body's own condition ends the loop."""
    if counted is None:
        return Repeats(1, exact=limit == 1)
    trips = min(counted, limit or math.inf)
    return Repeats(1, exact=False) if trips > LARGEST_INTEGER else Repeats(int(trips), exact=True)


def _scan(call: Call, subgraphs: Subgraphs) -> list[Known] | None:
    scanned = call.attribute("num_scan_inputs")
    is_batched = call.schema is None or call.schema.since_version < 9
    if is_batched or not isinstance(scanned, int) or not 0 < scanned <= len(call.inputs):
        return None
    inputs = [known or Known() for known in call.inputs]
    initial, slices, trips = inputs[:-scanned], [], None
    for index, known in enumerate(inputs[-scanned:]):
        shape = list(known.shape or ())
        if shape:
            length = shape.pop(_axis(call, "scan_input_axes", index) % len(shape))
            trips = trips if length is None else length
        slices.append(Known(known.dtype, tuple(shape) if known.shape else None, static=known.static))
    body, _ = settle_carried(
        lambda state: subgraphs.trace("body", [*state, *slices]), initial, first_input=0, first_output=0
    )
    body.repeats = UNKNOWN_REPEATS if trips is None else Repeats(trips, exact=True)
    results = _outputs(body)
    return [known.without_data() for known in results[: len(initial)]] + [
        _stacked(known, trips, _axis(call, "scan_output_axes", index))
        for index, known in enumerate(results[len(initial) :])
    ]


def _axis(call: Call, name: str, index: int) -> int:
    axes = call.attribute(name)
    return axes[index] if isinstance(axes, list) and index < len(axes) and isinstance(axes[index], int) else 0


def _stacked(known: Known, trips: int | None, axis: int = 0) -> Known:
    if known.shape is None or trips == 0:
        return Known(known.dtype)
    shape = list(known.shape)
    shape.insert(axis % (len(shape) + 1), trips)
    return tensor(known.dtype, shape)


_RULES: dict[str, tuple[Callable[[Call, Subgraphs], list[Known] | None], list[str]]] = {
    "If": (_if, ["else_branch", "then_branch"]),
    "Loop": (_loop, ["body"]),
    "Scan": (_scan, ["body"]),
}


# Trace the subgraphs that one node holds in its attributes, and work out the node's outputs from them.


# Traces a subgraph, given the name of the attribute that holds it and its inputs.
TraceSubgraph = Callable[[SourceGraph, str, Sequence[Known]], TracedGraph]


class NodeSubgraphs:
    """`rewind` takes back everything that has been traced for this node."""

    def __init__(self, step: Step, trace_subgraph: TraceSubgraph, rewind: Callable[[], None]) -> None:
        self._step = step
        self._trace_subgraph = trace_subgraph
        self._rewind = rewind
        self._traced: dict[tuple[str, int], TracedGraph] = {}

    def infer_outputs(self, intern: Interner) -> list[Known]:
        """Trace the subgraphs and return the node's outputs: none if its operator is unknown."""
        step = self._step
        results = infer_control_flow(step.call(), self)
        if results is None:
            self.trace_as_declared()
            step.gap = Gap("unknown_operator")
            return []
        self._record_in_step()
        inner = [edge.known for graph in self._traced.values() for edge in graph.outputs]
        if problem := self._every_branch_fails():
            step.gap = Gap("invalid", problem)
        elif all(known.complete for known in inner) and not all(known.complete for known in results):
            step.gap = Gap("data_dependent")

        used = [edge.known for edge in step.inputs if edge] + inner
        constant = min([known.constant for known in used], default=NEVER)
        # A trip count or a condition that is known only at these dims or values makes the shapes so too.
        rests_on_dims = any(WHEN_FIXED in (known.static, known.constant) for known in used)
        rests_on_dims |= any(known.constant == NEVER and known.data is not None for known in used)
        static = WHEN_FIXED if rests_on_dims else ALWAYS
        return [intern(known, constant, static if known.complete else NEVER) for known in results]

    def trace(self, attribute: str, inputs: Sequence[Known]) -> TracedGraph:
        """Trace the subgraph of an If, Loop or Scan. Tracing the same one again replaces the earlier result."""
        if (attribute, 0) in self._traced:
            self._rewind()
        source = next(
            each.graphs[0] for each in self._step.attributes if each.name == attribute and each.graphs
        )
        self._traced[attribute, 0] = self._trace_subgraph(source, attribute, inputs)
        return self._traced[attribute, 0]

    def trace_as_declared(self) -> None:
        """Trace every subgraph at the input types that it declares."""
        counts: Counter[str] = Counter()
        for attribute in self._step.attributes:
            for source in attribute.graphs:
                inputs = [from_type(port.type) for port in source.inputs]
                graph = self._trace_subgraph(source, attribute.name, inputs)
                graph.repeats = UNKNOWN_REPEATS
                self._traced[attribute.name, counts[attribute.name]] = graph
                counts[attribute.name] += 1
        self._record_in_step()

    def _every_branch_fails(self) -> str | None:
        """Return why an If cannot run whichever branch it takes. A branch that is known to run speaks for itself."""
        branches = list(self._traced.values())
        if self._step.node.op_type != "If" or any(
            each.repeats.exact or not each.failure for each in branches
        ):
            return None
        failure = branches[0].failure
        assert failure is not None
        assert failure.gap is not None
        return f"neither branch can run, the first because {failure.gap.detail}"[:400]

    def _record_in_step(self) -> None:
        step = self._step
        step.graphs = tuple(graph.record.id for graph in self._traced.values())
        references: dict[str, list[Json]] = defaultdict(list)
        for (name, _), graph in self._traced.items():
            references[name].append({"graph": graph.record.id})
        step.node.attributes = {attribute.name: attribute.value for attribute in step.attributes}
        for name, listed in references.items():
            step.node.attributes[name] = listed[0] if len(listed) == 1 else listed
