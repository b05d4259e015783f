"""What every rule is given, and what it returns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, NamedTuple

import msgspec

from onnxray.gate.causes.naming import ReportPair
from onnxray.gate.evidence import Missing, ScenarioEvidence
from onnxray.gate.policy import Level, Policy
from onnxray.gate.rule_names import RuleName
from onnxray.gate.verdict import Baseline, Breach, Cause, RuleResult, RuleStatus
from onnxray.report import Report
from onnxray.report.runs import Run
from onnxray.report.scenarios import ScenarioFigures

# By an outcome's state, or for a broken rule by its level.
_STATUSES: dict[str, RuleStatus] = {
    "holds": "passed",
    "doubtful": "warning",
    "skipped": "skipped",
    "warn": "warning",
    "fail": "failed",
}


@dataclass(frozen=True)
class Candidate:
    """What the rules judge.

    A report may decode a section only when it is first read, so a rule reads no more than it needs.
    """

    policy: Policy
    report: Report
    baseline: Baseline | None
    first_version: bool
    runs: Sequence[Run | Missing]  # At least one for each run that the policy requires.
    scenarios: Mapping[str, ScenarioEvidence]

    @cached_property
    def change(self) -> ReportPair | None:
        """Cached, so that all rules share one diff."""
        return None if self.baseline is None else ReportPair(self.baseline.report, self.report)


@dataclass(frozen=True)
class Outcome:
    """What a rule finds, before its level and any acceptance are applied."""

    # "doubtful" does not break the rule, but deserves a warning.
    state: Literal["holds", "broken", "doubtful", "skipped"]
    message: str
    breach: Breach | None = None
    causes: Sequence[Cause] = ()
    quotes: Sequence[str] = ()

    def adding(self, sentence: str) -> "Outcome":
        return replace(self, message=f"{self.message} {sentence}".rstrip())

    def quoting(self, messages: Sequence[str]) -> "Outcome":
        """Adds the messages of findings or breaking changes, and records that it did."""
        text = " ".join([self.message, *messages]).strip()
        return replace(self, message=text, quotes=[*self.quotes, *messages])


class Judged(NamedTuple):
    rule: RuleName
    level: Level
    outcome: Outcome

    def result(self) -> RuleResult:
        outcome = self.outcome
        is_broken = outcome.state == "broken"
        status = _STATUSES[self.level if is_broken else outcome.state]
        result = RuleResult(
            str(self.rule), not is_broken, status, outcome.message, quotes=list(outcome.quotes)
        )
        if is_broken:
            result.causes, result.breach = list(outcome.causes), outcome.breach
        return result


def holds(message: str) -> Outcome:
    return Outcome("holds", message)


def doubtful(message: str) -> Outcome:
    return Outcome("doubtful", message)


def broken(message: str, breach: Breach, causes: Sequence[Cause] = ()) -> Outcome:
    return Outcome("broken", message, breach, causes)


def unchecked(message: str) -> Outcome:
    """The rule is broken because it cannot be checked."""
    return broken(message, Breach(unchecked=True))


def as_unchecked(outcome: Outcome) -> Outcome:
    """Keeps any excess of the known part, so that accepting an unchecked rule does not accept a later excess."""
    breach = msgspec.structs.replace(outcome.breach or Breach(), unchecked=True)
    return replace(outcome, state="broken", breach=breach)


def without_baseline(case: Candidate) -> Outcome:
    """The outcome of a rule that needs a baseline, when there is none."""
    return no_baseline(case.policy.baseline, case.first_version)


def no_baseline(baseline: str, first_version: bool) -> Outcome:
    if first_version:
        return Outcome("skipped", "There is no baseline yet, so this counts as a first version.")
    remedy = "Push a version there, or set that alias."
    return unchecked(f'There is no baseline: "{baseline}" names no analysed version. {remedy}')


def finding_messages(report: Report | ScenarioFigures | Run, code: str) -> list[str]:
    return [finding.message for finding in report.findings if finding.code == code]
