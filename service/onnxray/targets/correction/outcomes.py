"""One target's verdict after a load or a refusal. `name` is the runtime in words, with its release."""

from msgspec.structs import replace

from onnxray.report.compatibility import Compatibility, Effect, Issue, Placement
from onnxray.report.runs import Run
from onnxray.text.units import plural

# The codes of issues that come from a run, not from a rule.
REFUSED, _MISMATCH = "refused", "runtime_mismatch"
_ADVICE = "Mend what the runtime's message names, or export the model again."


def is_blocked_by_a_rule(entry: Compatibility) -> bool:
    return any(issue.effect == "blocks" and issue.code != REFUSED for issue in entry.issues)


def loaded(entry: Compatibility, run: Run, name: str) -> Compatibility:
    warnings = [issue for issue in entry.issues if issue.effect == "warning" and issue.code != _MISMATCH]
    warnings += [
        Issue(None, None, None, finding.message, finding.advice, [], _MISMATCH, "warning", fix="none")
        for finding in run.findings
        if finding.code == _MISMATCH
    ]
    if run.outcome == "ran":
        message = f"{name} loaded and ran it."
    else:
        inputs = "generated inputs" if run.samples is None else "the samples"
        message = f"It loads in {name}, but did not run on {inputs}."
    if warnings:
        message += f" Mind {plural(len(warnings), 'warning')}."
    # No share means that the model has no MACs, or that they were not counted.
    macs_share = None if entry.macs_share is None else 1.0
    node_share = 1.0 if entry.node_share is not None or is_blocked_by_a_rule(entry) else None
    return replace(
        entry,
        verdict="runs",
        basis="measured",
        node_share=node_share,
        macs_share=macs_share,
        issues=warnings,
        message=message,
        if_fixed=Placement("runs", node_share, macs_share, None) if entry.if_fixed else None,
        confirmed_by_run=run.id,
    )


def refused(entry: Compatibility, run: Run, name: str) -> Compatibility:
    predicted = [issue for issue in entry.issues if issue.code != REFUSED]
    refusal = _refusal(run, name, "blocks")
    corrected = replace(
        entry,
        verdict="blocked",
        basis="measured",
        message=f"{name} refused to load it.",
        confirmed_by_run=run.id,
    )
    if is_blocked_by_a_rule(entry):
        # A rule's issue comes first, since it has the plainer reason and the better advice.
        blocking = [issue for issue in predicted if issue.effect == "blocks"]
        milder = [issue for issue in predicted if issue.effect != "blocks"]
        return replace(corrected, issues=[*blocking, refusal, *milder])
    return replace(
        corrected,
        issues=[refusal, *predicted],
        node_share=None,
        node_total=None,
        macs_share=None,
        if_fixed=Placement("unknown", None, None, None) if entry.if_fixed else None,
    )


def doubted(entry: Compatibility, run: Run, name: str) -> Compatibility:
    """The shares stay: they say what the target would take if the model did load."""
    others = [issue for issue in entry.issues if issue.code != REFUSED]
    is_predicted_to_load = entry.confirmed_by_run is None and entry.verdict in ("runs", "partial")
    # Of two runs that cast doubt the earlier is named, in whichever order they are applied.
    is_doubted_later = entry.verdict == "unknown" and (entry.confirmed_by_run or 0) > (run.id or 0)
    if not is_predicted_to_load and not is_doubted_later:
        return entry
    return replace(
        entry,
        verdict="unknown",
        issues=[_refusal(run, name, "unknown"), *others],
        message=f"No known limit stops it, but {name} refused it for a reason that the "
        "rules did not foresee. This target was not tried, and may refuse it too.",
        if_fixed=replace(entry.if_fixed, verdict="unknown") if entry.if_fixed else None,
        confirmed_by_run=run.id,
    )


def _refusal(run: Run, name: str, effect: Effect) -> Issue:
    said = run.error.message if run.error else "It gave no reason."
    reason = f"{name} refused to load the model: {said}"
    node_id = run.error.node_id if run.error else None
    if node_id is None:
        return Issue(None, None, None, reason, _ADVICE, [], REFUSED, effect, fix="none")
    places = [place for finding in run.findings for place in finding.places]
    node = next((place.name for place in places if place.node_id == node_id), None)
    return Issue(node_id, node, None, reason, _ADVICE, [node_id], REFUSED, effect, node_count=1, fix="none")
