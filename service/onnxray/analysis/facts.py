"""Everything that the analysis has worked out, as the rules for findings and savings see it."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from onnxray.analysis.operators.roles import PREPARING, OperandSlot
from onnxray.analysis.reading.source import SourceModel
from onnxray.analysis.tracing.binding import Binding
from onnxray.analysis.tracing.pinning import Pin
from onnxray.analysis.tracing.trace import Origin, Step, Trace
from onnxray.analysis.weights import Duplicate
from onnxray.modelfile.skeleton import Skeleton
from onnxray.report import size
from onnxray.report.graph import StoredTensor
from onnxray.report.size import Size
from onnxray.report.structure import Structure


@dataclass
class Facts:
    skeleton: Skeleton
    model: SourceModel
    binding: Binding
    trace: Trace
    tensors: list[StoredTensor]
    structure: Structure
    size: Size
    # A scenario, which only traces the model again, has none of these.
    pins: Sequence[Pin] = ()
    duplicates: Sequence[Duplicate] = ()
    unreferenced: Mapping[str, int] = field(default_factory=dict)  # Bytes, by data file.
    checker_objection: str | None = None

    @cached_property
    def steps_by_operator(self) -> dict[tuple[str, str], list[Step]]:
        """By domain and operator type."""
        steps = defaultdict(list)
        for step in self.trace.steps:
            steps[step.node.domain, step.node.op_type].append(step)
        return dict(steps)

    def roles(self, constant: Origin) -> list[OperandSlot]:
        """Return each real use of a constant, looking through casts, reshapes and function calls."""
        roles = []
        pending = list(self._readers_of_constants.get(constant, ()))
        while pending:
            step, position = pending.pop()
            if step.node.op_type in PREPARING and position == 0:
                pending += self._readers_of_constants.get(step, ())
            elif not step.graphs:
                roles.append(OperandSlot(step.node.domain, step.node.op_type, position))
        return roles

    @cached_property
    def _readers_of_constants(self) -> dict[Origin | None, list[tuple[Step, int]]]:
        readers = defaultdict(list)
        for step in self.trace.steps:
            for position, edge in enumerate(step.inputs):
                if edge and edge.value.constant != "never":
                    readers[edge.origin].append((step, position))
        return readers

    @cached_property
    def unused_tensors(self) -> list[StoredTensor]:
        return size.unread(self.tensors, (graph.record for graph in self.trace.graphs))
