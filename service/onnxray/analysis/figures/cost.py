"""Add up multiply-accumulates through loops, branches and function calls."""

from typing import NamedTuple

from onnxray.analysis.operators.costs import COST_RULES, has_uncounted_work
from onnxray.analysis.operators.known import BROKEN_NODE_ERRORS, InvalidNodeError
from onnxray.analysis.reading.attributes import bounded
from onnxray.analysis.tracing.trace import Repeats, Step, Trace, TracedGraph


class Total(NamedTuple):
    macs: int
    complete: bool  # If false, `macs` is a lower bound.

    @property
    def reported(self) -> int | None:
        """A lower bound of 0 says nothing, so it is reported as unknown."""
        return self.macs if self.macs or self.complete else None


def count_macs(trace: Trace) -> Total:
    """Also gives each node its share. The total is never complete at sizes that the model cannot run at."""
    main = trace.graphs[0]
    total = _Counter(trace).graph(main, Repeats(1, exact=True))
    return Total(total.macs, total.complete and main.failure is None)


class _Counter:
    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._by_signature: dict[int, int | None] = {}
        self._once: dict[int, Total] = {}

    def graph(self, graph: TracedGraph, repeats: Repeats) -> Total:
        macs, complete = 0, True
        for step in graph.steps:
            if step.graphs:
                total = self._holder(step, repeats)
            elif (own := self._own(step)) != 0:
                total = _assign(step, own, repeats)
            else:
                continue
            macs, complete = macs + total.macs, complete and total.complete
        return Total(bounded(macs), complete)

    def _holder(self, step: Step, repeats: Repeats) -> Total:
        graphs = [self._trace.graphs[index] for index in step.graphs]
        own_repeats = [graph.repeats for graph in graphs]
        if step.node.op_type == "If" and len(graphs) == 2 and not own_repeats[0].exact:
            # One of the branches runs, so the cheaper is a lower bound, and exact if they cost the same.
            first, second = (self._cost_of_one_run(graph) for graph in graphs)
            own_repeats = [
                Repeats(1, exact=first == second and first.complete),
                Repeats(0, exact=first == second),
            ]
            own_repeats = own_repeats if first.macs <= second.macs else own_repeats[::-1]
        totals = [
            self.graph(graph, _times(repeats, each)) for graph, each in zip(graphs, own_repeats, strict=True)
        ]
        if graphs[-1].record.kind == "function":
            _record(step, totals[-1])
        elif (own := self._own(step)) != 0:
            totals.append(_assign(step, own, repeats))
        return Total(bounded(sum(each.macs for each in totals)), all(each.complete for each in totals))

    def _cost_of_one_run(self, graph: TracedGraph) -> Total:
        if graph.record.id not in self._once:
            self._once[graph.record.id] = self.graph(graph, Repeats(1, exact=True))
        return self._once[graph.record.id]

    def _own(self, step: Step) -> int | None:
        if step.signature not in self._by_signature:
            self._by_signature[step.signature] = _by_rule(step)
        return self._by_signature[step.signature]


def _by_rule(step: Step) -> int | None:
    node = step.node
    rule = COST_RULES.get((node.domain, node.op_type))
    if rule is None:
        return None if step.recursive or has_uncounted_work(node.domain, node.op_type) else 0
    if step.is_invalid:
        return None
    try:
        macs = rule(step.call(), step.outputs[0].known)
    except (InvalidNodeError, *BROKEN_NODE_ERRORS):
        return None
    return macs if macs is None or macs >= 0 else None


def _times(outer: Repeats, inner: Repeats) -> Repeats:
    never = Repeats(0, exact=True)
    if never in (outer, inner):
        return never
    return Repeats(bounded(outer.times * inner.times), outer.exact and inner.exact)


def _assign(step: Step, own: int | None, repeats: Repeats) -> Total:
    is_complete = repeats.exact and (own is not None or repeats.times == 0)
    return _record(step, Total(bounded((own or 0) * repeats.times), is_complete))


def _record(step: Step, total: Total) -> Total:
    step.node.macs, step.node.macs_complete = total.reported, total.complete
    return total
