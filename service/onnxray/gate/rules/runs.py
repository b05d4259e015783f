"""`run`: the model must run with finite outputs, and what the run measures must keep its limits."""

from collections import Counter
from collections.abc import Iterator, Sequence

from onnxray.gate.case import Case
from onnxray.gate.causes.places import finding_causes
from onnxray.gate.evidence import Missing
from onnxray.gate.policy import RunRule
from onnxray.gate.rules import measurements
from onnxray.gate.rules.outcome import Judged, Outcome, broken, doubtful, holds, unchecked, without_baseline
from onnxray.gate.rules.run_evidence import in_doubt, is_doubt, why_no_answer
from onnxray.gate.verdict import Breach
from onnxray.gate.wording import describe_inputs
from onnxray.report.runs import LOCAL_RUNNER, RUN_FINDING_SEVERITIES, Run

# What follows an entry's name in the names of its rules.
RUN_RULE_SUFFIXES = ("", *(f".{limit.key}.{limit.bound}" for limit in measurements.LIMITS))


def judge(case: Case) -> Iterator[Judged]:
    rules = case.policy.run
    for name, rule, run in zip(_entry_names(rules), rules, case.runs, strict=False):
        runs = _runs_with_finite_outputs(run)
        yield Judged(name, rule.level, runs)
        for limit in measurements.LIMITS:
            section = getattr(rule, limit.key)
            bound = None if section is None else getattr(section, limit.bound)
            if bound is None:
                continue
            if limit.compares and rule.against is None and case.baseline is None:
                outcome = without_baseline(case)
            elif isinstance(run, Run) and run.outcome == "ran":
                outcome = limit.judge(run, bound)
            else:
                outcome = _without_measurement(runs, reported_above=section.level in (None, rule.level))
            yield Judged(f"{name}.{limit.key}.{limit.bound}", section.level or rule.level, outcome)


def _entry_names(rules: Sequence[RunRule]) -> Iterator[str]:
    """Names each entry by what it runs, such as "run[runner=phone]", so that their order does not matter."""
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
        name = f"run[{chosen}]" if chosen else "run"
        seen[name] += 1
        yield name if seen[name] == 1 else f"{name}#{seen[name]}"


def _runs_with_finite_outputs(run: Run | Missing) -> Outcome:
    if isinstance(run, Missing) or run.outcome in (None, "not_tried"):
        return unchecked(why_no_answer(run))
    faults = [finding for finding in run.findings if RUN_FINDING_SEVERITIES.get(finding.code) == "error"]
    if errors := [finding for finding in faults if not is_doubt(finding)]:
        things = {finding.code for finding in errors}
        things |= {f"{finding.code}: {place.name}" for finding in errors for place in finding.places}
        message = " ".join(finding.message for finding in errors)
        return broken(message, Breach(things=sorted(things)), finding_causes(errors))
    if faults:
        return in_doubt(faults[0].message, run)
    if run.outcome != "ran":
        reason = run.error.message if run.error else ""
        return broken("The model did not run.", Breach(things=[str(run.outcome)])).adding(reason)
    if non_finite := [output.name for output in run.outputs if output.non_finite]:
        return broken(f'Output "{non_finite[0]}" holds NaN or infinity.', Breach(things=non_finite))
    left_out = " ".join(finding.message for finding in run.findings if finding.code == "cut_short")
    return holds(f"Runs on {describe_inputs(run)}, with finite outputs.").adding(left_out)


def _without_measurement(runs: Outcome, reported_above: bool) -> Outcome:
    """The outcome of a limit when the model did not run. One failure is reported once, by the run's rule."""
    message = "Not checked, since the model did not run."
    if runs.state == "doubtful":
        return doubtful(message)
    return Outcome("skipped", message) if reported_above else unchecked(message)
