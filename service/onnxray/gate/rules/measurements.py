"""The limits on what a run measures: its outputs, decisions, accuracy, latency and memory.

A new one is a function and a line of `LIMITS`. `outputs` compares a run's outputs with another version's,
and `expected` with those that the samples hold.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from onnxray.gate.causes.naming import recorded_causes, slowdown_causes, suspect_causes
from onnxray.gate.rules.base import Outcome, broken, doubtful, holds, unchecked
from onnxray.gate.verdict import Breach, Cause
from onnxray.report.runs import LOCAL_RUNNER, Comparison, OutputComparison, Run
from onnxray.text.units import format_bytes, format_cosine, format_milliseconds, format_percent

# Processors round differently, so the same model's error may be this much larger in a later run.
_ERROR_DRIFT = 1.05
_MISMATCHES = {
    "missing": "it is missing",
    "shape": "its shape differs",
    "type": "its type differs",
    "non_finite": "one side holds NaN or infinity",
}
# How much worse the same model may measure in a later run, and still be covered by a lasting acceptance.
_LATENCY_DRIFT = 1.25
_RATIO_DRIFT = 1.03
_MEMORY_DRIFT = 1.1


@dataclass(frozen=True)
class Measure:
    bound: str  # Its field in OutputLimits.
    field: str  # Its field in an OutputComparison.
    title: str
    side: Literal["above", "below"]  # The side of the bound that breaks it.
    show: Callable[[float], str]

    def error(self, value: float) -> float:
        """The distance from a perfect match."""
        return value if self.side == "above" else 1 - value


MEASURES = (
    Measure("min_cosine", "cosine", "cosine", "below", format_cosine),
    Measure("max_relative_error", "relative_error", "relative error", "above", format_percent),
    Measure("min_agreement", "agreement", "agreement", "below", format_percent),
)
_KEPT = Measure("min_kept", "share", "share kept", "below", format_percent)


def _against_version(measure: Measure, run: Run, bound: float) -> Outcome:
    if run.against is None:
        return _without_other_version(run)
    if run.against.same_files:
        return holds(f"The files are the same as those of {run.against.version}.")
    reference = f"against {run.against.version} on {describe_inputs(run)}"
    outcome = _judge_outputs(measure, run.against, bound, reference, suspect_causes(run.against.suspects))
    worst = run.against.worst_inputs
    has_figures = measure is not _KEPT and run.against.relative_error is not None
    if outcome.state == "broken" and has_figures and worst and worst.variation:
        outcome = outcome.adding(f"It is furthest off on {worst.variation}.")
    is_quantized = any(finding.code == "compared_on_generated_inputs" for finding in run.findings)
    if outcome.state == "broken" and is_quantized:
        return outcome.adding("A quantized model may do better on real inputs: send some with --samples.")
    return outcome


def _against_expected(measure: Measure, run: Run, bound: float) -> Outcome:
    if run.expected is None:
        remedy = "Send samples with --samples, with an array named after each output."
        return unchecked(f"The run had no expected outputs, so the limit cannot be checked. {remedy}")
    causes = recorded_causes(run.expected.suspects)
    return _judge_outputs(measure, run.expected, bound, "against the expected outputs", causes)


def _without_other_version(run: Run) -> Outcome:
    outcome = unchecked("The run was not compared with another version, so the limit cannot be checked.")
    return outcome.adding(run.not_compared or "")


def _judge_outputs(
    measure: Measure, comparison: Comparison, bound: float, reference: str, causes: Sequence[Cause]
) -> Outcome:
    if measure is _KEPT:
        return _judge_decisions(comparison, bound, reference, causes)
    deterministic = [output for output in comparison.outputs if not output.random]
    random = [output for output in comparison.outputs if output.random]
    if not random:
        return _judge_deterministic(measure, deterministic, bound, reference, causes)
    note = f'Output "{random[0].name}" is random by design, so no limit applies to it.'
    if not deterministic:
        return doubtful(note)
    outcome = _judge_deterministic(measure, deterministic, bound, reference, causes)
    return outcome if outcome.state == "broken" else doubtful(outcome.message).adding(note)


def _judge_decisions(
    comparison: Comparison, bound: float, reference: str, causes: Sequence[Cause]
) -> Outcome:
    decisions = comparison.decisions
    if decisions is None:
        if mismatched := [output for output in comparison.outputs if output.mismatch and not output.random]:
            return _judge_deterministic(MEASURES[0], mismatched, bound, reference, causes)
        remedy = "They need samples, at least three for embeddings, and a task: name it with run.task."
        return unchecked(f"No decisions were read {reference}, so the limit cannot be checked. {remedy}")
    if decisions.share is None:
        remedy = "Send samples in which the model finds something."
        return unchecked(
            f"Checked {reference}, it {decisions.in_words}, so the limit cannot be checked. {remedy}"
        )
    shown, shown_bound = _shown_apart(_KEPT, decisions.share, bound)
    message = f"It {decisions.in_words} ({shown} agree) {reference}; the minimum is {shown_bound}."
    if not _is_beyond(_KEPT, decisions.share, bound):
        return holds(message)
    return broken(message, _breach(_KEPT, decisions.share, bound), causes)


def _judge_deterministic(
    measure: Measure, outputs: list[OutputComparison], bound: float, reference: str, causes: Sequence[Cause]
) -> Outcome:
    values: dict[str, float] = {
        output.name: value for output in outputs if (value := getattr(output, measure.field)) is not None
    }
    worst = max(values, key=lambda name: measure.error(values[name]), default=None)
    is_beyond = worst is not None and _is_beyond(measure, values[worst], bound)
    breach = _breach(measure, values[worst], bound) if worst is not None and is_beyond else Breach()

    if mismatched := [output for output in outputs if output.mismatch]:
        first = mismatched[0]
        breach.things = [f"{output.mismatch}: {output.name}" for output in mismatched]
        detail = (first.detail or _MISMATCHES.get(first.mismatch or "", "it differs")).rstrip(".")
        return broken(f'Checked {reference}, output "{first.name}" does not match: {detail}.', breach, causes)
    if worst is None:
        return unchecked(f"No output has a figure for {measure.title}, so the limit cannot be checked.")

    shown, shown_bound = _shown_apart(measure, values[worst], bound)
    place = _worst_part(measure, next(output for output in outputs if output.name == worst))
    extreme = "maximum" if measure.side == "above" else "minimum"
    message = f'Output "{worst}"{place}: {measure.title} {shown} {reference}; the {extreme} is {shown_bound}.'
    return broken(message, breach, causes) if is_beyond else holds(message)


def _worst_part(measure: Measure, output: OutputComparison) -> str:
    """Names the part whose figure stands for the output, if one does."""
    value = getattr(output, measure.field)
    parts = [
        part for part in output.parts if measure.error(value) and getattr(part, measure.field, None) == value
    ]
    return f", part {parts[0].slice}" if parts else ""


def _shown_apart(measure: Measure, value: float, bound: float) -> tuple[str, str]:
    """Writes both, with more digits if a value beyond its bound would read the same."""
    if _is_beyond(measure, value, bound) and measure.show(value) == measure.show(bound):
        return f"{value:.9g}", f"{bound:.9g}"
    return measure.show(value), measure.show(bound)


def _is_beyond(measure: Measure, value: float, bound: float) -> bool:
    if measure.side == "above":
        return value > bound
    # Rounding can leave the cosine of equal outputs a hair under 1.
    return value < bound - 1e-12


def _breach(measure: Measure, value: float, bound: float) -> Breach:
    worst_error = measure.error(value) * _ERROR_DRIFT
    worst = worst_error if measure.side == "above" else 1 - worst_error
    return Breach(value=value, limit=bound, side=measure.side, worst=worst)


def _min_accuracy(run: Run, bound: float) -> Outcome:
    if run.accuracy is None:
        return _without_accuracy(run)
    value = run.accuracy.value
    message = f"Accuracy: {run.accuracy.in_words} on {describe_inputs(run)}; the minimum is {format_percent(bound)}."
    return (
        broken(message, _breach(_KEPT, value, bound)) if _is_beyond(_KEPT, value, bound) else holds(message)
    )


def _max_accuracy_drop(run: Run, bound: float) -> Outcome:
    if run.against is None:
        return _without_other_version(run)
    if run.against.same_files:
        return holds(f"The files are the same as those of {run.against.version}.")
    change = run.against.accuracy_change
    if change is None:
        return _without_accuracy(run)
    message = (
        f"Accuracy: {change.in_words} against {run.against.version} on {describe_inputs(run)}; "
        f"the largest allowed drop is {format_percent(bound)}."
    )
    if -change.value <= bound + 1e-12:
        return holds(message)
    if -change.high <= bound:
        return doubtful(f"{message} There are too few labels to be sure.")
    breach = Breach(value=-change.value, limit=bound, worst=-change.value * _ERROR_DRIFT)
    return broken(message, breach, suspect_causes(run.against.suspects))


def _without_accuracy(run: Run) -> Outcome:
    outcome = unchecked("Accuracy: not measured, so the limit cannot be checked.")
    if run.accuracy is not None:
        return outcome.adding("The other version's classes could not be read.")
    return outcome.adding(
        run.label_fault or 'Send samples with an array "labels", which holds a class for each row.'
    )


def _emulated(title: str) -> Outcome:
    return unchecked(
        f"{title}: the device was emulated, so the limit cannot be checked. Start the runner on a real device."
    )


def _max_latency(run: Run, bound: float) -> Outcome:
    if run.is_emulated:
        return _emulated("Latency")
    if run.latency_ms is None:
        return unchecked("Latency: not measured, so the limit cannot be checked.")
    median, p90 = run.latency_ms.median, run.latency_ms.p90
    measured = f"{format_milliseconds(median)} (90th percentile {format_milliseconds(p90)})"
    message = f"Latency: {measured}; the maximum is {format_milliseconds(bound)}."
    if median <= bound:
        return holds(message)
    # The interval reaches as far below the median, by ratio, as the 90th percentile is above it.
    low = median * median / max(p90, median)
    if low <= bound:
        return doubtful(f"{message} The timings vary too much to be sure.")
    if run.latency_ms.machine_busy:
        low = min(low, run.latency_ms.idle_at_least or 0)
        if low <= bound:
            return doubtful(f"{message} Other work kept the machine busy, so the model may not be to blame.")
    worst = max(p90, median * _LATENCY_DRIFT)
    causes = slowdown_causes(run.against.latency_causes if run.against else ())
    return broken(message, Breach(value=median, limit=bound, best=low, worst=worst), causes)


def largest_ratio(increase: str) -> float:
    return 1 + float(increase.removesuffix("%")) / 100


def _max_slowdown(run: Run, bound: str) -> Outcome:
    if run.is_emulated:
        return _emulated("Latency")
    if run.against is None:
        return _without_other_version(run)
    ratio = run.against.latency_ratio
    if ratio is None:
        return unchecked("Latency: the ratio was not measured, so the limit cannot be checked.")
    limit = largest_ratio(bound)
    message = (
        f"Latency: {ratio.in_words} that of {run.against.version}; the largest allowed increase is {bound}."
    )
    if ratio.value <= limit:
        return holds(message)
    if ratio.low <= limit:
        return doubtful(f"{message} The timings vary too much to be sure.")
    breach = Breach(value=ratio.value, limit=limit, best=ratio.low, worst=ratio.high * _RATIO_DRIFT)
    return broken(message, breach, slowdown_causes(run.against.latency_causes))


def _max_memory(run: Run, bound: int) -> Outcome:
    if run.is_emulated:
        return _emulated("Measured peak memory")
    peak = run.peak_memory_bytes
    if peak is None:
        return unchecked("Measured peak memory: unknown, so the limit cannot be checked.")
    message = f"Measured peak memory: {format_bytes(peak)}; the maximum is {format_bytes(bound)}."
    if peak <= bound:
        return holds(message)
    if format_bytes(peak) == format_bytes(bound):
        message += f" It is {format_percent(peak / bound - 1)} above."
    return broken(message, Breach(value=peak, limit=bound, worst=peak * _MEMORY_DRIFT))


@dataclass(frozen=True)
class RunLimit:
    key: str  # The field of a RunRule.
    bound: str  # The field of that section.
    judge: Callable[[Run, Any], Outcome]  # It is given a run that ran, and the bound.
    compares: bool = False  # Whether it needs another version.


LIMITS = (
    *(
        RunLimit("outputs", measure.bound, partial(_against_version, measure), compares=True)
        for measure in (_KEPT, *MEASURES)
    ),
    *(
        RunLimit("expected", measure.bound, partial(_against_expected, measure))
        for measure in (_KEPT, *MEASURES)
    ),
    RunLimit("accuracy", "min", _min_accuracy),
    RunLimit("accuracy", "max_drop", _max_accuracy_drop, compares=True),
    RunLimit("latency", "max", _max_latency),
    RunLimit("latency", "max_increase", _max_slowdown, compares=True),
    RunLimit("peak_memory", "max", _max_memory),
)


def describe_run(run: Run) -> str:
    """Returns the figures of a run that ran, in a sentence or two."""
    where = "" if run.runner == LOCAL_RUNNER else f" on {run.runner}"
    figures = []
    # A reader would compare this time with another build's, which says nothing. A ratio is measured fairly.
    has_ratio = run.against is not None and run.against.latency_ratio is not None
    if run.latency_ms is not None and not has_ratio:
        figures.append(format_milliseconds(run.latency_ms.median))
    if run.peak_memory_bytes is not None:
        figures.append(f"{format_bytes(run.peak_memory_bytes)} of memory")
    result = f"took {' and '.join(figures)}" if figures else "ran"
    if run.is_emulated:
        result = "ran on an emulated device"
    sentences = [f"With {describe_inputs(run)}{where} it {result}."]
    if run.against is not None and not run.against.same_files:
        figures = _closeness(run.against)
        if run.against.latency_ratio is not None and not run.is_emulated:
            figures.append(f"latency {run.against.latency_ratio.in_words}")
        if figures:
            sentences.append(f"Against {run.against.version}: {', '.join(figures)}.")
    if run.expected is not None and (figures := _closeness(run.expected)):
        sentences.append(f"Against the expected outputs: {', '.join(figures)}.")
    return " ".join(sentences)


def describe_answers(run: Run) -> list[str]:
    """Returns a sentence on the decisions that each comparison kept, and one on the accuracy."""
    comparisons = (
        (run.against.version if run.against else "", run.against),
        ("the expected outputs", run.expected),
        ("ONNX Runtime on the CPU", run.reference),
    )
    where = "" if run.runner == LOCAL_RUNNER else f" on {run.runner}"
    sentences = [
        f"Against {base} it {comparison.decisions.in_words}{where}."
        for base, comparison in comparisons
        if comparison and comparison.decisions
    ]
    if run.accuracy:
        change = run.against.accuracy_change if run.against else None
        moved = f", {change.in_words} against {run.against.version}" if run.against and change else ""
        sentences.append(f"Its accuracy{where} is {run.accuracy.in_words}{moved}.")
    return sentences


def describe_inputs(run: Run) -> str:
    inputs = "generated inputs" if run.samples is None else f'the samples "{run.samples}"'
    return inputs if run.scenario is None else f'{inputs} in the scenario "{run.scenario}"'


def _closeness(comparison: Comparison) -> list[str]:
    figures = []
    if comparison.cosine is not None:
        figures.append(f"cosine {format_cosine(comparison.cosine)}")
    if comparison.relative_error is not None:
        figures.append(f"relative error {format_percent(comparison.relative_error)}")
    return figures
