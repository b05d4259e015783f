"""`run`: the model must run with finite outputs, and what the run measures must keep its limits."""

from collections import Counter
from collections.abc import Iterator, Sequence

from onnxray.gate.causes.naming import finding_causes
from onnxray.gate.evidence import Missing, gaps_of, why_missing
from onnxray.gate.policy import OutputLimits, RunRule
from onnxray.gate.rule_names import RuleName
from onnxray.gate.rules import measurements
from onnxray.gate.rules.base import (
    Candidate,
    Judged,
    Outcome,
    as_unchecked,
    broken,
    doubtful,
    finding_messages,
    holds,
    unchecked,
    without_baseline,
)
from onnxray.gate.verdict import Breach
from onnxray.report.findings import Finding
from onnxray.report.runs import LOCAL_RUNNER, RUN_FINDING_SEVERITIES, Gap, Run


def judge(case: Candidate) -> Iterator[Judged]:
    rules = case.policy.run
    for subject, rule, run in zip(_subjects(rules), rules, case.runs, strict=False):
        runs = _runs_with_finite_outputs(run)
        # An entry's own limits on the expected outputs replace those of the finding.
        as_expected = runs if rule.expected else _despite_expected(runs, run)
        yield Judged(RuleName("run", subject), rule.level, as_expected)
        for limit in measurements.LIMITS:
            section = getattr(rule, limit.key)
            bound = None if section is None else getattr(section, limit.bound)
            if bound is None:
                continue
            if limit.compares and rule.against is None and case.baseline is None:
                outcome = without_baseline(case)
            elif isinstance(run, Run) and run.outcome == "ran":
                outcome = limit.judge(run, bound)
                if limit.key != "latency":  # Only that is measured on one case alone.
                    outcome = despite_gaps(outcome, _gaps_in_checks(run, or_comparison=limit.compares))
            else:
                outcome = _without_measurement(runs, reported_above=section.level in (None, rule.level))
            name = RuleName("run", subject, f"{limit.key}.{limit.bound}")
            yield Judged(name, section.level or rule.level, outcome)


def _subjects(rules: Sequence[RunRule]) -> Iterator[str]:
    """Names each entry by what it runs, such as "[runner=phone]", so that their order does not matter."""
    seen: Counter[str] = Counter()
    for rule in rules:
        runner = None if rule.runner == LOCAL_RUNNER else rule.runner
        choices = {
            "runner": runner,
            "scenario": rule.scenario,
            "samples": rule.samples,
            "against": rule.against,
        }
        chosen = ",".join(f"{key}={value}" for key, value in choices.items() if value)
        name = f"[{chosen}]" if chosen else ""
        seen[name] += 1
        yield name if seen[name] == 1 else f"{name}#{seen[name]}"


def _runs_with_finite_outputs(run: Run | Missing) -> Outcome:
    if missing := why_missing(run):
        return unchecked(why_not_run(missing))
    assert isinstance(run, Run)
    faults = [finding for finding in run.findings if _is_failure_to_run(finding)]
    if errors := [finding for finding in faults if not is_inconclusive(finding)]:
        outcome = broken("", Breach(things=codes_and_places(errors)), finding_causes(errors))
        return outcome.quoting([finding.message for finding in errors])
    if faults:
        return despite_gaps(
            inconclusive(doubtful("").quoting([faults[0].message]), run), gaps_in_findings(run)
        )
    if run.outcome != "ran":
        reason = run.error.message if run.error else ""
        return broken("The model did not run.", Breach(things=[str(run.outcome)])).adding(reason)
    if non_finite := [output.name for output in run.outputs if output.non_finite]:
        return broken(f'Output "{non_finite[0]}" holds NaN or infinity.', Breach(things=non_finite))
    if gaps := gaps_in_findings(run):
        return despite_gaps(holds(f"Runs on {measurements.describe_inputs(run)}, as far as it got."), gaps)
    outcome = holds(f"Runs on {measurements.describe_inputs(run)}, with finite outputs.")
    return outcome.quoting(finding_messages(run, "cut_short"))


def _despite_expected(runs: Outcome, run: Run | Missing) -> Outcome:
    """Makes the outcome as grave as the run's `differs_from_expected`, if it has one."""
    findings = run.findings if isinstance(run, Run) and runs.state != "broken" else []
    differs = [finding for finding in findings if finding.code == "differs_from_expected"]
    if not differs:
        return runs
    if differs[0].severity == "error":
        outcome = broken("", Breach(things=codes_and_places(differs)), finding_causes(differs))
    else:
        outcome = runs if runs.state == "doubtful" else doubtful("")
    return outcome.quoting([differs[0].message])


def gaps_in_findings(run: Run, *, of_self_checks: bool = False) -> list[Gap]:
    """Returns the gaps for which the run may lack a finding, or hold an error as only a warning.

    An error is lowered unless the baseline does well on the same inputs, so the baseline must have been tried.
    """
    gaps = _gaps_in_checks(run, or_comparison=any(map(is_inconclusive, run.findings)))
    return gaps + [gap for gap in gaps_of(run) if of_self_checks and gap.kind == "self_checks"]


def _gaps_in_checks(run: Run, *, or_comparison: bool) -> list[Gap]:
    kinds = ("checks", "comparison") if or_comparison else ("checks",)
    return [gap for gap in gaps_of(run) if gap.kind in kinds]


def despite_gaps(outcome: Outcome, gaps: Sequence[Gap]) -> Outcome:
    """Makes an outcome unchecked if it rests on less than the rule asked for, and says what to raise."""
    if not gaps or gaps[0].message in outcome.quotes:
        return as_unchecked(outcome) if gaps else outcome
    said = outcome.quoting([gaps[0].message]).adding("So this could not be checked in full.")
    return as_unchecked(said.adding(gaps[0].advice))


def codes_and_places(findings: Sequence[Finding]) -> list[str]:
    """Returns the findings as the `things` of a breach."""
    places = {f"{finding.code}: {place.name}" for finding in findings for place in finding.places}
    return sorted({finding.code for finding in findings} | places)


def _without_measurement(runs: Outcome, reported_above: bool) -> Outcome:
    """The outcome of a limit when the model did not run. One failure is reported once, by the run's rule."""
    message = "Not checked, since the model did not run."
    if runs.state == "doubtful":
        return doubtful(message)
    return Outcome("skipped", message) if reported_above else unchecked(message)


def is_inconclusive(finding: Finding) -> bool:
    """Whether a run's error was lowered to a warning, since the inputs may be to blame or it may be intended."""
    return _is_failure_to_run(finding) and finding.severity != "error"


def _is_failure_to_run(finding: Finding) -> bool:
    return RUN_FINDING_SEVERITIES.get(finding.code) == "error" and finding.code != "differs_from_expected"


def inconclusive(outcome: Outcome, run: Run) -> Outcome:
    """Adds a request for samples to a warning, if the run had none."""
    if run.samples is not None:
        return outcome
    return outcome.adding("Generated inputs may not suit this model: send real ones with --samples.")


def why_not_run(missing: Missing) -> str:
    reason = missing.message.rstrip(". ")
    stop = "" if reason.endswith(("?", "!")) else "."
    return f"The model was not run: {reason}{stop}"


def misses_expected(run: Run, limits: OutputLimits) -> bool:
    """Returns whether a run that ran breaks any of these limits against its expected outputs."""
    return any(
        limit.judge(run, bound).state == "broken"
        for limit in measurements.LIMITS
        if limit.key == "expected" and (bound := getattr(limits, limit.bound)) is not None
    )
