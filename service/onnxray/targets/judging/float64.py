"""Finds the float64 that would pass between the CPU and a delegate that computes it as float32.

Such a delegate takes the node, and then cannot compile a partition with a float64 input or output.
"""

from collections import defaultdict
from collections.abc import Callable
from typing import Literal

from onnxray.report.compatibility import OperatorUse
from onnxray.targets.judging.census import Census
from onnxray.targets.judging.rules import Miss, Unsupported
from onnxray.targets.spec import Entry

Side = Literal["delegate", "cpu"]
_CAUSE = "float64 cannot pass between the provider and the CPU"


def is_folded(use: OperatorUse) -> bool:
    """A CastLike that a provider takes is not made a Cast, so it folds only if both inputs are constant."""
    like = use.operand(1) if use.op_type == "CastLike" else None
    return use.folds == "always" and (like is None or like.constant == "always")


def handovers(census: Census, sides_of: Callable[[OperatorUse], set[Side]]) -> dict[int, Unsupported]:
    """Returns by use the failure of each node that is taken, and that float64 tensors join to one that is not."""
    if not any(use.inner_float64 for use in census.uses):
        return {}
    sides = {index: sides_of(census.uses[index]) for index in census.node_ids}
    failures: dict[int, Unsupported] = {}
    for group in _joined_by_float64(census):
        if any("cpu" in sides[index] for index in group):
            failures |= {index: _failure(census.uses[index]) for index in group if "delegate" in sides[index]}
    return failures


def _failure(use: OperatorUse) -> Unsupported:
    types = {name: frozenset([dtype]) for name, dtype in use.types.items() if dtype == "float64"}
    return Unsupported(
        "known_failure", Miss.CERTAIN, use, failure=Entry(types=types, caveat=_CAUSE, fatal=True)
    )


def _joined_by_float64(census: Census) -> list[set[int]]:
    """Returns the uses of each group of nodes that pass float64 to each other at run time."""
    report = census.report
    by_node = report.operator_uses.by_node
    leaders = list(range(len(by_node)))

    def leader_of(node_id: int) -> int:
        while leaders[node_id] != node_id:
            leaders[node_id] = leaders[leaders[node_id]]
            node_id = leaders[node_id]
        return node_id

    for node in report.nodes + report.function_nodes:
        for value in node.inputs[:1] if node.op_type == "CastLike" else node.inputs:
            source = value.producer
            if (
                value.dtype == "float64"
                and source is not None
                and not is_folded(census.uses[by_node[source]])
            ):
                leaders[leader_of(node.id)] = leader_of(source)
    groups = defaultdict(set)
    for node_id, index in enumerate(by_node):
        groups[leader_of(node_id)].add(index)
    return list(groups.values())
