"""Finds the int64 of too high a rank that would enter or leave a delegate's partition.

Such a delegate computes in int32 and puts a cast at the partition's edge, which takes fewer axes than its nodes do.
"""

from collections.abc import Collection

from onnxray.report.graph import Value
from onnxray.targets.judging.census import Census
from onnxray.targets.judging.rules import Miss, Unsupported
from onnxray.targets.spec import Entry


def int64_crossings(census: Census, highest_rank: int, taken: Collection[int]) -> dict[int, Unsupported]:
    """Returns by use the failure of each of the `taken` that passes such a tensor to or from anything else."""

    def is_too_wide(value: Value) -> bool:
        return value.dtype == "int64" and len(value.shape or ()) > highest_rank and value.constant == "never"

    ranks = (operand.rank or 0 for use in census.uses for operand in use.inputs if operand)
    if max(ranks, default=0) <= highest_rank and not any(use.raised_rank for use in census.uses):
        return {}
    report = census.report
    by_node = report.operator_uses.by_node
    edges = [(value, None) for value in report.graphs[0].outputs if is_too_wide(value)]
    inner = [
        (value, by_node[node.id]) for node in report.nodes for value in node.inputs if is_too_wide(value)
    ]
    failure = Entry(
        fatal=True, caveat=f"int64 of a rank above {highest_rank} cannot enter or leave a partition"
    )
    failing: set[int | None] = set()
    for value, reader in (*edges, *inner):
        ends = {None if value.producer is None else by_node[value.producer], reader}
        is_copied = any(end is not None and census.uses[end].vanishes == "always" for end in ends)
        if not is_copied and not all(end in taken for end in ends):
            failing |= ends
    return {
        index: Unsupported("known_failure", Miss.CERTAIN, census.uses[index], failure=failure)
        for index in taken
        if index in failing
    }
