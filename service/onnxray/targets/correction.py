"""Corrects predicted verdicts by what happened when a runtime really loaded the model."""

import re

from msgspec.structs import replace

from onnxray.report.compatibility import Compatibility, Effect, Issue, Placement, TargetVerdict
from onnxray.report.runs import ProviderNodes, Run, Runtime
from onnxray.targets.catalog import ort_cpu_targets, ort_release
from onnxray.targets.explaining.issues import GRAVITY
from onnxray.targets.runtimes import RUNTIME_TITLES, WEBGPU, target_of
from onnxray.targets.spec import ORT_CPU_PREFIX
from onnxray.text.units import plural

_RELEASE = re.compile(r"([0-9]{1,9})\.([0-9]{1,9})")

# One target's verdict after a load or a refusal. `name` is the runtime in words, with its release.


# The codes of issues that come from a run, not from a rule.
REFUSED, _MISMATCH = "refused", "runtime_mismatch"
_ADVICE = "Mend what the runtime's message names, or export the model again."


def is_blocked_by_a_rule(entry: Compatibility) -> bool:
    return any(issue.effect == "blocks" and issue.code != REFUSED for issue in entry.issues)


def loaded(entry: Compatibility, run: Run, name: str) -> Compatibility:
    warnings = [issue for issue in entry.issues if issue.effect == "warning" and issue.code != _MISMATCH]
    warnings += [
        Issue.of_model(_MISMATCH, finding.message, finding.advice, "warning")
        for finding in run.findings
        if finding.code == _MISMATCH
    ]
    wrong = [issue for issue in entry.issues if issue.code == "wrong_answer"]
    if run.reference is not None and not any(finding.code == _MISMATCH for finding in run.findings):
        wrong = []  # Only answers that were compared, and agree, refute these.
    if run.outcome == "ran":
        message = f"{name} loaded and ran it."
    else:
        inputs = "generated inputs" if run.samples is None else "the samples"
        message = f"It loads in {name}, but did not run on {inputs}."
    if wrong:
        message += " That does not clear the nodes that it is expected to compute wrongly."
    if warnings:
        message += f" Mind {plural(len(warnings), 'warning')}."
    # No share means that the model has no MACs, or that they were not counted.
    macs_share = None if entry.macs_share is None else 1.0
    node_share = 1.0 if entry.node_share is not None or is_blocked_by_a_rule(entry) else None
    verdict: TargetVerdict = "runs"
    if wrong:
        verdict = "blocked" if any(issue.effect == "blocks" for issue in wrong) else "unknown"
    return replace(
        entry,
        verdict=verdict,
        basis="measured",
        node_share=node_share,
        macs_share=macs_share,
        issues=[*wrong, *warnings],
        message=message,
        if_fixed=Placement(verdict, node_share, macs_share, None) if entry.if_fixed else None,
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
        return Issue.of_model(REFUSED, reason, _ADVICE, effect)
    places = [place for finding in run.findings for place in finding.places]
    node = next((place.name for place in places if place.node_id == node_id), None)
    return Issue(node_id, node, None, reason, _ADVICE, [node_id], REFUSED, effect, node_count=1, fix="none")


# A delegate's verdict from the nodes that its execution provider really took.


_FELL_BACK = "fell_back"  # The code of the issue that says what a run left on the CPU.
# Providers often leave the arithmetic on shapes to the CPU. None of these operators has MACs.
_WITHOUT_MACS = frozenset(
    {"Shape", "Size", "Gather", "Slice", "Concat", "Squeeze", "Unsqueeze", "Reshape", "Cast", "Range"}
    | {"Add", "Sub", "Mul", "Div", "Mod", "Equal", "Where", "ConstantOfShape", "Expand", "Transpose"}
)
_FALLBACK_ADVICE = (
    "A provider leaves the arithmetic on shapes to the CPU by choice, which costs little, and fixed input shapes "
    "remove it. For other operators, compare the latency with that of the CPU alone."
)


def placed(entry: Compatibility, run: Run, nodes: ProviderNodes, name: str) -> Compatibility:
    """Returns the entry with the measured share of nodes. A figure that the run does not give is None."""
    corrected = loaded(entry, run, name)
    corrected.message += f" The provider took {nodes.taken:,} of {plural(nodes.total, 'node')}."
    took_all = nodes.taken == nodes.total
    verdict: TargetVerdict = "partial" if corrected.verdict == "runs" and not took_all else corrected.verdict
    macs_share = None
    if entry.macs_share is not None and (not nodes.taken or nodes.cpu_operators.keys() <= _WITHOUT_MACS):
        macs_share = 1.0 if nodes.taken or took_all else 0.0
    partitions = min(nodes.taken, 1) if took_all or not nodes.taken else None
    if nodes.partitions is not None:
        partitions = nodes.partitions
    on_cpu = set(nodes.cpu_node_ids)
    foreseen = [
        issue
        for issue in entry.issues
        if issue.effect == "falls_back" and issue.code != _FELL_BACK and on_cpu.intersection(issue.node_ids)
    ]
    if macs_share is None and on_cpu and on_cpu == {each for issue in foreseen for each in issue.node_ids}:
        macs_share = entry.macs_share
    if_fixed: Placement | None = Placement("unknown", None, None, None)
    if took_all:
        if_fixed = Placement(verdict, 1.0, macs_share, partitions)
    elif any(issue.code == "dynamic_shape" for issue in foreseen):
        if_fixed = entry.if_fixed  # The run bears out the cause, and did not try the cure.
    return replace(
        corrected,
        verdict=verdict,
        node_share=nodes.node_share,
        node_total=nodes.total,
        macs_share=macs_share,
        partitions=partitions,
        cut_node_ids=[node_id for node_id in entry.cut_node_ids if node_id in on_cpu],
        issues=sorted(
            [*foreseen, *([] if took_all else [_fallback(nodes)]), *corrected.issues],
            key=lambda issue: GRAVITY[issue.effect],
        ),
        if_fixed=if_fixed if entry.if_fixed else None,
    )


def _fallback(nodes: ProviderNodes) -> Issue:
    commonest = sorted(nodes.cpu_operators.items(), key=lambda item: (-item[1], item[0]))
    counts = ", ".join(f"{count:,} {operator}" for operator, count in commonest[:8])
    count = nodes.total - nodes.taken
    reason = f"In the run, {plural(count, 'node')} stayed on the CPU" + (
        f", among them {counts}." if counts else "."
    )
    issue = Issue.of_model(_FELL_BACK, reason, _FALLBACK_ADVICE, "falls_back")
    first = next(iter(nodes.cpu_node_ids), None)
    return replace(issue, node_id=first, node_ids=nodes.cpu_node_ids, node_count=count)


def correct_by_run(entries: list[Compatibility], run: Run) -> list[Compatibility]:
    """Returns the entries in their order, with the verdicts that the run's load settles or casts doubt on.

    Pass all of a version's entries together: those of the CPU targets tell whether the rules foresaw a
    refusal. The given entries are not changed, correcting the result again gives the same result, and a
    target's own load outranks the doubt that another's casts, whichever is applied first.
    """
    runtime = run.runtime
    if runtime is None or run.outcome not in ("ran", "failed", "refused"):
        return list(entries)
    if runtime.name == "onnxruntime" and runtime.provider is None:
        return _by_onnx_runtime(entries, run, runtime.version)
    tried = target_of(runtime)
    # The software adapter lacks float16 and has small limits, so only its success says anything of a GPU.
    if tried == WEBGPU and runtime.emulated and run.outcome != "ran":
        return list(entries)
    return [_by_own_runtime(entry, run, runtime) if entry.target == tried else entry for entry in entries]


def _by_own_runtime(entry: Compatibility, run: Run, runtime: Runtime) -> Compatibility:
    if runtime.provider is None:
        name = f"{RUNTIME_TITLES[runtime.name]} {runtime.version}"
        is_same_release = entry.version == runtime.version
    else:
        name = replace(runtime, name="ONNX Runtime").in_words
        is_same_release = _release(entry.version or "") == _release(
            runtime.provider_version or runtime.version
        )
    if run.outcome == "refused":
        corrected = refused(entry, run, name)
    elif runtime.provider is None:
        corrected = loaded(entry, run, name)
    elif run.provider_nodes is not None:
        corrected = placed(entry, run, run.provider_nodes, name)
    else:
        return entry  # The load may have left every node on the CPU.
    if not is_same_release and entry.version:
        corrected.message += f" This target describes {entry.version}, which was not tried and may differ."
    return corrected


def _release(version: str) -> tuple[int, int] | None:
    numbers = _RELEASE.match(version)
    return (int(numbers[1]), int(numbers[2])) if numbers else None


def _by_onnx_runtime(entries: list[Compatibility], run: Run, version: str) -> list[Compatibility]:
    release = _release(version)
    if release is None:
        return list(entries)
    tried, name = f"{ORT_CPU_PREFIX}{release[0]}.{release[1]}", f"ONNX Runtime {version}"
    if run.outcome != "refused":
        return [loaded(entry, run, name) if entry.target == tried else entry for entry in entries]

    foreseen = _foresaw_refusal(entries, release)
    corrected = []
    for entry in entries:
        if entry.target == tried:
            corrected.append(refused(entry, run, name))
        elif not foreseen and _is_onnx_runtime(entry):
            corrected.append(doubted(entry, run, name))
        else:
            corrected.append(entry)
    return corrected


def _foresaw_refusal(entries: list[Compatibility], release: tuple[int, ...]) -> bool:
    """Whether a rule blocks the release. For one with no target, the releases on either side stand in."""
    built_in = {target.id for target in ort_cpu_targets()}
    by_release = {ort_release(entry.target): entry for entry in entries if entry.target in built_in}
    older = max((known for known in by_release if known <= release), default=None)
    newer = min((known for known in by_release if known >= release), default=None)
    return any(is_blocked_by_a_rule(by_release[known]) for known in (older, newer) if known)


def _is_onnx_runtime(entry: Compatibility) -> bool:
    if entry.onnx_runtime is not None:
        return entry.onnx_runtime
    # 0.1.0 did not record it. Every delegate is one, and a target that extends one inherits these facts.
    return entry.kind == "delegate" or any(
        (entry.version, entry.coverage) == (target.version, target.coverage) for target in ort_cpu_targets()
    )
