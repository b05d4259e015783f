"""`targets`: where the model must be able to run."""

from collections.abc import Iterator

from onnxray.gate.causes.naming import issue_causes
from onnxray.gate.policy import RequiredTarget
from onnxray.gate.rule_names import RuleName
from onnxray.gate.rules.base import (
    Candidate,
    Judged,
    Outcome,
    broken,
    doubtful,
    finding_messages,
    holds,
    unchecked,
)
from onnxray.gate.verdict import Breach
from onnxray.report import Report
from onnxray.report.compatibility import Compatibility, Issue
from onnxray.text.units import format_percent

_VERDICT_WORDS = {"runs": "Runs on", "partial": "Runs partly on", "unknown": "Not known to run on"}


def judge(case: Candidate) -> Iterator[Judged]:
    for required in case.policy.targets:
        yield Judged(RuleName("targets", required.target), required.level, _target(required, case.report))


def _target(required: RequiredTarget, report: Report) -> Outcome:
    name = required.target
    found = next((entry for entry in report.compatibility if entry.target == name), None)
    if found is None:
        return unchecked(f"There is no verdict for {name}. Does that target still exist?")
    if found.verdict == "blocked":
        return _blocked(found)
    if found.verdict == "partial" and found.node_share == 0 and not required.macs_share:
        message = f"No node runs on {name}: all fall back to the CPU."
        return _broken_by(_left_out(found), found, message, Breach(things=["no node is taken"]))
    if required.macs_share is None:
        outcome = holds(f"{_VERDICT_WORDS[found.verdict]} {name}.")
    else:
        outcome = _keeps_macs(found, required.macs_share, report)
    if outcome.state != "holds":
        return outcome
    if missing := finding_messages(report, "missing_external_data"):
        return doubtful(outcome.message).quoting(missing)
    if found.verdict == "unknown":
        return doubtful(outcome.message).quoting(_first_reason(found))
    return outcome


def _blocked(found: Compatibility) -> Outcome:
    blockers = [issue for issue in found.issues if issue.effect == "blocks"] or found.issues
    things = sorted({f"{issue.code}: {issue.op_type or 'the model'}" for issue in blockers})
    return _broken_by(blockers, found, f"Blocked on {found.target}.", Breach(things=things or ["blocked"]))


def _keeps_macs(found: Compatibility, least: float, report: Report) -> Outcome:
    share = 1 if found.macs_share is None and found.verdict == "runs" else found.macs_share
    kept = "an unknown share" if share is None else format_percent(share)
    state = f"{_VERDICT_WORDS[found.verdict]} {found.target}"
    message = f"{state}, with {kept} of its MACs; the least is {format_percent(least)}."
    if share is None or share < least:
        breach = Breach(value=share, limit=least, side="below", unchecked=share is None)
        return _broken_by(_left_out(found), found, message, breach)
    if found.verdict == "partial" and not report.summary.macs_complete:
        return doubtful(f"{message} This counts only the MACs that are known.")
    return holds(message)


def _left_out(found: Compatibility) -> list[Issue]:
    """Returns the issues that keep nodes off the target, those with the most MACs first."""
    return sorted(
        (issue for issue in found.issues if issue.effect != "warning"), key=lambda issue: -issue.macs
    )


def _broken_by(issues: list[Issue], found: Compatibility, message: str, breach: Breach) -> Outcome:
    quotes, causes = _first_reason(found), issue_causes(issues)
    for cause in causes:
        cause.in_message = cause.message in quotes
    return broken(message, breach, causes).quoting(quotes)


def _first_reason(found: Compatibility) -> list[str]:
    return [issue.reason for issue in found.issues[:1]]
