"""A model's figures at other input sizes and values, without scanning its weights again."""

from collections.abc import Mapping
from pathlib import Path

from onnxray.analysis.facts import Facts
from onnxray.analysis.figures.cost import count_macs
from onnxray.analysis.figures.memory import measure_memory
from onnxray.analysis.figures.structure import at_sizes
from onnxray.analysis.findings import find_problems
from onnxray.analysis.limits import Limits
from onnxray.analysis.reading.reader import open_model
from onnxray.analysis.tracing.binding import bind_inputs
from onnxray.analysis.tracing.memo import Memo
from onnxray.analysis.tracing.trace import release
from onnxray.analysis.tracing.tracer import Tracer
from onnxray.garbage import without_garbage_collection
from onnxray.modelfile.skeleton import read_skeleton
from onnxray.report import Report
from onnxray.report.scenarios import Scenario, ScenarioFigures

_FINDINGS_OF_SIZES = ("unknown_dim", "shape_error", "assumed_dims_unfit")
_DEFAULT_LIMITS = Limits()


@without_garbage_collection()
def analyze_scenarios(
    model: Path,
    data: Mapping[str, Path],
    report: Report,
    scenarios: Mapping[str, Scenario],
    *,
    limits: Limits = _DEFAULT_LIMITS,
) -> dict[str, ScenarioFigures]:
    """Return the figures of each scenario. `report` is the model's own, and the files are as for `analyze_files`.

    It reads the graph once and only those weights that decide a shape.
    """
    if not scenarios:
        return {}
    skeleton = read_skeleton(model, limits.max_nodes)
    figures = {}
    with open_model(model, skeleton, data, limits.max_depth) as opened:
        source = opened.model
        for stored, scanned in zip(source.tensors, report.tensors, strict=False):
            stored.record.hash, stored.record.statistics = scanned.hash, scanned.statistics
        memo = Memo(opened.payloads)
        for name, scenario in scenarios.items():
            binding = bind_inputs(
                source.inputs, scenario.dims, scenario.shapes, scenario.values, source.item_dims
            )
            binding = binding.with_pins(report.summary.pinned_dims)
            trace = Tracer(source, binding, memo, opened.reader, limits.max_nodes).run()
            summary = at_sizes(report.summary, binding, trace, count_macs(trace), measure_memory(trace))
            facts = Facts(skeleton, source, binding, trace, report.tensors, report.structure, report.size)
            figures[name] = ScenarioFigures(summary, find_problems(facts, _FINDINGS_OF_SIZES))
            release(trace.steps)
    return figures
