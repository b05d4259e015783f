"""Which stages of a run a verdict must wait for."""

from onnxray.gate.evidence import PlannedRun
from onnxray.gate.policy import Forbidden, LatencyLimits, RunRule
from onnxray.gate.rules import measurements
from onnxray.report.runs import RUN_FINDING_SEVERITIES, Run
from onnxray.report.stages import FOUND_BY_SELF_CHECKS, STAGES, Stage

_EXPLAINING: set[Stage] = {"self_checks", "suspects", "searches"}


def needed_stages(planned: PlannedRun, run: Run) -> set[Stage]:
    """Returns the stages that a rule could fail on, that could warn of something new, or that explain a failure."""
    rule = planned.rule
    stages = {stage for forbidden in planned.forbid for stage in _able_to_find(forbidden)}
    broken = _broken_limits(rule, run)
    has_error = any(RUN_FINDING_SEVERITIES[finding.code] == "error" for finding in run.findings)
    if has_error or broken - {"latency", "peak_memory"}:
        stages |= _EXPLAINING
    # A verdict lists the warnings that are new, and a model that answers like its baseline has none of these.
    if planned.against or not _answers_like_base(run):
        stages.add("self_checks")
    if "latency" in broken:
        stages |= {"ratio", "latency_causes"}
    return stages | _undecided_timings(rule.latency or LatencyLimits(), run)


def _answers_like_base(run: Run) -> bool:
    if run.against is None:
        return False
    has_new_output = len(run.outputs) > len(run.against.outputs)
    return not has_new_output and not any(output.has_moved for output in run.against.outputs)


def _able_to_find(forbidden: Forbidden) -> tuple[Stage, ...]:
    if forbidden.severity == "info" or forbidden.code == "cut_short":
        return STAGES
    if forbidden.severity == "warning" or forbidden.code in FOUND_BY_SELF_CHECKS:
        return ("self_checks",)
    return ()


def _broken_limits(rule: RunRule, run: Run) -> set[str]:
    """Returns the sections of the rule in which a measured figure is beyond its limit."""
    broken = set()
    for limit in measurements.LIMITS:
        if (bound := getattr(getattr(rule, limit.key), limit.bound, None)) is not None:
            breach = limit.judge(run, bound).breach
            if breach is not None and not breach.unchecked:
                broken.add(limit.key)
    return broken


def _undecided_timings(limits: LatencyLimits, run: Run) -> set[Stage]:
    """A first figure settles a limit only by being clearly within it. A failure is measured in full."""
    stages: set[Stage] = set()
    if limits.max is not None and (run.latency_ms is None or run.latency_ms.p90 > limits.max):
        stages.add("latency")
        if run.latency_ms and run.latency_ms.machine_busy:
            stages.add(
                "profile"
            )  # It begins by timing again, and a quiet figure can fail where a busy one warns.
    if limits.max_increase is not None and run.against is not None:
        ratio = run.against.latency_ratio
        if ratio is None or ratio.high > measurements.largest_ratio(limits.max_increase):
            stages.add("ratio")
    return stages
