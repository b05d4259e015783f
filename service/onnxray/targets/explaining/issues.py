"""Groups refused nodes by cause, adds the `onnxray fix` command that mends one, and words the verdict."""

import re
import shlex
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import groupby

from msgspec.structs import replace

from onnxray.report.compatibility import Compatibility, Coverage, Effect, Issue, OperatorUse, Placement
from onnxray.report.findings import fix_command
from onnxray.targets.catalog import builtin_targets
from onnxray.targets.explaining.advice import FIX_SHAPES, best_fix, last_resort, remedies_for
from onnxray.targets.explaining.reasons import SHAPE_ARITHMETIC, reason
from onnxray.targets.judging.census import Census
from onnxray.targets.judging.kernels import Judgement
from onnxray.targets.judging.rules import Miss, Unsupported
from onnxray.targets.spec import Target
from onnxray.text.remedies import either
from onnxray.text.units import format_portion, plural

GRAVITY: dict[Effect, int] = {"blocks": 0, "unknown": 1, "falls_back": 2, "warning": 3}
_MOST_CAUSES = 100  # Of one effect. The rest become one issue.
_UNCHECKED: dict[Coverage, str] = {
    "names": "Little more than operator names could be checked, so this is no guarantee.",
    "limits": "Few or no element types could be checked, so this is no guarantee.",
    "types": "",
}
_MOST_DIMS = 4


def all_issues(judgement: Judgement, census: Census, cuts: Sequence[int]) -> list[Issue]:
    """Returns the issues, the gravest first. Among equals the model's own lead, then those with most MACs."""
    issues = judgement.whole + _node_issues(judgement, census, cuts) + _once_fixed(judgement, census)
    issues.sort(key=lambda each: (GRAVITY[each.effect], bool(each.node_ids), -each.macs, -each.node_count))
    if len(issues) <= _MOST_CAUSES:
        return issues
    shortened = []
    for _, of_one_effect in groupby(issues, lambda issue: issue.effect):
        shortened += _shortened(list(of_one_effect))
    return shortened


def _once_fixed(judgement: Judgement, census: Census) -> list[Issue]:
    """Returns warnings of what would block the model if the advice to fix its shapes were followed."""
    certain = {index: each for index, each in judgement.once_fixed.items() if each.miss is Miss.CERTAIN}
    later = Judgement(judgement.target, [], judgement.cpu, certain)
    issues = _node_issues(later, census, ())
    for issue in issues:
        issue.reason = f"Once the input shapes are fixed: {issue.reason}"
        issue.code, issue.effect, issue.fix = "once_fixed", "warning", "none"
    return issues


def _node_issues(judgement: Judgement, census: Census, cuts: Sequence[int]) -> list[Issue]:
    by_node = census.report.operator_uses.by_node
    cut_counts = Counter([by_node[node_id] for node_id in cuts])
    issues: dict[tuple[Effect, str], Issue] = {}
    causes: dict[tuple[Effect, str], tuple[Unsupported, OperatorUse, Target]] = {}
    for index, refusal in judgement.refused.items():
        use, target, effect = census.uses[index], judgement.target, judgement.effect(index)
        preface = ""
        if judgement.cpu and (stranded := judgement.stranded(index)):
            refusal, target = stranded, judgement.cpu.target
            if use.invalid is None:
                preface = f"It falls back to the CPU of ONNX Runtime {target.release}. There: "
        arithmetic = _vanishes_with_fixed_shapes(refusal, use, target)
        is_absent = arithmetic and not refusal.is_taken
        text = SHAPE_ARITHMETIC if is_absent else preface + reason(refusal, use, target)
        issue = issues.get((effect, text))
        if issue is None:
            first = census.report.node(census.node_ids[index][0])
            remedies = (
                [FIX_SHAPES] if arithmetic else remedies_for(refusal, use, _refuser(refusal, target), census)
            )
            advice = either(*(remedy.text for remedy in remedies))
            code = "dynamic_shape" if is_absent else refusal.code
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


def _refuser(refusal: Unsupported, target: Target) -> Target:
    """Returns the facts that refused. A converter's runtime takes the target's id, since no user can replace it."""
    if refusal.in_converter and target.converter_runtime:
        return replace(builtin_targets()[target.converter_runtime], id=target.id)
    return target


def _vanishes_with_fixed_shapes(refusal: Unsupported, use: OperatorUse, target: Target) -> bool:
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
    merged = replace(first, reason=text, advice=remedy, code="more", fix="none")
    merged.node_ids, merged.node_count = node_ids, len(node_ids)
    merged.macs, merged.cut_count = sum(each.macs for each in rest), sum(each.cut_count for each in rest)
    return [*issues[:_MOST_CAUSES], merged]


def verdict_message(
    target: Target,
    placement: Placement,
    if_fixed: Placement | None,
    issues: Sequence[Issue],
    macs_complete: bool,
) -> str:
    sentences = [_verdict(target, placement, issues)]
    if if_fixed is not None and _outcome(if_fixed) != _outcome(placement) and placement.verdict != "runs":
        if target.kind == "delegate" and if_fixed.verdict != "blocked":
            sentences.append(f"With fixed input shapes: {_figures(if_fixed)}.")
        elif if_fixed.verdict == "blocked" and placement.verdict != "blocked":
            sentences.append("With fixed input shapes it would be blocked.")
        elif if_fixed.verdict == "runs":
            sentences.append("With fixed input shapes nothing would stop it.")
    if placement.verdict == "partial" and not macs_complete:
        sentences.append("The MACs that cannot be known are left out.")
    if placement.verdict in ("runs", "partial"):
        sentences.append(_UNCHECKED[target.coverage])
        if warnings := sum(issue.effect == "warning" for issue in issues):
            sentences.append(f"Mind {plural(warnings, 'warning')}.")
    return " ".join(filter(None, sentences))


def _outcome(placement: Placement) -> tuple[object, ...]:
    return placement.verdict, placement.node_share, placement.macs_share, placement.partitions


def _verdict(target: Target, placement: Placement, issues: Sequence[Issue]) -> str:
    if placement.verdict in ("blocked", "unknown"):
        effect = "blocks" if placement.verdict == "blocked" else "unknown"
        causes = [issue for issue in issues if issue.effect == effect]
        count = sum(issue.node_count for issue in causes)
        scope = plural(len(causes), "cause") + (f", at {plural(count, 'node')}" if count else "")
        return f"Blocked by {scope}." if effect == "blocks" else f"The facts do not decide: {scope}."
    if placement.verdict == "partial":
        if not placement.partitions:
            return "Loads, but every node falls back to the CPU."
        return f"Some nodes fall back to the CPU. Accelerated: {_figures(placement)}."
    if target.coverage == "names":
        return "Every operator is on its list."
    if target.kind == "delegate":
        return "It accepts every node."
    return "Loads." if target.onnx_runtime and target.basis == "measured" else "No known limit stops it."


def placement_text(result: Compatibility) -> str | None:
    """Returns how much of a model a delegate takes and in how many pieces, or None unless it is `partial`."""
    if result.verdict != "partial":
        return None
    if not result.partitions:
        return "all on the CPU"
    nodes = _nodes_left(result.node_total)
    share, noun = (result.node_share, nodes) if result.macs_share is None else (result.macs_share, "MACs")
    return f"{format_portion(share or 0)} of {noun} in {plural(result.partitions, 'partition')}"


def _figures(placement: Placement) -> str:
    shares = [(placement.node_share, _nodes_left(placement.node_total)), (placement.macs_share, "MACs")]
    text = " and ".join(f"{format_portion(share)} of {noun}" for share, noun in shares if share is not None)
    return f"{text or 'no nodes'} in {plural(placement.partitions or 0, 'partition')}"


def _nodes_left(total: int | None) -> str:
    """Names what a share of nodes is a share of, which is less than the model's count of nodes."""
    return f"the {'nodes' if total is None else plural(total, 'node')} left after folding"


def general_caveats(target: Target, census: Census) -> Iterator[str]:
    report = census.report
    if _UNCHECKED[target.coverage]:
        yield _UNCHECKED[target.coverage]
    yield from target.caveats
    if target.dynamic_shapes is None and census.has_free_dims:
        yield "The model has free input dimensions, and how far it takes those is not recorded."
    if report.function_nodes and not (target.onnx_runtime or target.fallback):
        yield "Local functions are judged as if inlined. If it refuses them, inline them with onnx.inliner."
    if target.kind == "delegate":
        if not report.summary.macs_complete:
            yield "Some MACs cannot be known; the share is of the known ones."
        if any(finding.code == "initializer_as_input" for finding in report.findings):
            yield "Initializers that are also inputs are judged as constants. Remove them from the inputs."


def with_fix_command(issue: Issue, target: Target, census: Census, can_verify: bool) -> Issue:
    """Returns the issue with the command in its advice, or with no fix if none can be offered.

    It never changes `issue`, since a delegate shares the issues of the whole model with its CPU.
    """
    if issue.fix in ("none", "cleanup"):  # A finding's advice names the clean-up already.
        return issue
    if not can_verify or not issue.is_refusal:
        return replace(issue, fix="none")
    option = f"--target {target.id}" if target.id in builtin_targets() else f"--target {target.id}.yaml"
    if issue.fix == "dims":
        advice = either(issue.advice, f"Run {fix_command(f'{option} {_dim_options(census)}')}.")
    elif issue.fix == "rewrite":
        advice = either(
            issue.advice, f"Run {fix_command(option)}, which changes the nodes and verifies the result."
        )
    elif issue.node_id is None:
        advice = either(issue.advice, f"Try {fix_command(option)}.")
    else:
        advice = either(f"Try {fix_command(option)}.", issue.advice)
    return replace(issue, advice=advice)


def _dim_options(census: Census) -> str:
    """A name comes from the model, so one that a shell or Markdown would act on is not written out."""
    dims = census.report.summary.dims
    is_plain = all(re.fullmatch(r"[\w.\[\]]{1,60}", name, re.ASCII) for name in dims)
    if not dims or len(dims) > _MOST_DIMS or not is_plain:
        return "--dim NAME=SIZE"
    return " ".join(f"--dim {shlex.quote(name)}=SIZE" for name in dims)
