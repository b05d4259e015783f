"""Removes, from what a limited token reads about its own models, the names of others and the comparisons with them."""

import copy
import re
from collections.abc import Sequence
from typing import TypeVar

import msgspec
import sqlalchemy as sa
from msgspec.structs import replace

from onnxray.gate import Policy, Verdict
from onnxray.gate.bundles.policy import BundlePolicy
from onnxray.gate.rule_names import RuleName
from onnxray.gate.verdict import RuleResult
from onnxray.registry.access import Access
from onnxray.registry.records import AcceptedRegression
from onnxray.registry.runs import results
from onnxray.report.fixes import Fix
from onnxray.report.runs import Run

V = TypeVar("V", bound=Verdict)

_HIDDEN = "It was compared with a model that this token may not see."
_MASK = "(hidden)"
_FINDINGS_OF_COMPARING = ("not_compared", "compared_on_generated_inputs", "dead_output")


def visible_address(access: Access, address: str | None) -> str | None:
    """Returns MODEL or MODEL@REF as it is, or None if the token may not see that model."""
    return address if address and access.sees(_model_of(address)) else None


def visible_fix(access: Access, fix: Fix) -> Fix:
    return replace(fix, stored_as=visible_address(access, fix.stored_as))


def visible_runs(connection: sa.Connection, access: Access, ids: Sequence[int]) -> list[Run]:
    """Returns the runs, newest first."""
    runs = results.load_runs(connection, ids)
    if not access.pattern:
        return runs
    return [
        _visible_run(access, run, results.request_of(connection, run.id).against) for run in runs if run.id
    ]


def _visible_run(access: Access, run: Run, against: str | None) -> Run:
    """`against` is the version that the run was asked to compare with."""
    has_figures = run.status == "ended" or run.case_count
    if against is None or visible_address(access, against) or not has_figures:
        return run
    hidden = {_model_of(against)}
    return replace(
        run,
        against=None,
        not_compared=_HIDDEN,
        error=run.error and (replace(run.error, message=_HIDDEN) if _names(run.error, hidden) else run.error),
        gaps=run.gaps and [gap for gap in run.gaps if gap.kind != "comparison" and not _names(gap, hidden)],
        findings=[
            each
            for each in run.findings
            if each.code not in _FINDINGS_OF_COMPARING and not _names(each, hidden)
        ],
    )


def visible_verdict(access: Access, verdict: V) -> V:
    """The outcome of the verdict and of each rule stays."""
    compared = {address for result in verdict.results if (address := result.name.against)}
    hidden = {_model_of(address) for address in compared if not visible_address(access, address)}
    if not hidden:
        return verdict
    return replace(
        verdict,
        policy=None,
        results=[_visible_result(access, result, hidden) for result in verdict.results],
        findings=[each for each in verdict.findings if not _names(each, hidden)],
        answers=[each for each in verdict.answers if not _names(each, hidden)],
        measurements=[_HIDDEN if _names(each, hidden) else each for each in verdict.measurements],
    )


def visible_policy(access: Access, policy: Policy, text: str) -> tuple[Policy, str]:
    """Returns a stored policy and its text. The mask is no model's name, so storing them again is refused."""
    shown = copy.deepcopy(policy)
    of_parts = shown.parts.values() if isinstance(shown, BundlePolicy) else ()
    hidden = set()
    for rule in (*shown.run, *(rule for part in of_parts for rule in part.run or ())):
        if rule.against and not visible_address(access, rule.against):
            hidden.add(_model_of(rule.against))
            rule.against = _MASK
    return shown, _masked(text, hidden)


def visible_acceptance(access: Access, accepted: AcceptedRegression) -> AcceptedRegression:
    return replace(accepted, rules=[_visible_rule(access, rule) for rule in accepted.rules])


def _visible_result(access: Access, result: RuleResult, hidden: set[str]) -> RuleResult:
    rule = _visible_rule(access, result.rule)
    if (
        rule == result.rule
        and not _names(result, hidden)
        and _masked(result.message, hidden) == result.message
    ):
        return result
    return replace(
        result, rule=rule, message=_HIDDEN, causes=[], breach=None, inherited_breach=None, quotes=[]
    )


def _visible_rule(access: Access, rule: str) -> str:
    name = RuleName.parse(rule)
    is_hidden = name.against and not visible_address(access, name.against)
    return str(name.with_against(_MASK)) if is_hidden else rule


def _masked(text: str, models: set[str]) -> str:
    """Replaces each of these models' names, with any @REF after it."""
    for model in models:
        text = re.sub(rf"(?<![\w.-]){re.escape(model)}(@[\w.+-]+)?(?![\w-]|\.\w)", _MASK, text)
    return text


def _names(record: object, models: set[str]) -> bool:
    """Whether any text in the record names a version of one of these models.

    The name is looked for everywhere, whatever the wording, so that no new message or older release can leak it.
    """
    text = msgspec.json.encode(record).decode()
    return any(f"{model}@" in text for model in models)


def _model_of(address: str) -> str:
    return address.partition("@")[0]
