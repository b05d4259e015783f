"""What runs measured over a model's versions, for each runner.

No line joins the points. An error or a ratio is against that run's own base, and a time holds only for the
moment and the machine of its run.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from onnxray.registry.records import Version
from onnxray.report.runs import LOCAL_RUNNER, Comparison, Run
from onnxray.text.units import format_milliseconds, format_share
from onnxray.web.dashboard.charts import across, axis_top, down


@dataclass(frozen=True)
class Reading:
    value: float
    against: str | None = None
    interval: tuple[float, float] | None = None


@dataclass(frozen=True)
class Measure:
    title: str
    note: str
    read: Callable[[Run], Reading | None]
    show: Callable[[float], str]
    least_top: float  # Keeps noise from filling the chart.


@dataclass(frozen=True)
class RunPoint:
    version: Version
    run: Run
    x: float
    reading: Reading | None  # None where the model did not load or run.


@dataclass(frozen=True)
class RunChart:
    measure: Measure
    top: float
    points: list[RunPoint]

    def y(self, value: float) -> float:
        return down(value, self.top)


@dataclass(frozen=True)
class RunnerCharts:
    runner: str
    scenario: str | None
    charts: list[RunChart]


def _error(comparison: Comparison | None, against: str | None) -> Reading | None:
    if comparison is None or comparison.relative_error is None:
        return None
    return Reading(comparison.relative_error, against)


def _ratio(run: Run) -> Reading | None:
    if run.against is None or run.against.same_files or (ratio := run.against.latency_ratio) is None:
        return None
    return Reading(ratio.value, run.against.version, (ratio.low, ratio.high))


_MEASURES = (
    Measure(
        "Output error",
        "Each against its own baseline.",
        lambda run: _error(run.against, run.against.version) if run.against else None,
        format_share,
        least_top=0.001,
    ),
    Measure(
        "Error against the expected",
        "Each against its samples.",
        lambda run: _error(run.expected, "the expected outputs"),
        format_share,
        least_top=0.001,
    ),
    Measure(
        "Latency ratio",
        "Each timed in turns with its baseline. Bars are 95% intervals.",
        _ratio,
        lambda ratio: f"{ratio:.2f}×",
        least_top=2,
    ),
    Measure(
        "Latency",
        "A rough guide: it varies with the load and the inputs of each run.",
        lambda run: Reading(run.latency_ms.median) if run.latency_ms else None,
        format_milliseconds,
        least_top=0.001,
    ),
)


def runner_charts(versions: Sequence[Version], runs: Mapping[str, Sequence[Run]]) -> list[RunnerCharts]:
    """Returns the charts of each runner and scenario. `versions` are oldest first, and each one's runs best first."""
    series: dict[tuple[str, str | None], dict[int, Run]] = {}
    for index, version in enumerate(versions):
        for run in runs.get(version.version, ()):
            if run.outcome not in (None, "not_tried"):
                series.setdefault((run.runner, run.scenario), {}).setdefault(index, run)
    groups = []
    for (runner, scenario), own in series.items():
        charts = [chart for measure in _MEASURES if (chart := _chart(measure, versions, own))]
        if charts:
            groups.append(RunnerCharts(runner, scenario, charts))
    return sorted(
        groups, key=lambda group: (group.runner != LOCAL_RUNNER, group.runner, group.scenario or "")
    )


def _chart(measure: Measure, versions: Sequence[Version], runs: Mapping[int, Run]) -> RunChart | None:
    points = [
        RunPoint(versions[index], run, across(index, len(versions)), reading)
        for index, run in runs.items()
        if (reading := measure.read(run)) or run.outcome != "ran"
    ]
    readings = [point.reading for point in points if point.reading]
    if not readings:
        return None
    highest = max(max([reading.value, *(reading.interval or ())]) for reading in readings)
    return RunChart(measure, axis_top(max(highest, measure.least_top)), points)
