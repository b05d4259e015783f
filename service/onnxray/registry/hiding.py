"""Removes, from what a limited token reads about its own models, the names of others and the comparisons with them.

A record's fields say what it was compared with. Of its messages, only the kinds that never involve a base are kept.
"""

import copy
import re
from collections.abc import Collection, Sequence
from typing import TypeVar

import sqlalchemy as sa
from msgspec.structs import replace

from onnxray.gate import Policy, Verdict
from onnxray.gate.bundles.policy import BundlePolicy
from onnxray.gate.rule_names import RuleName
from onnxray.gate.verdict import RuleResult
from onnxray.registry import names
from onnxray.registry.access import Access
from onnxray.registry.records import AcceptedRegression
from onnxray.registry.runs import results
from onnxray.report.findings import Finding
from onnxray.report.fixes import Fix
from onnxray.report.runs import RUN_FINDING_SEVERITIES, Run

V = TypeVar("V", bound=Verdict)

_HIDDEN = "It was compared with a model that this token may not see."
_MASK = "(hidden)"
_FINDINGS_OF_COMPARING = ("not_compared", "compared_on_generated_inputs", "dead_output")
# The checks behind these never see the base. Any other finding of a run may tell of it, so a new one starts hidden.
_FINDINGS_OF_ONE_MODEL = (
    "activation_overflow",
    "batch_dependent",
    "differs_from_expected",
    "does_not_load",
    "measured_on_cpu",
    "optimizer_mismatch",
    "output_mismatch",
    "provider_fallback",
    "random_output",
    "reduced_precision",
    "runtime_mismatch",
    "samples_converted",
)


def visible_address(access: Access, address: str | None) -> str | None:
    """Returns MODEL or MODEL@REF as it is, or None if the token may not see that model."""
    return address if address and access.sees(_model_of(address)) else None


def visible_fix(access: Access, fix: Fix) -> Fix:
    return replace(fix, stored_as=visible_address(access, fix.stored_as))


def visible_runs(connection: sa.Connection, access: Access, ids: Sequence[int]) -> list[Run]:
    """Returns the runs, newest first."""
    return [_visible_run(access, run) for run in results.load_runs(connection, ids)]


def _visible_run(access: Access, run: Run) -> Run:
    if not _is_hidden(access, run.base):
        return run
    if run.status != "ended" and not run.case_count:
        return replace(run, base=None)
    error = run.error
    if error and run.outcome == "not_tried":  # Any other error is the runtime's, about this model.
        error = replace(error, message=_HIDDEN)
    return replace(
        run,
        base=None,
        against=None,
        not_compared=_HIDDEN,
        error=error,
        gaps=run.gaps and [replace(gap, message=_HIDDEN) for gap in run.gaps if gap.kind != "comparison"],
        findings=_without_comparison(run.findings),
    )


def _without_comparison(findings: list[Finding]) -> list[Finding]:
    return [
        replace(each, message=_HIDDEN, advice="") if _may_tell_of_base(each.code) else each
        for each in findings
        if each.code not in _FINDINGS_OF_COMPARING
    ]


def _may_tell_of_base(code: str) -> bool:
    return code in RUN_FINDING_SEVERITIES and code not in _FINDINGS_OF_ONE_MODEL


def has_hidden_run(access: Access, verdict: Verdict) -> bool:
    """Whether the verdict rests on a run whose base the token may not see."""
    return any(_is_hidden(access, base) for base in verdict.bases or ())


def visible_verdict(access: Access, verdict: V) -> V:
    """The outcome of the verdict and of each rule stays."""
    has_hidden_rule = any(_is_hidden(access, result.name.against) for result in verdict.results)
    if not has_hidden_rule and not has_hidden_run(access, verdict):
        return verdict
    findings = _without_comparison(verdict.findings)
    if verdict.bases is None:  # Release 0.2.0 did not record what its sentences tell of or quote.
        bases, secret, quotable = None, {*verdict.measurements, *verdict.answers}, set()
    else:
        bases = {base: said for base, said in verdict.bases.items() if not _is_hidden(access, base)}
        secret = {each for base, said in verdict.bases.items() if base not in bases for each in said}
        quotable = {finding.message for finding in findings}
    return replace(
        verdict,
        policy=None,
        results=[_visible_result(access, result, quotable) for result in verdict.results],
        findings=findings,
        answers=[each for each in verdict.answers if each not in secret],
        measurements=[_HIDDEN if each in secret else each for each in verdict.measurements],
        bases=bases,
    )


def visible_policy(access: Access, policy: Policy, text: str) -> tuple[Policy, str]:
    """Returns a stored policy and its text. The mask is no model's name, so storing them again is refused."""
    shown = copy.deepcopy(policy)
    of_parts = shown.parts.values() if isinstance(shown, BundlePolicy) else ()
    hidden = set()
    for rule in (*shown.run, *(rule for part in of_parts for rule in part.run or ())):
        if rule.against and _is_hidden(access, rule.against):
            hidden.add(_model_of(rule.against))
            rule.against = _MASK
    return shown, _masked(text, hidden)


def visible_acceptance(access: Access, accepted: AcceptedRegression) -> AcceptedRegression:
    return replace(accepted, rules=[_visible_rule(access, rule) for rule in accepted.rules])


def _visible_result(access: Access, result: RuleResult, quotable: Collection[str]) -> RuleResult:
    """`quotable` has the messages of the findings that the token may read."""
    if not _is_hidden(access, result.name.against) and not _may_quote_any_run(result, quotable):
        return result
    rule = _visible_rule(access, result.rule)
    return replace(
        result, rule=rule, message=_HIDDEN, causes=[], breach=None, inherited_breach=None, quotes=[]
    )


def _may_quote_any_run(result: RuleResult, quotable: Collection[str]) -> bool:
    """A `forbid` rule judges all the runs at once, so its name does not say which base its message tells of."""
    if not result.name.forbids_run_findings or result.status == "passed":
        return False
    return not result.quotes or any(quote not in quotable for quote in result.quotes)


def _visible_rule(access: Access, rule: str) -> str:
    name = RuleName.parse(rule)
    return str(name.with_against(_MASK)) if _is_hidden(access, name.against) else rule


def _masked(text: str, models: set[str]) -> str:
    """Replaces each of these models' names, with any @REF after it, in the text of a user's policy."""
    for model in models:
        text = re.sub(rf"(?<![\w.-]){re.escape(model)}(@[\w.+-]+)?(?![\w-]|\.\w)", _MASK, text)
    return text


def _is_hidden(access: Access, address: str | None) -> bool:
    return bool(address) and not visible_address(access, address)


def _model_of(address: str) -> str:
    return names.split_address(address)[0]
