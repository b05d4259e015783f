"""Refused nodes, grouped by cause."""

from collections import Counter
from collections.abc import Sequence
from itertools import groupby

from onnxray.report.compatibility import Effect, Issue
from onnxray.report.operator_uses import OperatorUse
from onnxray.targets.explaining.advice import FIX_SHAPES, best_fix, remedies_for
from onnxray.targets.explaining.last_resort import last_resort
from onnxray.targets.explaining.reasons import SHAPE_ARITHMETIC, reason
from onnxray.targets.judging.census import Census
from onnxray.targets.judging.judgement import Judgement
from onnxray.targets.judging.rules import Miss, Refusal
from onnxray.targets.spec import Target
from onnxray.text.remedies import either
from onnxray.text.units import plural

_GRAVITY: dict[Effect, int] = {"blocks": 0, "unknown": 1, "falls_back": 2, "warning": 3}
_MOST_CAUSES = 100  # Of one effect. The rest become one issue.


def all_issues(judgement: Judgement, census: Census, cuts: Sequence[int]) -> list[Issue]:
    """Returns the issues, the gravest first. Among equals the model's own lead, then those with most MACs."""
    issues = judgement.whole + _node_issues(judgement, census, cuts)
    issues.sort(key=lambda each: (_GRAVITY[each.effect], bool(each.node_ids), -each.macs, -each.node_count))
    if len(issues) <= _MOST_CAUSES:
        return issues
    shortened = []
    for _, of_one_effect in groupby(issues, lambda issue: issue.effect):
        shortened += _shortened(list(of_one_effect))
    return shortened


def _node_issues(judgement: Judgement, census: Census, cuts: Sequence[int]) -> list[Issue]:
    by_node = census.report.operator_uses.by_node
    cut_counts = Counter([by_node[node_id] for node_id in cuts])
    issues: dict[tuple[Effect, str], Issue] = {}
    causes: dict[tuple[Effect, str], tuple[Refusal, OperatorUse, Target]] = {}
    for index, refusal in judgement.refused.items():
        use, target, effect = census.uses[index], judgement.target, judgement.effect(index)
        preface = ""
        if judgement.cpu and (stranded := judgement.stranded(index)):
            refusal, target = stranded, judgement.cpu.target
            if use.invalid is None:
                preface = f"It falls back to the CPU of ONNX Runtime {target.release}. There: "
        arithmetic = _vanishes_with_fixed_shapes(refusal, use, target)
        text = SHAPE_ARITHMETIC if arithmetic else preface + reason(refusal, use, target)
        issue = issues.get((effect, text))
        if issue is None:
            first = census.report.node(census.node_ids[index][0])
            remedies = [FIX_SHAPES] if arithmetic else remedies_for(refusal, use, target, census)
            advice = either(*(remedy.text for remedy in remedies))
            code = "dynamic_shape" if arithmetic else refusal.code
            issue = issues[effect, text] = Issue(
                first.id, first.name, first.op_type, text, advice, [], code, effect, fix=best_fix(remedies)
            )
            causes[effect, text] = refusal, use, target
        issue.node_ids += census.node_ids[index]
        issue.macs += census.macs[index]
        issue.cut_count += cut_counts.get(index, 0)
    for key, issue in issues.items():
        issue.node_ids.sort()
        issue.node_count = len(issue.node_ids)
        issue.advice = issue.advice or last_resort(issue, *causes[key])
    return list(issues.values())


def _vanishes_with_fixed_shapes(refusal: Refusal, use: OperatorUse, target: Target) -> bool:
    """Whether the refused node only computes a shape, so that the target would fold it if shapes were fixed."""
    if target.onnx_runtime or refusal.code == "control_flow":
        return False
    return refusal.miss > Miss.UNDECIDED and use.is_shape_arithmetic


def _shortened(issues: list[Issue]) -> list[Issue]:
    rest = issues[_MOST_CAUSES:]
    if len(rest) < 2:
        return issues
    first, node_ids = rest[0], sorted(node_id for issue in rest for node_id in issue.node_ids)
    text = f"{plural(len(rest), 'more cause')}, such as: {first.reason}"
    remedy = "Mend the causes above and analyse the model again, which brings these into view."
    merged = Issue(
        first.node_id,
        first.node,
        first.op_type,
        text,
        remedy,
        node_ids,
        "more",
        first.effect,
        len(node_ids),
        fix="none",
    )
    merged.macs, merged.cut_count = sum(each.macs for each in rest), sum(each.cut_count for each in rest)
    return [*issues[:_MOST_CAUSES], merged]
