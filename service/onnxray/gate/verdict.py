"""What a policy says of one version, and which of its broken rules an acceptance lets through.

Verdicts are stored, so a new field needs a default.
"""

from collections import Counter
from collections.abc import Collection, Sequence
from typing import Literal

from msgspec.structs import replace

from onnxray.gate.policy import Policy
from onnxray.gate.rule_names import RuleName
from onnxray.report import Report
from onnxray.report.base import Record
from onnxray.report.findings import Finding
from onnxray.report.runs import Run
from onnxray.text.units import plural

# Only "failed" stops a build. A rule is "skipped" while there is no baseline yet, and a limit on a run
# is skipped when the run itself has failed its rule.
RuleStatus = Literal["passed", "failed", "warning", "accepted", "skipped"]
WORST_FIRST: tuple[RuleStatus, ...] = ("failed", "warning", "accepted", "skipped", "passed")

_REMINDER = "An earlier build was accepted with as much, so change this rule."
_ALIKE = 0.02  # Two exports of one change may differ by this share of its step from the baseline.


class Baseline(Record):
    label: str
    report: Report
    commit: str | None = None
    branch: str | None = None
    same_files: bool = False  # Whether the version that is checked has the very same files.
    runs: list[Run] = []  # Its own runs, if they are at hand. A warning that they had too is not repeated.


class Cause(Record, kw_only=True):
    """A node, a weight or a module that makes a rule fail."""

    message: str  # The other fields in one sentence.
    change: str  # What changed or is wrong there, such as "strides [2, 2] → [1, 1]".
    node: str | None = None
    node_id: int | None = None  # In the version that was checked, so None for a node that was removed.
    op_type: str | None = None
    weight: str | None = None
    module: str | None = None
    amount: int | float | None = None  # Its part of the rule's figure, in that figure's unit.
    in_message: bool = False  # The rule's own message says this already.


class Breach(Record, kw_only=True):
    """How badly a rule is broken: by a figure beyond its limit, by certain things, or both."""

    value: int | float | None = None
    limit: int | float | None = None
    base: int | float | None = None  # The baseline's figure, if that is known and comparable.
    side: Literal["above", "below"] = "above"  # Of the limit.
    # The best and the worst that a noisy measurement of the same model could read. None if it is exact.
    best: float | None = None
    worst: float | None = None
    things: list[str] = []  # Breaking changes, the places of findings, blocked operators.
    # Where `things` are sentences, the same as JSON, so that rewording one voids no acceptance. None in release 0.2.0.
    keys: list[str] | None = None
    unchecked: bool = False  # The rule is broken because it cannot be checked.


class Acceptance(Record):
    """Someone's decision to let a version through although it breaks these rules."""

    reason: str
    rules: list[str]
    accepted_by: str | None = None
    # By rule, the worst that is accepted. None accepts the rules however badly they are broken.
    breaches: dict[str, Breach] | None = None
    inherited: bool = False  # It was made for a change that the branch has taken.


class RuleResult(Record):
    rule: str  # Such as "limits.macs.max_increase", "targets.tensorrt" or "run.outputs.min_cosine".
    passed: bool  # Whether the rule holds, whatever its level and whether or not it was accepted.
    status: RuleStatus
    message: str
    accepted_because: str | None = None
    accepted_by: str | None = None
    causes: list[Cause] = []  # The largest first.
    breach: Breach | None = None
    # The messages of the findings and breaking changes that `message` includes, so that a page shows each once.
    quotes: list[str] | None = None
    # What an earlier build of the branch was accepted with, if that is what covers it.
    inherited_breach: Breach | None = None

    @property
    def name(self) -> RuleName:
        return RuleName.parse(self.rule)

    def says(self, message: str) -> bool:
        """Whether the rule's message includes this message of a finding or a breaking change."""
        return message == self.message or message in (self.quotes or ())


class Verdict(Record):
    passed: bool
    baseline: str | None
    headline: str
    results: list[RuleResult]
    policy: Policy | None = None  # As it was when the version was checked.
    baseline_commit: str | None = None
    baseline_branch: str | None = None
    # Whatever the policy says: every error of the report and the runs, then the warnings that are new.
    findings: list[Finding] = []
    unchanged: bool = False  # Known to have the same files as the baseline.
    measurements: list[str] = []  # What each run measured, in a sentence.
    answers: list[str] = []  # The decisions that each run kept, and its accuracy, in sentences.
    # By the base of each run, those of the `measurements` and `answers` that tell of it. None in release 0.2.0.
    bases: dict[str, list[str]] | None = None

    def __post_init__(self) -> None:
        for result in self.results:
            if result.quotes is None:
                _complete_old_result(result, self.findings)


def _complete_old_result(result: RuleResult, findings: list[Finding]) -> None:
    """Fills in `quotes` and `in_message`. Releases up to 0.2.0 stored them only within the rule's message."""
    part = result.name.part
    result.quotes = [finding.message for finding in findings if finding.message in result.message]
    for cause in result.causes:
        if cause.message in result.message:
            result.quotes.append(f"{part}: {cause.message}" if part else cause.message)
            cause.in_message = True
        elif cause.amount is None and (place := cause.node or cause.weight):
            cause.in_message = f'"{place}"' in result.message or f"'{place}'" in result.message


def headline(results: Sequence[RuleResult], baseline: str | None) -> str:
    """Returns the verdict in a sentence, with a tally of its rules."""
    against = "with no baseline" if baseline is None else f"against baseline {baseline}"
    if not results:
        return f"Passed {against}: there are no rules to check."
    outcome = "Passed" if passes(results) else "Failed"
    return f"{outcome} {against}. {tally(results)}"


def tally(results: Sequence[RuleResult]) -> str:
    """As in "Of 3 rules: 1 failed, 2 passed."."""
    counts = Counter(result.status for result in results)
    parts = [
        f"{counts[status]} {'warned' if status == 'warning' else status}"
        for status in WORST_FIRST
        if counts[status]
    ]
    return f"Of {plural(len(results), 'rule')}: {', '.join(parts)}."


def passes(results: Sequence[RuleResult]) -> bool:
    return all(result.status != "failed" for result in results)


def apply_acceptances(verdict: Verdict, acceptances: Sequence[Acceptance]) -> Verdict:
    """Returns the verdict with the rules that the acceptances cover marked as accepted.

    A rule that was accepted already stays so. Where several acceptances cover a rule, the last is named.
    """
    results = [_marked(result, acceptances) for result in verdict.results]
    if results == verdict.results:
        return verdict
    return replace(
        verdict, passed=passes(results), headline=headline(results, verdict.baseline), results=results
    )


def breaches_of(verdict: Verdict, rules: Collection[str]) -> dict[str, Breach]:
    """Returns how badly the verdict breaks these rules, for the `breaches` of a lasting acceptance."""
    breaches: dict[str, Breach] = {}
    # A policy can list one target twice, to warn and to fail. The entry that fails is the one that counts.
    for result in sorted(verdict.results, key=lambda result: result.status == "warning"):
        if result.rule in rules and result.breach is not None:
            breaches.setdefault(result.rule, result.breach)
    return breaches


def inherited_acceptances(verdict: Verdict, *, same_baseline: bool) -> list[Acceptance]:
    """Returns what a branch's next build inherits from this verdict of its last good one.

    A rule that compares is inherited only against the same baseline, since against a newer one it shows a new change.
    """
    inherited = []
    for result in verdict.results:
        # The first breach is passed on, so that the margin for noise does not add up from build to build.
        breach = result.inherited_breach or result.breach
        is_measured = result.status == "accepted" and breach is not None and not breach.unchecked
        if breach and is_measured and (same_baseline or not result.name.compares):
            breaches = {result.rule: replace(breach, base=None)}
            reason = result.accepted_because or ""
            inherited.append(Acceptance(reason, [result.rule], result.accepted_by, breaches, inherited=True))
    return inherited


def repeats_accepted(verdict: Verdict, earlier: Sequence[Verdict], rule: str) -> bool:
    """Whether the verdict breaks the rule in the same way as one of the earlier ones, in which that was accepted."""
    breach = breaches_of(verdict, [rule]).get(rule)
    changed = {module for result in verdict.results if result.rule == rule for module in _changed(result)}
    return breach is not None and any(
        result.rule == rule
        and result.status == "accepted"
        and result.breach
        and _is_alike(breach, result.breach)
        and not (changed and _changed(result) and changed.isdisjoint(_changed(result)))
        for each in earlier
        for result in each.results
    )


def _changed(result: RuleResult) -> set[str]:
    """Returns the modules whose change broke a limit. If the baseline broke it too, the causes are no changes."""
    breach = result.breach
    if breach is None or breach.base is None or breach.limit is None:
        return set()
    base_kept_it = breach.base <= breach.limit if breach.side == "above" else breach.base >= breach.limit
    return {cause.module for cause in result.causes if cause.module and base_kept_it}


def _things_of(first: Breach, second: Breach) -> tuple[set[str], set[str]]:
    """Returns the things of two breaches in a form that both have."""
    if first.keys is None or second.keys is None:
        return set(first.things), set(second.things)
    return set(first.keys), set(second.keys)


def _is_alike(breach: Breach, other: Breach) -> bool:
    things, other_things = _things_of(breach, other)
    if things != other_things:
        return False
    if breach.value is None or other.value is None or other.limit is None:
        return breach.value == other.value
    noise = 0 if other.worst is None else abs(other.worst - other.value)
    margin = noise + _ALIKE * abs(other.value - (other.limit if other.base is None else other.base))
    moved = 0 if breach.base is None or other.base is None else breach.base - other.base
    return any(abs(breach.value - shift - other.value) <= margin for shift in (0, moved))


def _marked(result: RuleResult, acceptances: Sequence[Acceptance]) -> RuleResult:
    for acceptance in reversed(acceptances):
        if _covers(acceptance, result):
            inherited = (
                acceptance.breaches[result.rule] if acceptance.inherited and acceptance.breaches else None
            )
            remind = inherited is not None and not result.name.compares
            return replace(
                result,
                status="accepted",
                message=f"{result.message} {_REMINDER}" if remind else result.message,
                accepted_because=acceptance.reason,
                accepted_by=acceptance.accepted_by,
                inherited_breach=inherited,
            )
    return result


def _covers(acceptance: Acceptance, result: RuleResult) -> bool:
    if result.passed or result.rule not in acceptance.rules:
        return False
    if acceptance.breaches is None:
        return True
    accepted = acceptance.breaches.get(result.rule)
    return accepted is not None and result.breach is not None and _is_no_worse(result.breach, accepted)


def _is_no_worse(breach: Breach, accepted: Breach) -> bool:
    things, accepted_things = _things_of(breach, accepted)
    if breach.unchecked != accepted.unchecked or not things <= accepted_things:
        return False
    if breach.value is None:
        return True
    if accepted.value is None:
        return False
    # Values are compared rather than excesses, so that raising a limit does not widen an acceptance.
    at_best = breach.value if breach.best is None else breach.best
    allowed = accepted.value if accepted.worst is None else accepted.worst
    # If the baseline has moved since the review, the same step from it is the same change.
    moved = 0 if breach.base is None or accepted.base is None else breach.base - accepted.base
    return (
        at_best <= allowed + max(moved, 0) if breach.side == "above" else at_best >= allowed + min(moved, 0)
    )
