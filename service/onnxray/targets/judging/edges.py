"""Finds the nodes that a delegate gives back, or fails on, for where the edges of its partitions lie."""

from collections import Counter
from collections.abc import Sequence

from onnxray.report import Report
from onnxray.report.compatibility import QUANTIZERS
from onnxray.report.graph import Node, Value
from onnxray.targets.judging.census import Census, View
from onnxray.targets.judging.rules import Miss, Unsupported
from onnxray.targets.spec import Entry, Target

FOLD_FIRST = "Fold the constants before you quantize, with the input shapes fixed."
_MOST_REMOVED = 8
_STRANDED_SLICE = Entry(
    fatal=True,
    caveat="its result is empty, and it lies at the edge of a partition",
    advice="Remove the Slice, and its result from the Concat that reads it.",
)
_WITHOUT_INPUT = Entry(
    fatal=True,
    caveat="it begins a partition that reads nothing but constants",
    advice=FOLD_FIRST,
)


def edge_refusals(
    census: Census, target: Target, refused: dict[int, Unsupported], added_on_cpu: frozenset[int]
) -> dict[int, Unsupported]:
    """Returns by use what follows from the partitions that the `refused` uses leave."""
    on_cpu = added_on_cpu | {index for index, refusal in refused.items() if not refusal.is_taken}
    found = _in_view(census, census.view(target, fixed=False), target, on_cpu)
    if not found or not census.has_free_dims:
        return found
    cured = {index for index, refusal in refused.items() if refusal.miss is Miss.UNLESS_FIXED}
    lasting = _in_view(census, census.view(target, fixed=True), target, on_cpu - cured)
    return {
        index: refusal if index in lasting else refusal._replace(miss=Miss.UNLESS_FIXED)
        for index, refusal in found.items()
    }


def _in_view(census: Census, view: View, target: Target, on_cpu: frozenset[int]) -> dict[int, Unsupported]:
    taken = [use for index, use in view.seen.items() if index not in on_cpu]
    has_slices = "empty_slice" in target.patterns and any(use.pattern == "empty_slice" for use in taken)
    has_constants = target.needs_partition_input and any(
        all(operand is None or operand.constant == "always" for operand in use.inputs) for use in taken
    )
    has_quantizers = not target.lone_quantizers and any(use.op_type in QUANTIZERS for use in taken)
    if not (has_slices or has_constants or has_quantizers):
        return {}
    flow = census.flow(view)
    levels = flow.levels(on_cpu)
    accelerated = [census.report.node(node_id) for node_id, level in levels.items() if level % 2]
    lone = _lone_quantizers(census.report, accelerated, levels) if has_quantizers else set()
    stranded = _stranded_slices(census.report, accelerated, levels) if has_slices else []
    failing = [(node, _STRANDED_SLICE) for node in stranded]
    # Any later partition follows the CPU. What is ready at the start may be transposed in the first.
    first = [node for node in accelerated if levels[node.id] == 1 and node.id not in lone]
    reads_data = any(value.name and value.constant != "always" for node in first for value in node.inputs)
    reads_an_input = any(value.graph == 0 for node in accelerated for value in node.inputs)
    if has_constants and not (reads_data or reads_an_input or flow.reads_level_zero(on_cpu)):
        failing += [(node, _WITHOUT_INPUT) for node in sorted(first, key=lambda node: node.id)[:1]]
    by_node = census.report.operator_uses.by_node
    refusals = {
        index: Unsupported("lone_quantizer", Miss.CERTAIN, census.uses[index])
        for index in {by_node[node_id] for node_id in lone}
        if lone.issuperset(census.node_ids[index])
    }
    for node, failure in failing:
        index = by_node[node.id]
        refusals[index] = Unsupported("known_failure", Miss.CERTAIN, census.uses[index], failure=failure)
    return refusals


def _lone_quantizers(report: Report, accelerated: list[Node], levels: dict[int, int]) -> set[int]:
    """Returns those that are a whole partition, and the weights by channel that only the CPU reads."""
    reads: Counter[int | None] = Counter()
    taken_reads: Counter[int | None] = Counter()
    for node in report.nodes + report.function_nodes:
        for value in node.inputs if node.id in levels else ():
            producer = _before_removed_nodes(report, value, levels).producer
            reads[producer] += 1
            taken_reads[producer] += levels[node.id] % 2
    quantizers = [node for node in accelerated if node.op_type in QUANTIZERS]
    by_channel = {
        node.id
        for node in quantizers
        if all(value.constant == "always" for value in node.inputs) and not taken_reads[node.id]
        if any(size != 1 for scale in node.inputs[1:2] for size in scale.shape or ())
    }
    sizes = Counter(levels[node.id] for node in accelerated if node.id not in by_channel)
    # ONNX Runtime gives each reader a DequantizeLinear of its own.
    single = (node for node in quantizers if node.op_type == "QuantizeLinear" or reads[node.id] < 2)
    return by_channel | {node.id for node in single if sizes[levels[node.id]] == 1}


def _stranded_slices(report: Report, accelerated: list[Node], levels: dict[int, int]) -> list[Node]:
    """A delegate skips an empty Slice and has no tensor for it, so its Concat must be in the same partition.

    So must some other node with its data, or the partition has an input that nothing reads.
    """

    def places(node: Node, values: Sequence[Value]) -> set[tuple[str, int]]:
        return {(_before_removed_nodes(report, value, levels).name, levels[node.id]) for value in values}

    uses, by_node = report.operator_uses.uses, report.operator_uses.by_node
    in_pattern = (node for node in accelerated if uses[by_node[node.id]].pattern == "empty_slice")
    slices = [node for node in in_pattern if node.op_type == "Slice"]
    skipped = {node.id for node in slices}
    others = (node for node in accelerated if node.id not in skipped)
    present = {place for node in others for place in places(node, [*node.inputs, *node.outputs])}
    return [node for node in slices if not places(node, [*node.inputs[:1], *node.outputs]) <= present]


def _before_removed_nodes(report: Report, value: Value, levels: dict[int, int]) -> Value:
    """Steps back over the nodes that only pass their first input on. Few come in a row."""
    for _ in range(_MOST_REMOVED):
        if value.producer is None or value.producer in levels or not report.node(value.producer).inputs:
            break
        value = report.node(value.producer).inputs[0]
    return value
