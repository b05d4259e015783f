"""Judges a version by a policy."""

from collections.abc import Iterable, Mapping, Sequence

from msgspec.structs import replace

from onnxray.gate.evidence import Missing, ScenarioEvidence, Why
from onnxray.gate.policy import Policy, needed_runs
from onnxray.gate.rules import forbidden, limits, runs, scenarios, targets
from onnxray.gate.rules.base import Candidate
from onnxray.gate.rules.measurements import describe_answers, describe_run
from onnxray.gate.verdict import Baseline, Verdict, headline, passes
from onnxray.report import Report
from onnxray.report.findings import Finding, places_by_code
from onnxray.report.runs import Run

_JUDGES = (limits.judge, scenarios.judge, targets.judge, forbidden.judge, runs.judge)


def check(
    policy: Policy,
    report: Report,
    baseline: Baseline | None = None,
    *,
    first_version: bool = False,
    runs: Sequence[Run | Missing] = (),
    scenarios: Mapping[str, ScenarioEvidence] | None = None,
) -> Verdict:
    """Returns the policy's verdict on a report and its runs.

    Without a baseline, the rules that need one fail, or are skipped if `first_version` is set. `runs` and
    `scenarios` are the `Evidence` of the policy's plan. Runs beyond those that the policy requires count only
    for their findings and measurements.
    """
    not_given = [Missing(Why.GAP, "no run was given", by_nature=True)] * (
        len(needed_runs(policy)) - len(runs)
    )
    case = Candidate(policy, report, baseline, first_version, [*runs, *not_given], scenarios or {})
    results = [judged.result() for judge in _JUDGES for judged in judge(case)]
    label = baseline.label if baseline else None
    ran = [run for run in runs if isinstance(run, Run) and run.outcome == "ran"]
    return Verdict(
        passed=passes(results),
        baseline=label,
        headline=headline(results, label),
        results=results,
        policy=policy,
        baseline_commit=baseline.commit if baseline else None,
        baseline_branch=baseline.branch if baseline else None,
        findings=_notable_findings(case),
        unchanged=baseline is not None and baseline.same_files,
        measurements=list(dict.fromkeys(map(describe_run, ran))),
        answers=list(dict.fromkeys(sentence for run in ran for sentence in describe_answers(run))),
        bases=_sentences_by_base([run for run in runs if isinstance(run, Run)]),
    )


def _sentences_by_base(runs: list[Run]) -> dict[str, list[str]]:
    """Returns, for each base, the sentences that would read otherwise without the comparison with it."""
    bases: dict[str, list[str]] = {}
    for run in runs:
        if run.base is not None:
            own = _sentences(replace(run, against=None))
            bases.setdefault(run.base, []).extend(each for each in _sentences(run) if each not in own)
    return bases


def _sentences(run: Run) -> list[str]:
    return [describe_run(run), *describe_answers(run)]


def _notable_findings(case: Candidate) -> list[Finding]:
    """Returns every error, and then the warnings that the baseline lacked or had in fewer places."""
    findings = _findings(case.report, case.runs)
    errors = [finding for finding in findings if finding.severity == "error"]
    warnings = [finding for finding in findings if finding.severity == "warning"]
    if not warnings or case.baseline is None:
        return errors + warnings
    if case.baseline.same_files:
        return errors
    before = places_by_code(_findings(case.baseline.report, case.baseline.runs))
    after = places_by_code(warnings)
    return errors + [finding for finding in warnings if after[finding.code] > before[finding.code]]


def _findings(report: Report, runs: Iterable[Run | Missing]) -> list[Finding]:
    """Returns the findings of both, with one that several runs share given once."""
    findings = [*report.findings]
    for run in runs:
        if isinstance(run, Run):
            findings += [finding for finding in run.findings if finding not in findings]
    return findings
