"""Peak activation memory: the most bytes of non-constant tensors alive at once, without fusion or reuse.

Working memory is that peak with the model's inputs and outputs held throughout, as a caller holds them.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec import Struct

from onnxray.analysis.operators.known import ALWAYS, Known
from onnxray.analysis.reading.attributes import bounded
from onnxray.analysis.tracing.trace import Repeats, Step, Trace, TracedGraph
from onnxray.report.dtypes import DTYPES
from onnxray.report.graph import Value
from onnxray.report.structure import LiveTensor, PeakMemory

_LISTED_TENSORS = 20


class _Life(Struct, gc=False):
    value: Value
    bytes: int
    born: int  # Positions in its graph.
    last_used: int


@dataclass
class _Peak:
    bytes: int = 0
    step: Step | None = None
    alive: list[_Life] = field(default_factory=list)
    outer: list[Value] = field(default_factory=list)  # What the graph reads from further out.
    between_ports: int = 0  # The most bytes alive at once, leaving out the model's inputs and outputs.


class Memory(NamedTuple):
    peak: PeakMemory
    working_bytes: int | None


def measure_memory(trace: Trace) -> Memory:
    meter = _Meter(trace)
    main = trace.graphs[0]
    ports = {id(edge.value): edge for edge in (*main.inputs, *main.outputs) if edge.known.constant != ALWAYS}
    peak = meter.graph(main, set(ports))
    # The figures at sizes that the model cannot run at are never the whole story.
    complete = meter.complete and main.failure is None
    if not peak.bytes and not complete:
        return Memory(PeakMemory(None, False, None, None, 0, []), None)
    largest = sorted(peak.alive, key=lambda life: -life.bytes)[:_LISTED_TENSORS]
    tensors = [
        LiveTensor(e.value.name, e.value.dtype, e.value.shape, e.bytes, e.value.producer) for e in largest
    ]
    node = trace.listed_step(peak.step).node if peak.step else None
    node_id, name = (node.id, node.name) if node else (None, None)
    working_bytes = peak.between_ports + sum(meter.bytes_of(edge.known) for edge in ports.values())
    return Memory(
        PeakMemory(bounded(peak.bytes), complete, node_id, name, len(peak.alive), tensors),
        bounded(working_bytes),
    )


class _Meter:
    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._sizes: dict[Known, int] = {}
        self.complete = True

    def graph(self, graph: TracedGraph, ports: set[int]) -> _Peak:
        """`ports` has the id() of each of its values that is an input or an output of the model."""
        peak = _Peak()
        lives = {id(edge.value): _Life(edge.value, self.bytes_of(edge.known), 0, -1) for edge in graph.inputs}
        inner: dict[int, _Peak] = {}
        inner_between_ports: dict[int, int] = {}

        def use(values: list[Value], position: int) -> None:
            for value in values:
                if life := lives.get(id(value)):
                    life.last_used = position
                elif graph.record.id and value.constant != "always":
                    peak.outer.append(value)

        for position, step in enumerate(graph.steps):
            use(step.node.inputs, position)
            for graph_id in step.graphs:
                held = self._trace.graphs[graph_id]
                if held.repeats != Repeats(0, exact=True):
                    nested = self.graph(held, _ports_within(step, held, ports))
                    inner_between_ports[position] = max(
                        nested.between_ports, inner_between_ports.get(position, 0)
                    )
                    use(nested.outer, position)
                    inner[position] = max(nested, inner.get(position, nested), key=lambda each: each.bytes)
            for edge in step.outputs:
                if edge.known.constant != ALWAYS and edge.value.name:
                    lives[id(edge.value)] = _Life(edge.value, self.bytes_of(edge.known), position, position)
        use(graph.record.outputs, max(0, len(graph.steps) - 1))
        used = [life for life in lives.values() if life.last_used >= 0]
        _find_peak(peak, graph.steps, used, inner)
        between = [life for life in used if id(life.value) not in ports]
        peak.between_ports = _highest(len(graph.steps), between, inner_between_ports).bytes
        return peak

    def bytes_of(self, known: Known) -> int:
        if known not in self._sizes:
            size = 0
            for each in (known,) if known.items is None else known.items:
                dtype, count = DTYPES.get(each.dtype or ""), each.elements
                if dtype and dtype.bits and count is not None:
                    size += dtype.bytes_for(count)
                else:
                    self.complete = False
            self._sizes[known] = bounded(size)
        return self._sizes[known]


def _ports_within(step: Step, graph: TracedGraph, ports: set[int]) -> set[int]:
    """Return the outputs of a branch or a function's body that become outputs of the model."""
    if step.node.op_type != "If" and graph.record.kind != "function":
        return set()
    pairs = zip(graph.record.outputs, step.node.outputs, strict=False)
    return {id(inner) for inner, outer in pairs if id(outer) in ports}


class _Highest(NamedTuple):
    bytes: int
    position: int
    is_inside: bool  # Of the subgraph or function that the node there runs.


def _highest(steps: int, lives: list[_Life], inner_bytes: dict[int, int]) -> _Highest:
    born, freed, made = ([0] * max(1, steps) for _ in range(3))
    for life in lives:
        (born if life.value.producer is None else made)[life.born] += life.bytes
        freed[life.last_used] += life.bytes
    alive = 0
    highest = _Highest(0, 0, is_inside=False)
    for position, outputs in enumerate(made):
        alive += born[position]
        # While a subgraph or a function's body runs, its node's outputs do not exist yet.
        is_inside = position in inner_bytes and inner_bytes[position] > outputs
        total = alive + (inner_bytes[position] if is_inside else outputs)
        if total > highest.bytes:
            highest = _Highest(total, position, is_inside)
        alive += outputs - freed[position]
    return highest


def _find_peak(peak: _Peak, steps: list[Step], lives: list[_Life], inner: dict[int, _Peak]) -> None:
    inner_bytes = {position: nested.bytes for position, nested in inner.items()}
    peak.bytes, at, is_inside = _highest(len(steps), lives, inner_bytes)
    peak.step = steps[at] if steps else None
    peak.alive = [life for life in lives if life.born <= at <= life.last_used and life.bytes]
    if is_inside:
        older = [life for life in peak.alive if life.born < at or life.value.producer is None]
        peak.step, peak.alive = inner[at].step or peak.step, older + inner[at].alive
