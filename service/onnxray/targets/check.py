"""Report x target -> verdict."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from onnxray.report import Report
from onnxray.report.compatibility import Compatibility, Effect, Issue, Placement, Verdict
from onnxray.targets.advice import FIX_SHAPES, advice
from onnxray.targets.catalog import builtin_targets, ort_cpu_targets
from onnxray.targets.census import Census, View
from onnxray.targets.flow import partition_count
from onnxray.targets.judge import on_delegate, on_runtime
from onnxray.targets.messages import general_caveats, verdict_message
from onnxray.targets.model_issues import model_issues, opset_issues
from onnxray.targets.reasons import SHAPE_ARITHMETIC, reason
from onnxray.targets.rules import Miss, Refusal
from onnxray.targets.spec import Target, short_name

_GRAVITY: dict[Effect, int] = {"blocks": 0, "unknown": 1, "falls_back": 2, "warning": 3}


def check_targets(report: Report, targets: Iterable[Target]) -> list[Compatibility]:
    checker = _Checker(report)
    return [checker.check(target) for target in targets]


def ort_versions(compatibility: Iterable[Compatibility]) -> list[str]:
    """The releases of ONNX Runtime that load the model on the CPU, oldest first."""
    running = {result.target for result in compatibility if result.verdict == "runs"}
    return [target.release for target in ort_cpu_targets() if target.id in running]


def oldest_ort_version(compatibility: Iterable[Compatibility]) -> str | None:
    return next(iter(ort_versions(compatibility)), None)


@dataclass
class _Judgement:
    """What a target makes of each use, with the input shapes as declared."""

    whole: list[Issue]
    refused: dict[int, Refusal] = field(default_factory=dict)
    caveats: dict[str, None] = field(default_factory=dict)
    # For a delegate: why the CPU cannot step in.
    stranded: dict[int, Refusal] = field(default_factory=dict)


class _Checker:
    def __init__(self, report: Report) -> None:
        self._census = Census(report)
        self._runtimes: dict[int, _Judgement] = {}  # The built-in CPU targets also serve as fallbacks.

    def check(self, target: Target) -> Compatibility:
        census = self._census
        cpu = builtin_targets()[target.fallback] if target.fallback else None
        judgement = self._on_delegate(target, cpu) if cpu else self._on_runtime(target)
        placement, cuts = self._place(target, judgement, census.view(target, fixed=False))
        if_fixed = None
        if census.has_free_dims:
            if_fixed, _ = self._place(target, judgement, census.view(target, fixed=True))
        issues = judgement.whole + self._node_issues(target, cpu, judgement, cuts)
        issues.sort(
            key=lambda issue: (_GRAVITY[issue.effect], bool(issue.node_ids), -issue.macs, -issue.node_count)
        )
        return Compatibility(
            target=target.id,
            verdict=placement.verdict,
            basis=target.basis,
            node_share=placement.node_share,
            macs_share=placement.macs_share,
            partitions=placement.partitions,
            issues=issues,
            title=target.title,
            kind=target.kind,
            version=target.version,
            coverage=target.coverage,
            message=verdict_message(target, placement, if_fixed, issues),
            caveats=[*general_caveats(target, census), *judgement.caveats],
            cut_node_ids=cuts,
            if_fixed=if_fixed,
        )

    def _on_runtime(self, target: Target) -> _Judgement:
        if id(target) in self._runtimes:
            return self._runtimes[id(target)]
        census = self._census
        view = census.view(target, fixed=False)
        judgement = _Judgement(model_issues(census, target))
        for index, use in (view.loaded if target.onnx_runtime else view.seen).items():
            outcome = on_runtime(use, target, census.uses)
            if isinstance(outcome, Refusal):
                judgement.refused[index] = outcome
            elif outcome.caveat:
                judgement.caveats[f"{short_name(use.operator)}: {outcome.caveat}."] = None
        if builtin_targets().get(target.id) is target:
            self._runtimes[id(target)] = judgement
        return judgement

    def _on_delegate(self, target: Target, cpu: Target) -> _Judgement:
        census = self._census
        on_cpu = self._on_runtime(cpu)
        judgement = _Judgement(list(on_cpu.whole))
        opset = census.report.summary.opset
        if opset is not None and not any(issue.code == "opset" for issue in on_cpu.whole):
            judgement.whole += opset_issues(census, target, opset)
        judged = census.view(target, fixed=False).seen
        if on_cpu.refused:  # What the CPU cannot fold stays in the graph.
            members = target.qdq_units and "member"
            judged = judged | {i: census.uses[i] for i in on_cpu.refused if census.uses[i].qdq != members}
        for index, use in judged.items():
            outcome = (
                on_delegate(use, target, cpu, census.uses) if use.invalid is None else on_cpu.refused[index]
            )
            if isinstance(outcome, Refusal):
                judgement.refused[index] = outcome
                if index in on_cpu.refused:
                    judgement.stranded[index] = on_cpu.refused[index]
            elif outcome.caveat:
                judgement.caveats[f"{short_name(use.operator)}: {outcome.caveat}."] = None
        return judgement

    def _place(self, target: Target, judgement: _Judgement, view: View) -> tuple[Placement, list[int]]:
        effects = {issue.effect for issue in judgement.whole}
        if "blocks" in effects:
            return Placement("blocked", None, None, None), []
        census = self._census
        needed = view.loaded if target.onnx_runtime or target.fallback else view.seen
        off: set[int] = set()
        nodes, macs, undecided_placement = view.node_count, view.macs, False
        for index, refusal in judgement.refused.items():
            if index not in needed or (view.fixed and refusal.miss is Miss.UNLESS_FIXED):
                continue
            effect = _effect(target, refusal, judgement.stranded.get(index))
            if index in view.seen:
                off.add(index)
                nodes -= len(census.node_ids[index])
                macs -= census.macs[index]
            elif effect == "falls_back" or (target.fallback and index not in judgement.stranded):
                continue
            if target.fallback and effect == "unknown" and index not in judgement.stranded:
                undecided_placement = True
            else:
                effects.add(effect)
        partitions, cuts = None, []
        if target.fallback:
            partitions = min(nodes, 1)
            if off and nodes:
                levels = view.flow.levels(off)
                partitions = partition_count(levels)
                cuts = view.flow.cuts(levels) if partitions > 1 and not view.fixed else []
        verdict = _verdict(effects, undecided_placement)
        return Placement(verdict, _share(nodes, view.node_count), _share(macs, view.macs), partitions), cuts

    def _node_issues(
        self, target: Target, cpu: Target | None, judgement: _Judgement, cuts: list[int]
    ) -> list[Issue]:
        census = self._census
        by_node = census.report.operator_uses.by_node
        cut_counts = Counter(by_node[node_id] for node_id in cuts)
        issues: dict[tuple[Effect, str], Issue] = {}
        for index, refusal in judgement.refused.items():
            use, stranded = census.uses[index], judgement.stranded.get(index)
            effect = _effect(target, refusal, stranded)
            judged_by = target
            if cpu and stranded and (effect == "blocks" or stranded.miss is Miss.UNDECIDED):
                refusal, judged_by = stranded, cpu
            arithmetic = (
                refusal.miss > Miss.UNDECIDED and not judged_by.onnx_runtime and use.is_shape_arithmetic
            )
            text = SHAPE_ARITHMETIC if arithmetic else reason(refusal, use, judged_by)
            if judged_by is cpu and refusal.code != "invalid":
                text = f"It does not take the node, and on the CPU of ONNX Runtime {cpu.release}: {text}"
            issue = issues.get((effect, text))
            if issue is None:
                first = census.report.node(census.node_ids[index][0])
                remedy = FIX_SHAPES if arithmetic else advice(refusal, use, judged_by, census)
                code = "dynamic_shape" if arithmetic else refusal.code
                issue = Issue(first.id, first.name, first.op_type, text, remedy, [], code, effect)
                issues[effect, text] = issue
            issue.node_ids += census.node_ids[index]
            issue.macs += census.macs[index]
            issue.cut_count += cut_counts.get(index, 0)
        for issue in issues.values():
            issue.node_ids.sort()
            issue.node_count = len(issue.node_ids)
        return list(issues.values())


def _effect(target: Target, refusal: Refusal, stranded: Refusal | None) -> Effect:
    if refusal.miss is Miss.UNDECIDED or (stranded and stranded.miss is Miss.UNDECIDED):
        return "unknown"
    return "falls_back" if target.fallback and stranded is None else "blocks"


def _verdict(effects: set[Effect], undecided_placement: bool) -> Verdict:
    """A doubt about where a node runs does not matter once another is certain to fall back."""
    if "blocks" in effects:
        return "blocked"
    if "unknown" in effects:
        return "unknown"
    if "falls_back" in effects:
        return "partial"
    return "unknown" if undecided_placement else "runs"


def _share(part: int, whole: int) -> float | None:
    return part / whole if whole else None
