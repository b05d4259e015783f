"""What is computed from reports that are too large for the web process."""

from functools import partial
from typing import Any

from onnxray.registry.jobs.results import Result
from onnxray.registry.reports.computing import Computation
from onnxray.registry.reports.diffs import DIFF
from onnxray.registry.reports.graph_outline import GRAPH_OUTLINE
from onnxray.registry.reports.stored import SAVING_TENSORS
from onnxray.registry.reports.team_verdicts import TEAM_VERDICTS
from onnxray.registry.versions.verdicts import VERDICT
from onnxray_workers.kind import Context, Kind, Task, register

COMPUTATIONS: list[Computation[Any]] = [DIFF, GRAPH_OUTLINE, SAVING_TENSORS, TEAM_VERDICTS, VERDICT]


def prepare(computation: Computation[Any], context: Context) -> Task[Result]:
    return computation.prepare(context.registry, context.claim.job)


for _computation in COMPUTATIONS:
    register(Kind(_computation.name, partial(prepare, _computation), Result))
