"""What must hold before a fix starts, and before its result is handed out."""

from collections.abc import Iterator

from onnxray.fixing.draft.model import MOST_LISTED_NAMES, Draft
from onnxray.fixing.errors import CannotFixError
from onnxray.fixing.progress import report_progress
from onnxray.fixing.verify.branches import unreached_values
from onnxray.fixing.verify.goals import check_is_measured, goal_for
from onnxray.fixing.verify.recording import explain
from onnxray.fixing.verify.reference import Original
from onnxray.report import Report
from onnxray.report.compatibility import Compatibility
from onnxray.report.findings import Finding
from onnxray.report.fixes import Drawback, Fix, FixFigures, Obstacle
from onnxray.running import Model
from onnxray.running.findings import bounded
from onnxray.running.float16 import computes_in_float16
from onnxray.running.runtimes.base import RuntimeFailure
from onnxray.running.session.staging import StagedModel
from onnxray.text.remedies import either

_BEYOND_FIXING = ("cyclic_graph", "dangling_input", "invalid_tensor", "missing_external_data")


def check_is_sound(report: Report) -> None:
    """Raises CannotFixError if the model has a fault that only its maker can mend."""
    if faults := [finding for finding in report.findings if finding.code in _BEYOND_FIXING]:
        raise CannotFixError(*map(_finding_obstacle, faults))


def figures_of(report: Report, entry: Compatibility | None) -> FixFigures:
    summary = report.summary
    figures = FixFigures(
        file_bytes=summary.file_bytes,
        node_count=summary.node_count,
        opset=summary.opset,
        ir_version=summary.ir_version,
    )
    if entry:
        figures.verdict = entry.verdict
        figures.macs_share, figures.partitions = entry.macs_share, entry.partitions
    return figures


def blocking_obstacles(draft: Draft, report: Report, entry: Compatibility) -> list[Obstacle]:
    """Returns what keeps the draft, of which `report` is the analysis, from loading on a target."""
    return [
        draft.obstacle(issue.reason, issue.advice, [report.node(each).name for each in issue.node_ids])
        for issue in entry.issues
        if issue.effect == "blocks"
    ]


def verify(fix: Fix, draft: Draft, result: Model, reference: Original) -> None:
    """Fills in the answer's figures. Raises CannotFixError unless the written result meets every goal."""
    report, original = result.report, draft.original.report
    _check_analysis(report, reference)
    if draft.changes.approximates and reference.no_evidence:
        raise CannotFixError(reference.no_evidence)
    report_progress("Comparing the result with the original")
    with draft.scratch() as folder:
        staged = StagedModel(result, folder, draft.process)
        goal = goal_for(fix.options, original, draft.changes.approximates)
        try:
            judgement = reference.judge(staged, goal)
            if computes_in_float16(report):
                deployed = reference.judge(staged, goal, as_deployed=True)
                # An original in float16 was itself rounded, so its answers say nothing of this run's.
                judgement.misses += [] if computes_in_float16(original) else deployed.misses
        except RuntimeFailure as failure:
            found = explain("The result could not be run", staged, failure)
            raise CannotFixError(draft.obstacle(found.reason, None, found.nodes)) from None
        fix.verified_on, fix.case_count = reference.input_shapes(), len(reference.trials)
        fix.comparison, fix.probes = judgement.comparison, judgement.probed
        for miss in judgement.misses[:1]:
            changed = [
                name for change in draft.changes.records() if change.approximates for name in change.names
            ]
            reason, advice = f"The result differs from the original: {miss.how}.", None
            if not goal.is_exact:
                advice = either(miss.advice, "Use a target that needs no approximation.")
            elif miss.is_failure:
                advice = miss.advice
            elif (
                miss.trial in reference.trials
                and (plain := reference.compare_unoptimised(staged))
                and not goal.miss(plain)
            ):
                reason += " They agree without ONNX Runtime's optimisations, which treat the two differently."
            raise CannotFixError(draft.obstacle(reason, advice, changed))
        if judgement.unanswered:
            raise CannotFixError(judgement.unanswered[0])
        check_is_measured(fix.options, fix.comparison)
    fix.after = figures_of(report, None)
    if report.summary.dims and len(fix.verified_on) == 1:
        fix.notes.append("Sizes are free, and the result was verified at only one.")


def unverified_parts(draft: Draft, result: Model, reference: Original) -> Iterator[Drawback]:
    """Yields what may have changed, and no comparison has covered."""
    if reference.is_same_program:
        return
    if empty := reference.empty_outputs:
        more = f" and {len(empty) - 1:,} more are" if len(empty) > 1 else " is"
        yield Drawback(
            "unverified", bounded(f'the output "{empty[0]}"{more} unverified for being always empty')
        )
    # A rewrite is verified by forcing its branch, or is not made. No branch can stay behind at the old opset.
    if draft.has_subgraphs and draft.changes.names("opset"):
        with draft.scratch() as folder:
            staged = StagedModel(result, folder, draft.process)
            unreached = unreached_values(staged, reference.trials_with("sizes"))
        if unreached:
            yield Drawback("unverified", "a branch that never ran is unverified at the new opset")


def time_both(fix: Fix, draft: Draft, result: Model, reference: Original) -> None:
    assert fix.before is not None and fix.after is not None
    if reference.is_same_program:
        fix.notes.append(
            "ONNX Runtime optimises both to the same graph with the same weights, so there they answer alike on "
            "every input and take equally long."
        )
        return
    report_progress("Timing both")
    with draft.scratch() as folder:
        try:
            staged = StagedModel(result, folder, draft.process)
            fix.before.latency_ms, fix.after.latency_ms = reference.latencies(staged)
        except RuntimeFailure as failure:
            fix.notes.append(f"Latency was not measured. {failure.message}")


def _check_analysis(report: Report, reference: Original) -> None:
    """The result may keep a fault of the original, such as a NaN in a weight, and may not add one."""
    for finding in (each for each in report.findings if each.severity == "error"):
        if all(had.code != finding.code for had in reference.staged.report.findings):
            raise CannotFixError(Obstacle(f"The result would have a new fault. {finding.message}"))


def _finding_obstacle(finding: Finding) -> Obstacle:
    places = [place for place in finding.places[:MOST_LISTED_NAMES] if place.node_id is not None]
    node_ids = [place.node_id for place in places if place.node_id is not None]
    return Obstacle(
        finding.message, finding.advice, None, len(places), [each.name for each in places], node_ids
    )
