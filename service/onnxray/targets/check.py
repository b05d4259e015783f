"""Judges a report against targets."""

from collections.abc import Callable, Iterable
from functools import cache

from onnxray.report import Report
from onnxray.report.compatibility import Compatibility, Effect, Placement, TargetVerdict
from onnxray.targets.catalog import builtin_targets, ort_cpu_targets
from onnxray.targets.explaining.issues import all_issues, general_caveats, verdict_message, with_fix_command
from onnxray.targets.judging.census import Census, View
from onnxray.targets.judging.kernels import Judgement, added_on_cpu, judge_delegate, judge_runtime
from onnxray.targets.judging.rules import Miss
from onnxray.targets.spec import Target


def check_targets(
    report: Report, targets: Iterable[Target], *, offers_a_fix: bool = True
) -> list[Compatibility]:
    """Returns each target's verdict on the model, with its issues and advice. A fix itself offers no fix."""
    census, builtin = Census(report), builtin_targets()
    judged: dict[str, Judgement] = {}  # The CPU targets also serve as fallbacks.

    def as_runtime(target: Target) -> Judgement:
        if target.id not in judged or judged[target.id].target is not target:
            judged[target.id] = judge_runtime(target, census)
        return judged[target.id]

    def judge(target: Target) -> Judgement:
        if target.fallback:
            return judge_delegate(target, as_runtime(builtin[target.fallback]), census)
        return as_runtime(target)

    @cache
    def can_verify_a_fix() -> bool:
        """A fix is compared with the original in ONNX Runtime, which must therefore have all its nodes."""
        if not offers_a_fix:
            return False
        newest = as_runtime(ort_cpu_targets()[-1])
        return all(newest.effect(index) != "blocks" for index in newest.refused)

    return [_compatibility(judge(target), census, can_verify_a_fix) for target in targets]


def ort_versions(compatibility: Iterable[Compatibility]) -> list[str]:
    """Returns the releases of ONNX Runtime that load the model on the CPU, oldest first."""
    running = {result.target for result in compatibility if result.verdict == "runs"}
    return [target.release for target in ort_cpu_targets() if target.id in running]


def oldest_ort_version(compatibility: Iterable[Compatibility]) -> str | None:
    return next(iter(ort_versions(compatibility)), None)


def _compatibility(
    judgement: Judgement, census: Census, can_verify_a_fix: Callable[[], bool]
) -> Compatibility:
    target = judgement.target
    placement, cuts = _place(judgement, census, census.view(target, fixed=False))
    if_fixed = None
    if census.has_free_dims:
        if_fixed, _ = _place(judgement.with_fixed_shapes(), census, census.view(target, fixed=True))
    issues = [
        with_fix_command(each, target, census, can_verify_a_fix())
        for each in all_issues(judgement, census, cuts)
    ]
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
        message=verdict_message(target, placement, if_fixed, issues, census.report.summary.macs_complete),
        caveats=[*general_caveats(target, census), *judgement.caveats],
        cut_node_ids=cuts,
        if_fixed=if_fixed,
        onnx_runtime=target.onnx_runtime or target.fallback is not None,
        node_total=placement.node_total,
    )


def _place(judgement: Judgement, census: Census, view: View) -> tuple[Placement, list[int]]:
    """Returns the verdict with its figures, and the nodes that cut the partitions."""
    if any(issue.effect == "blocks" for issue in judgement.whole):
        return Placement("blocked", None, None, None), []
    needed = view.loaded if judgement.cpu else view.judged_by(judgement.target)
    refused = [
        index
        for index, refusal in judgement.refused.items()
        if index in needed and not (view.fixed and refusal.miss is Miss.UNLESS_FIXED)
    ]
    # A delegate keeps a node that it computes wrongly, or fails to compile.
    kept = {index for index in refused if judgement.cpu and judgement.refused[index].is_taken}
    if view.fixed:  # It is never given a node that is folded.
        refused = [
            index for index in refused if index in view.seen or index not in kept or judgement.stranded(index)
        ]
    not_taken = frozenset(view.seen.keys() & refused) - kept
    nodes = view.node_count - sum([len(census.node_ids[index]) for index in not_taken])
    macs = view.macs - sum([census.macs[index] for index in not_taken])
    partitions, cuts = None, []
    if judgement.cpu:
        partitions = min(nodes, 1)
        if not_taken and (nodes or any(use.permuted for use in view.seen.values())):
            flow = census.flow(view)
            on_cpu = not_taken | added_on_cpu(judgement.target, census)
            partitions = flow.partition_count(on_cpu)
            cuts = flow.cuts(on_cpu) if partitions > 1 and not view.fixed else []
    node_share, macs_share = _share(nodes, view.node_count), _share(macs, view.macs)
    verdict = _verdict(judgement, refused, not_taken)
    return Placement(verdict, node_share, macs_share, partitions, view.node_count or None), cuts


def _share(part: int, whole: int) -> float | None:
    return part / whole if whole else None


def _verdict(judgement: Judgement, refused: list[int], not_taken: frozenset[int]) -> TargetVerdict:
    """Decides first whether the model loads and then, for a delegate, whether anything falls back."""
    loading: set[Effect] = {issue.effect for issue in judgement.whole}
    placing: set[Effect] = set()
    for index in refused:
        if judgement.cpu is None or judgement.stranded(index) or judgement.refused[index].is_taken:
            loading.add(judgement.effect(index))
        elif index in not_taken:
            placing.add(judgement.effect(index))
    if "blocks" in loading:
        return "blocked"
    if "unknown" in loading:
        return "unknown"
    if "falls_back" in placing:
        return "partial"
    return "unknown" if placing else "runs"
