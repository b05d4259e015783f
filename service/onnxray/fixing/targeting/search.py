"""Rewrite in rounds, asking the target after each, and keep the best state."""

from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from onnxray.fixing.cleanup.steps import inline_functions, tidy
from onnxray.fixing.draft.facts import DraftAnalysis
from onnxray.fixing.draft.graphs import name_of
from onnxray.fixing.draft.model import Checkpoint, Draft
from onnxray.fixing.errors import BlockedError, CannotFixError
from onnxray.fixing.progress import report_progress
from onnxray.fixing.targeting.bodies import first_opset_with_body
from onnxray.fixing.targeting.opsets import fit_versions, fold_leftovers, move_to_opset
from onnxray.fixing.targeting.rewriting import RewriteLog, Rewriter
from onnxray.fixing.verify.checks import blocking_obstacles
from onnxray.report.compatibility import Compatibility, Issue
from onnxray.targets import Target, check_targets
from onnxray.targets.explaining.advice import BEYOND_A_REWRITE
from onnxray.targets.rewrites import REWRITES
from onnxray.targets.spec import within

_MOST_ROUNDS = 12
_MOST_OPSETS_TRIED = 2
_OLDEST_USEFUL_OPSET, _NEWEST_OPSET = 7, 24


class _Score(NamedTuple):
    """Lower is better, and an earlier field outweighs the later ones."""

    blocked_nodes: int  # Of the original.
    cpu_macs_share: float
    partitions: int
    cpu_nodes: int


@dataclass(frozen=True)
class _State:
    score: _Score
    snapshot: Checkpoint
    facts: DraftAnalysis
    entry: Compatibility


def fit_to_target(draft: Draft, target: Target) -> None:
    """Leaves the draft in the best state found. Raises BlockedError if the target loads none of them."""
    history = RewriteLog()
    fit_versions(draft, target, history)
    start = draft.snapshot()
    best = _rewrite(draft, target, history)
    for opset in _other_opsets(best, target)[:_MOST_OPSETS_TRIED]:
        draft.restore(start)
        with suppress(CannotFixError):
            history = RewriteLog()
            move_to_opset(draft, opset, target, history)
            fit_versions(draft, target, history)
            best = min(best, _rewrite(draft, target, history), key=lambda state: state.score)
    draft.restore(best.snapshot)
    if best.entry.verdict == "blocked":
        obstacles = blocking_obstacles(draft, best.facts.report, best.entry)
        if free := best.facts.report.summary.dims:
            for obstacle in obstacles:
                hint = f"More can be rewritten once the dynamic dimensions are fixed: {', '.join(free)}."
                obstacle.advice = f"{obstacle.advice or ''} {hint}".strip()
        raise BlockedError(*obstacles)


def _rewrite(draft: Draft, target: Target, history: RewriteLog) -> _State:
    best = None
    for number in range(1, _MOST_ROUNDS + 1):
        report_progress(f"Rewriting for {target.id} at opset {draft.opset}, round {number}")
        facts = draft.analyse()
        if history.sources and fold_leftovers(draft, facts, history):
            facts = draft.analyse()
        (entry,) = check_targets(facts.report, [target], offers_a_fix=False)
        issues = [issue for issue in entry.issues if issue.is_refusal]
        state = _State(_score(draft, facts, entry, issues), draft.snapshot(), facts, entry)
        if best is None or state.score < best.score:
            best = state
        if not issues or not _round(draft, facts, target, issues, history):
            break
        tidy(draft)
    assert best is not None
    return best


def _round(
    draft: Draft, facts: DraftAnalysis, target: Target, issues: list[Issue], history: RewriteLog
) -> bool:
    """Changes each refused node that it can, and returns whether there was one."""
    in_functions = any(each >= len(facts.report.nodes) for issue in issues for each in issue.node_ids)
    refuses_calls = any(issue.code == "local_function" for issue in issues)
    if (in_functions or refuses_calls) and inline_functions(draft):
        return True
    refused = {node: issue for issue in issues for node in facts.nodes(issue.node_ids)}
    # ONNX Runtime needs a kernel even for a node that it folds as it loads.
    constant = {
        name_of(node)
        for node in refused
        if node.outputs
        and facts.value(node.outputs[0]).constant == "always"
        and "uantize" not in node.op_type
    }
    if constant - history.to_fold:
        history.to_fold |= constant
        if fold_leftovers(draft, facts, history):
            return True
    rewriter, has_changed = Rewriter(draft, facts, target, history), False
    for node in draft.nodes():
        issue = refused.get(node)
        if issue is None or node.graph is None or issue.code in BEYOND_A_REWRITE:
            continue
        is_retyped = issue.code == "dtype" and rewriter.retype(node)
        if is_retyped or rewriter.rewrite(node, is_blocked=issue.effect == "blocks"):
            has_changed = True
    return has_changed


def _score(draft: Draft, facts: DraftAnalysis, entry: Compatibility, issues: list[Issue]) -> _Score:
    blocked: set[object] = set()
    for issue in issues:
        if issue.effect == "blocks":
            names = [facts.report.node(node_id).name for node_id in issue.node_ids]
            blocked.update(draft.origins[name].id if name in draft.origins else name for name in names)
            blocked.update([] if names else [issue.reason])
    on_cpu = sum(issue.node_count for issue in issues if issue.effect == "falls_back")
    if blocked or not on_cpu:
        return _Score(len(blocked), 0, 0, 0)
    # A delegate that takes nothing has no partitions, which is the worst case and not the best.
    return _Score(0, round(1 - (entry.macs_share or 0), 3), entry.partitions or 2**31, on_cpu)


def _other_opsets(state: _State, target: Target) -> list[int]:
    """Returns opsets at which a refused node is supported or can be rewritten, the nearest first."""
    report, opsets = state.facts.report, set()
    current = report.summary.opset or 0
    for issue in state.entry.issues:
        if not issue.is_refusal:
            continue
        if issue.code == "opset_range":
            ranges = [target.opset_range]
        elif issue.code in ("opset", "dtype") and issue.node_id is not None:
            use = report.operator_uses.uses[report.operator_uses.by_node[issue.node_id]]
            ranges = [entry.opsets for entry in target.ops.get(use.operator, ())]
        elif successors := [each.opset for each in REWRITES.get(issue.op_type or "", ()) if each.opset]:
            ranges = [(successors[0], None)]
        elif issue.op_type and (first := first_opset_with_body(issue.op_type)):
            ranges = [(first, None)]
        else:
            continue
        for low, high in filter(None, ranges):
            opsets.add(min(max(current, low or 0), high or _NEWEST_OPSET))
    allowed = target.opset_range or (None, None)
    usable = [each for each in opsets - {current} if each >= _OLDEST_USEFUL_OPSET and within(each, allowed)]
    return sorted(usable, key=lambda opset: (abs(opset - current), opset))
