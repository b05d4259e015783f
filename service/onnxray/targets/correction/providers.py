"""A delegate's verdict from the nodes that its execution provider really took."""

from msgspec.structs import replace

from onnxray.report.compatibility import Compatibility, Issue, Placement, TargetVerdict
from onnxray.report.runs import ProviderNodes, Run
from onnxray.targets.correction.outcomes import loaded
from onnxray.text.units import plural

_FELL_BACK = "fell_back"  # The code of the issue that says what a run left on the CPU.
# Providers often leave the arithmetic on shapes to the CPU. None of these operators has MACs.
_WITHOUT_MACS = frozenset(
    {"Shape", "Size", "Gather", "Slice", "Concat", "Squeeze", "Unsqueeze", "Reshape", "Cast", "Range"}
    | {"Add", "Sub", "Mul", "Div", "Mod", "Equal", "Where", "ConstantOfShape", "Expand", "Transpose"}
)
_ADVICE = (
    "A provider leaves the arithmetic on shapes to the CPU by choice, which costs little, and fixed input shapes "
    "remove it. For other operators, compare the latency with that of the CPU alone."
)


def placed(entry: Compatibility, run: Run, nodes: ProviderNodes, name: str) -> Compatibility:
    """Returns the entry with the measured share of nodes. A figure that the run does not give is None."""
    corrected = loaded(entry, run, name)
    corrected.message += f" The provider took {nodes.taken:,} of {plural(nodes.total, 'node')}."
    took_all = nodes.taken == nodes.total
    verdict: TargetVerdict = "runs" if took_all else "partial"
    macs_share = None
    if entry.macs_share is not None and (not nodes.taken or nodes.cpu_operators.keys() <= _WITHOUT_MACS):
        macs_share = 1.0 if nodes.taken or took_all else 0.0
    partitions = min(nodes.taken, 1) if took_all or not nodes.taken else None
    on_cpu = set(nodes.cpu_node_ids)
    foreseen = [
        issue
        for issue in entry.issues
        if issue.effect == "falls_back" and issue.code != _FELL_BACK and on_cpu.intersection(issue.node_ids)
    ]
    if macs_share is None and on_cpu and on_cpu == {each for issue in foreseen for each in issue.node_ids}:
        macs_share = entry.macs_share
    if_fixed = (
        Placement("runs", 1.0, macs_share, partitions) if took_all else Placement("unknown", None, None, None)
    )
    return replace(
        corrected,
        verdict=verdict,
        node_share=nodes.node_share,
        node_total=nodes.total,
        macs_share=macs_share,
        partitions=partitions,
        cut_node_ids=[node_id for node_id in entry.cut_node_ids if node_id in on_cpu],
        issues=[*foreseen, *([] if took_all else [_fallback(nodes)]), *corrected.issues],
        if_fixed=if_fixed if entry.if_fixed else None,
    )


def _fallback(nodes: ProviderNodes) -> Issue:
    commonest = sorted(nodes.cpu_operators.items(), key=lambda item: (-item[1], item[0]))
    counts = ", ".join(f"{count:,} {operator}" for operator, count in commonest[:8])
    count = nodes.total - nodes.taken
    reason = f"In the run, {plural(count, 'node')} stayed on the CPU" + (
        f", among them {counts}." if counts else "."
    )
    first = next(iter(nodes.cpu_node_ids), None)
    return Issue(
        first, None, None, reason, _ADVICE, nodes.cpu_node_ids, _FELL_BACK, "falls_back", count, fix="none"
    )
