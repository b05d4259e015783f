"""Joins the verdicts of a release's parts with the rules on the whole: `total`, `fit`, and removed parts."""

import dataclasses
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping

from msgspec.structs import replace

from onnxray.compare.figures import Figure
from onnxray.gate.bundles.contents import Contents
from onnxray.gate.bundles.policy import TOTAL_FIGURES, BundlePolicy, matches
from onnxray.gate.causes.naming import MOST_CAUSES
from onnxray.gate.policy import BREAKING_CHANGE, RELATIVE_BOUNDS, Limit
from onnxray.gate.rule_names import RuleName
from onnxray.gate.rules.base import Judged, Outcome, broken, holds, no_baseline, unchecked
from onnxray.gate.rules.limits import DIRECTIONS, judge_amount, judge_change, movement
from onnxray.gate.verdict import Breach, Cause, RuleResult, Verdict, headline, passes
from onnxray.report.findings import Finding
from onnxray.text.suggestions import nearest_hint
from onnxray.text.units import first_few, plural

_NAMED_PARTS = 3


class BundleVerdict(Verdict):
    """The one verdict of a release. A part's rule is named PART:RULE, and its message starts with the part."""

    policy: BundlePolicy | None = None
    measured_parts: list[str] = []  # The part of each of the `measurements`.

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.measured_parts:  # Release 0.2.0 stored the part only at the start of the sentence.
            self.measured_parts = [sentence.partition(":")[0] for sentence in self.measurements]

    def measurements_of(self, parts: Collection[str]) -> list[str]:
        return [
            text for text, part in zip(self.measurements, self.measured_parts, strict=True) if part in parts
        ]

    def passed_by_part(self) -> dict[str, bool]:
        """Leaves out the parts that have no rules."""
        results = defaultdict(list)
        for result in self.results:
            if part := result.name.part:
                results[part].append(result)
        return {part: passes(own) for part, own in results.items()}

    def about(self, part: str) -> Verdict:
        """Returns what the verdict says of one part. A rule on the whole, such as a total, fails no part."""
        results = [result for result in self.results if result.name.part == part]
        return Verdict(
            passed=passes(results),
            baseline=self.baseline,
            headline=headline(results, self.baseline),
            results=results,
            baseline_commit=self.baseline_commit,
            baseline_branch=self.baseline_branch,
            measurements=self.measurements_of([part]),
        )


def check_bundle(
    policy: BundlePolicy | None,
    head: Contents,
    base: Contents | None,
    part_verdicts: Mapping[str, Verdict],
    *,
    first_version: bool = False,
) -> BundleVerdict:
    """Returns the release's verdict, given those of its parts. With no policy, it adds no rule to theirs."""
    results = [_of_part(part, each) for part, verdict in part_verdicts.items() for each in verdict.results]
    findings = [*head.size_findings(), *_part_findings(head, part_verdicts)]
    if policy is None:
        findings += head.misfit_findings()
    else:
        lacking = [part for part, verdict in part_verdicts.items() if _lacks_files(verdict)]
        results += map(Judged.result, _judge_removals(policy, head, base))
        results += map(Judged.result, _judge_fit(policy, head))
        results += map(Judged.result, _judge_totals(policy, head, base, first_version, lacking))
        results += map(Judged.result, _judge_patterns(policy, head))
    measured = [(part, text) for part, verdict in part_verdicts.items() for text in verdict.measurements]
    label = base.label if base else None
    return BundleVerdict(
        answers=[f"{part}: {text}" for part, verdict in part_verdicts.items() for text in verdict.answers],
        passed=passes(results),
        baseline=label,
        headline=headline(results, label),
        results=results,
        policy=policy,
        baseline_commit=base.commit if base else None,
        baseline_branch=base.branch if base else None,
        findings=sorted(findings, key=lambda finding: finding.severity != "error"),
        unchanged=base is not None and base.fingerprint == head.fingerprint,
        measurements=[f"{part}: {text}" for part, text in measured],
        measured_parts=[part for part, _ in measured],
        bases=_sentences_by_base(part_verdicts),
    )


def _sentences_by_base(part_verdicts: Mapping[str, Verdict]) -> dict[str, list[str]]:
    bases: dict[str, list[str]] = {}
    for part, verdict in part_verdicts.items():
        for base, sentences in (verdict.bases or {}).items():
            bases.setdefault(base, []).extend(f"{part}: {text}" for text in sentences)
    return bases


def troubled_parts(verdict: Verdict) -> list[str]:
    """Returns the parts that break a rule, even if that only warns or was accepted."""
    parts = [result.name.part for result in verdict.results if not result.passed]
    return list(dict.fromkeys(filter(None, parts)))


def removal_message(part: str) -> str:
    return f"{part}: The part was removed, which breaks whatever loads it."


def _of_part(part: str, result: RuleResult) -> RuleResult:
    return replace(
        result,
        rule=str(result.name._replace(part=part)),
        message=f"{part}: {result.message}",
        quotes=[f"{part}: {quote}" for quote in result.quotes or ()],
    )


def _lacks_files(verdict: Verdict) -> bool:
    return any(finding.code == "missing_external_data" for finding in verdict.findings)


def _judge_removals(policy: BundlePolicy, head: Contents, base: Contents | None) -> Iterator[Judged]:
    for part in base.parts if base else ():
        for forbidden in policy.for_part(part).forbid:
            if part not in head.parts and forbidden.code == BREAKING_CHANGE:
                outcome = broken(removal_message(part), Breach(things=["removed"]))
                yield Judged(RuleName("forbid", BREAKING_CHANGE, part=part), forbidden.level, outcome)


def _judge_fit(policy: BundlePolicy, head: Contents) -> Iterator[Judged]:
    if policy.fit == "off" or not head.fit.links:
        return
    outcome = holds(f"The parts fit together, by {plural(head.fit.links, 'name')} of outputs and inputs.")
    for finding in head.misfit_findings():
        outcome = broken("", Breach(things=head.fit.misfits, keys=head.fit.keys)).quoting([finding.message])
        outcome = outcome.adding(finding.advice)
    yield Judged(RuleName("fit"), policy.fit, outcome)


def _judge_patterns(policy: BundlePolicy, head: Contents) -> Iterator[Judged]:
    """Fails each pattern that matches no part, since a misspelt one must not switch its rules off."""
    for pattern in policy.parts:
        if not any(matches(pattern, part) for part in head.parts):
            message = f'No part matches "{pattern}", so its rules cannot be checked.'
            outcome = unchecked(message + nearest_hint(pattern, head.parts))
            yield Judged(RuleName("parts", pattern), "fail", outcome)


def _part_findings(head: Contents, verdicts: Mapping[str, Verdict]) -> list[Finding]:
    """Returns the parts' findings after their parts' names, with one that several share given once."""
    first: dict[tuple[str, str], Finding] = {}
    parts = defaultdict(list)
    for part, verdict in verdicts.items():
        for finding in verdict.findings:
            if finding.code != "unknown_dim" or not head.unused_sizes:  # The release says that once.
                first.setdefault((finding.code, finding.message), finding)
                parts[finding.code, finding.message].append(part)
    return [
        replace(each, message=f"{first_few(parts[key], _NAMED_PARTS)}: {each.message}")
        for key, each in first.items()
    ]


def _judge_totals(
    policy: BundlePolicy, head: Contents, base: Contents | None, first_version: bool, lacking: list[str]
) -> Iterator[Judged]:
    """Judges each bound on a total. `lacking` names the parts whose data files are missing."""
    for name, limit in policy.total.items():
        figure = TOTAL_FIGURES[name]
        figure = dataclasses.replace(figure, title=f"Total {figure.title.lower()}")
        is_lower_bound = name == "file_bytes" and bool(lacking)
        for key in limit.bounds:
            if key in RELATIVE_BOUNDS and base is None:
                outcome = no_baseline(policy.baseline, first_version)
            else:
                outcome = _judge_total(figure, limit, key, head, base)
            if outcome.state == "holds" and is_lower_bound and not limit.allow_partial:
                reason = f"Data files of {lacking[0]} are missing, so this cannot be checked."
                outcome = unchecked(outcome.message).adding(reason)
            yield Judged(RuleName("total", limit=f"{name}.{key}"), limit.level, outcome)


def _judge_total(figure: Figure, limit: Limit, key: str, head: Contents, base: Contents | None) -> Outcome:
    bound, direction, total = getattr(limit, key), DIRECTIONS[key], head.total(figure.name)
    if key in RELATIVE_BOUNDS and base is not None:
        outcome = judge_change(figure, base.total(figure.name), total, bound, direction)
    else:
        outcome = judge_amount(
            figure, total, bound, direction, base=base.total(figure.name) if base else None
        )
    if outcome.state == "broken":
        return dataclasses.replace(outcome, causes=_causes(figure, direction, head, base))
    return outcome


def _causes(figure: Figure, direction: int, head: Contents, base: Contents | None) -> list[Cause]:
    """Returns the parts that moved the total in this direction, or else the largest parts."""
    after = head.by_part(figure.name)
    causes = []
    if base is not None:
        before = base.by_part(figure.name)
        for part in before | after:
            amount = after.get(part, 0) - before.get(part, 0)
            if part in before and part in after:
                change = movement(figure, before[part], after[part])
            else:
                change = f"{'added' if part in after else 'removed'}, with {figure.show(abs(amount))}"
            if amount * direction > 0:
                causes.append(_cause(part, change, amount))
    if not causes and direction > 0:
        causes = [_cause(part, figure.show(amount), amount) for part, amount in after.items()]
    return sorted(causes, key=lambda cause: -abs(cause.amount or 0))[:MOST_CAUSES]


def _cause(part: str, change: str, amount: int) -> Cause:
    return Cause(message=f"{part}: {change}.", change=change, amount=amount)
