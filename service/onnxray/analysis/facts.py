"""Everything that the analysis has worked out, as the rules for findings and savings see it."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from onnxray.analysis.reading.source import SourceModel
from onnxray.analysis.trace import Step, Trace
from onnxray.analysis.tracing.binding import Binding
from onnxray.analysis.weights.duplicates import Duplicate
from onnxray.modelfile.skeleton import Skeleton
from onnxray.report.size import Size
from onnxray.report.structure import Structure
from onnxray.report.tensors import StoredTensor


@dataclass
class Facts:
    skeleton: Skeleton
    model: SourceModel
    binding: Binding
    trace: Trace
    tensors: list[StoredTensor]
    duplicates: list[Duplicate]
    unreferenced: Mapping[str, int]  # Bytes, by data file.
    structure: Structure
    size: Size

    @cached_property
    def steps_by_operator(self) -> dict[tuple[str, str], list[Step]]:
        """By domain and operator type."""
        steps = defaultdict(list)
        for step in self.trace.steps:
            steps[step.node.domain, step.node.op_type].append(step)
        return dict(steps)

    @cached_property
    def unused_tensors(self) -> list[StoredTensor]:
        """Those that no node reads and no graph puts out."""
        put_out = {value.tensor for graph in self.trace.graphs for value in graph.record.outputs}
        return [tensor for tensor in self.tensors if not tensor.users and tensor.id not in put_out]
