"""How figures move over a model's versions. Places are in percent, so that one drawing fits any width."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

from onnxray.compare.figures import Figure, analysed_shape, size_differences
from onnxray.compare.records import FigureChange
from onnxray.registry.records import Version
from onnxray.report.runs import LOCAL_RUNNER, Comparison, Run
from onnxray.report.structure import Summary
from onnxray.text.units import SMALLEST_PERCENT, format_milliseconds, format_share


@dataclass(frozen=True)
class Delta:
    """How a figure moved, in words."""

    direction: str  # "up", "down", "same" or "unknown".
    amount: str
    share: str = ""
    partial: bool = False  # A side is a lower bound.
    note: str = ""
    signed_share: str = ""  # Empty for a change too small to write as a percentage.


def delta_of(figure: Figure, change: FigureChange) -> Delta:
    if change.delta is None:
        return Delta("unknown", "unknown")
    moved = figure.movement(change)
    if moved is None:
        return Delta("same", "no change", partial=not change.complete)
    direction, sign = ("up", "+") if change.delta > 0 else ("down", "−")
    is_tiny = abs(change.delta) < (change.base or 0) * SMALLEST_PERCENT / 100
    signed_share = sign + moved.share if moved.share and not is_tiny else ""
    return Delta(direction, sign + moved.amount, moved.share, not change.complete, signed_share=signed_share)


def delta_between(figure: Figure, base: Summary, head: Summary) -> Delta:
    if reason := why_incomparable(figure, base, head):
        return Delta("unknown", "other sizes", note=f"The two do not compare: {reason}.")
    return delta_of(figure, figure.change(base, head))


def why_incomparable(figure: Figure, base: Summary, head: Summary) -> str | None:
    """Describes an input size or value that differs, if the figure depends on those.

    It needs only the summaries, so a list of versions decodes no report.
    """
    if not figure.completeness:
        return None
    shapes = [
        {port.name: analysed_shape(port, summary) for port in summary.inputs} for summary in (base, head)
    ]
    found = next(size_differences(base, head, *shapes), None)
    return f"{found.subject} went from {found.base} to {found.head}" if found else None


_LABEL_CHARACTERS = 10
_DATE = re.compile(r"20\d\d[-._]?[01]\d[-._]?[0-3]\d")


@dataclass(frozen=True)
class Point:
    version: Version
    value: int
    complete: bool
    x: float
    y: float  # From the top.


@dataclass(frozen=True)
class Segment:
    start: Point
    end: Point
    comparable: bool  # False where the two were computed at different input sizes.


@dataclass(frozen=True)
class Chart:
    figure: Figure
    top: int  # The axis runs from zero to this.
    points: list[Point]
    segments: list[Segment]


def chart(figure: Figure, versions: Sequence[Version]) -> Chart:
    """`versions` are newest first. One whose figure is unknown leaves a gap."""
    analysed = [(version, version.summary) for version in reversed(versions) if version.summary]
    values = [figure.value(summary) for _, summary in analysed]
    top = round(axis_top(max([1, *(value or 0 for value in values)])))
    places: list[Point | None] = []
    for index, ((version, summary), value) in enumerate(zip(analysed, values, strict=True)):
        complete = figure.is_complete(summary)
        if value is None or not (value or complete):  # At least nothing is unknown, and not zero.
            places.append(None)
        else:
            places.append(Point(version, value, complete, across(index, len(values)), down(value, top)))
    segments = [
        Segment(start, end, why_incomparable(figure, before, after) is None)
        for (start, end), ((_, before), (_, after)) in zip(pairwise(places), pairwise(analysed), strict=True)
        if start and end
    ]
    return Chart(figure, top, [point for point in places if point], segments)


def across(index: int, count: int) -> float:
    return round(100 * index / (count - 1), 2) if count > 1 else 50


def down(value: float, top: float) -> float:
    return round(100 - 100 * value / top, 2)


def axis_top(highest: float) -> float:
    """Rounds a positive number up to one whose half reads well too."""
    power = 10.0 ** math.floor(math.log10(highest))
    return next((step * power for step in (2, 4, 6, 8) if step * power >= highest), 10 * power)


def axis_labels(labels: Sequence[str]) -> list[str]:
    """Returns the first and the last label, each cut down to a part that tells it from the other."""
    if len(labels) < 2:
        return list(labels)
    return [_telling_part(labels[0], labels[-1]), _telling_part(labels[-1], labels[0])]


def _telling_part(label: str, other: str) -> str:
    """Returns its date, if the other has not the same, or else the place where the two first differ."""
    if len(label) <= _LABEL_CHARACTERS + 1:
        return label
    date = _DATE.search(label)
    if date and date[0] not in other and not label.isalnum():
        start, end = date.span()
    else:
        shared = next(
            (index for index, letter in enumerate(label) if other[index : index + 1] != letter), len(label)
        )
        end = min(len(label), shared + _LABEL_CHARACTERS)
        start = end - _LABEL_CHARACTERS
    return ("…" if start else "") + label[start:end] + ("…" if end < len(label) else "")


# What runs measured over a model's versions, for each runner.
#
# No line joins the points. An error or a ratio is against that run's own base, and a time holds only for the moment
# and the machine of its run.


@dataclass(frozen=True)
class Reading:
    value: float
    against: str | None = None
    interval: tuple[float, float] | None = None


@dataclass(frozen=True)
class RunMetric:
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
    measure: RunMetric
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
    if run.is_emulated:
        return None
    if run.against is None or run.against.same_files or (ratio := run.against.latency_ratio) is None:
        return None
    return Reading(ratio.value, run.against.version, (ratio.low, ratio.high))


_MEASURES = (
    RunMetric(
        "Output error",
        "Each against its own baseline.",
        lambda run: _error(run.against, run.against.version) if run.against else None,
        format_share,
        least_top=0.001,
    ),
    RunMetric(
        "Error against the expected",
        "Each against its samples.",
        lambda run: _error(run.expected, "the expected outputs"),
        format_share,
        least_top=0.001,
    ),
    RunMetric(
        "Latency ratio",
        "Each timed in turns with its baseline. Bars are 95% intervals.",
        _ratio,
        lambda ratio: f"{ratio:.2f}×",
        least_top=2,
    ),
    RunMetric(
        "Latency",
        "A rough guide: it varies with the load and the inputs of each run.",
        lambda run: Reading(run.latency_ms.median) if run.latency_ms and not run.is_emulated else None,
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


def _chart(measure: RunMetric, versions: Sequence[Version], runs: Mapping[int, Run]) -> RunChart | None:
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
