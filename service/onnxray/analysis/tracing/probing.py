"""Trace the model again at other input sizes, only as far as a question needs."""

from collections.abc import Mapping
from typing import NamedTuple

from onnxray.analysis.operators.checks import GATHERING, Agreement, agreements
from onnxray.analysis.operators.known import Known
from onnxray.analysis.tracing.memo import Memo
from onnxray.analysis.tracing.trace import Step, Trace, release
from onnxray.analysis.tracing.tracer import Tracer
from onnxray.report import ModelError

# Check cheaply that a traced model also runs at other input sizes.
#
# A trace makes several records for each node. This only passes shapes along the nodes of an earlier trace, and
# gives up at anything that needs more: a subgraph, a shape that it cannot work out, or a node that fails.


def surely_runs(trace: Trace, inputs: dict[str, Known], memo: Memo) -> bool:
    """Return True if no node fails with these inputs to the model, and False if only a whole trace can tell."""
    if len(trace.graphs) > 1:
        return False
    # Initializers are left out: they stay the same, and a step's signature covers them.
    values = dict(inputs)
    outputs_by_call: dict[object, list[Known]] = {}
    for step in trace.steps:
        source = step.source
        call = (step.signature, *map(values.get, source.inputs))
        outputs = outputs_by_call.get(call)
        if outputs is None or source.op_type in GATHERING:  # Long lists of indices are in no signature.
            outputs = _outputs(step, values, memo)
            if outputs is None:
                return False
            outputs_by_call[call] = outputs
        for slot, name in enumerate(source.outputs):
            values[name] = outputs[slot]
    return True


def _outputs(step: Step, values: dict[str, Known], memo: Memo) -> list[Known] | None:
    inputs = [
        values.get(name, edge.known) if edge else None
        for name, edge in zip(step.source.inputs, step.inputs, strict=True)
    ]
    inferred = memo.infer_at(step, inputs)
    if inferred.gap:
        return None
    for name, known in zip(step.source.outputs, inferred.outputs, strict=True):
        if name and not known.complete:
            return None
    return inferred.outputs


Sizes = Mapping[str, int | None]  # By dimension; None leaves it unknown.

# Work is counted in nodes traced. Each trace also binds the model's inputs and initializers.
_FULL_TRACES = 24
_LEAST_WORK, _MOST_EXTRA_WORK = 20_000, 200_000
_WORK_TO_START = 50


class OutOfBudgetError(Exception):
    """Enough has been traced for one analysis."""


class FailingNode(NamedTuple):
    """The first node that cannot run."""

    node_id: int
    agreements: list[Agreement]


class Prober:
    """Every method that traces can raise OutOfBudgetError."""

    def __init__(self, tracer: Tracer, trace: Trace) -> None:
        self._tracer = tracer
        self._trace = trace
        graph = tracer.model.graph
        self._work_to_start = _WORK_TO_START + len(graph.inputs) + len(graph.initializers)
        one_trace = self._work_to_start + len(trace.steps)
        self._work_left = max(_LEAST_WORK, min(_FULL_TRACES * one_trace, one_trace + _MOST_EXTRA_WORK))
        self._failures: dict[frozenset[tuple[str, int | None]], FailingNode | None] = {}
        if not tracer.binding.values:  # A size that fails at given values may work at others.
            self._failures[_key(tracer.binding.independent_dims)] = _failure(trace.graphs[0].failure)

    def first_failure(self, sizes: Sizes) -> FailingNode | None:
        """Return where the model first fails at these sizes, or None if no node is known to fail."""
        if _key(sizes) not in self._failures:
            self._trace_at(sizes, None)
        return self._failures[_key(sizes)]

    def agreement(self, sizes: Sizes, node_id: int, index: int) -> Agreement:
        """Return one of a node's agreements at these sizes. Its sizes are unknown if an earlier node fails."""
        failure = self._failures.get(_key(sizes))
        found = (
            failure.agreements if failure and failure.node_id == node_id else self._trace_at(sizes, node_id)
        )
        return found[index] if index < len(found) else Agreement(None, None)

    def _trace_at(self, sizes: Sizes, node_id: int | None) -> list[Agreement]:
        """Trace up to the first failure or the given node, and return that node's agreements."""
        if self._work_left <= 0:
            raise OutOfBudgetError
        tracer = self._tracer.at(self._tracer.binding.resized(sizes))
        if node_id is None and surely_runs(self._trace, tracer.bound_inputs(), tracer.memo):
            self._work_left -= self._work_to_start + len(self._trace.steps)
            self._failures[_key(sizes)] = None
            return []
        last = None if node_id is None else self._trace.listed_step(self._trace.steps[node_id]).node.id
        try:
            steps, failed = tracer.run_until_failure(last)
        except ModelError as error:  # Loops can take more rounds at these sizes, and pass the limit on nodes.
            raise OutOfBudgetError from error
        self._work_left -= self._work_to_start + len(steps)
        if failed or node_id is None:
            self._failures[_key(sizes)] = _failure(failed)
        watched = next((step for step in steps if step.node.id == node_id), None)
        release(steps)
        return agreements(watched.call()) if watched else []


def _key(sizes: Sizes) -> frozenset[tuple[str, int | None]]:
    return frozenset(sizes.items())


def _failure(step: Step | None) -> FailingNode | None:
    return None if step is None else FailingNode(step.node.id, agreements(step.call()))
