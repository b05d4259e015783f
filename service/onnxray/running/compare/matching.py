"""Pair the nodes and float values of two main graphs, even where one of them is quantized.

A diff's matching goes by neighbours and equal weights. Quantizing changes every weight and puts new nodes on
every edge, so what it leaves over is paired here: by similar weights, by name, and then along the edges with
those new nodes looked through.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass

import numpy as np

from onnxray.compare import match_nodes
from onnxray.report import Report
from onnxray.report.dtypes import FLOAT_TYPES
from onnxray.report.graph import Node, StoredTensor, Value
from onnxray.running.compare.outputs import pair_across_precision
from onnxray.running.dataflow import Dataflow
from onnxray.running.runtimes.base import Array

# Quantizing adds the first of these, and folds the others into their neighbours.
_LOOKED_THROUGH = set(
    """QuantizeLinear DequantizeLinear DynamicQuantizeLinear Cast Identity Dropout Relu Clip
    BatchNormalization""".split()
)
_FAMILIES = {"ConvInteger": "Conv", "MatMulInteger": "MatMul", "MatMulNBits": "MatMul", "QGemm": "Gemm"}
_LEAST_SIMILARITY = 0.7
_MOST_RIVALS = 500


def match_main_nodes(base: Report, head: Report) -> dict[int, int]:
    """Maps the id of each head node that has a counterpart in the base's main graph to that node's id."""
    matched = {
        head_id: base_id
        for head_id, base_id in match_nodes(base, head).items()
        if head.node(head_id).graph == 0 and base.node(base_id).graph == 0
    }
    matching = _Matching(Dataflow(base), Dataflow(head), matched)
    matching.join_by_weights()
    matching.join_unique(matching.left_in_base(), matching.left_in_head(), _by_name)
    matching.grow()
    return matched


def is_own_name(name: str) -> bool:
    """A name that is only numbered, such as val_12, shifts from one export to the next."""
    stem = name.rstrip("0123456789_.")
    return bool(stem) and (stem == name or "/" in stem)


def family(node: Node) -> str:
    return _FAMILIES.get(node.op_type, node.op_type.removeprefix("QLinear"))


def _by_name(node: Node) -> Hashable:
    return (family(node), node.name.removesuffix("_quant")) if is_own_name(node.name) else None


class _Matching:
    def __init__(self, base: Dataflow, head: Dataflow, matched: dict[int, int]) -> None:
        self._base, self._head = base, head
        self._matched = matched
        self._taken = set(matched.values())

    def left_in_base(self) -> list[Node]:
        return [node for node in _core_nodes(self._base.report) if node.id not in self._taken]

    def left_in_head(self) -> list[Node]:
        return [node for node in _core_nodes(self._head.report) if node.id not in self._matched]

    def join_by_weights(self) -> None:
        """A report keeps a sample of each tensor, and quantizing keeps the pattern of those numbers."""
        rivals = defaultdict(list)
        for node in self.left_in_base():
            if weight := _largest_weight(self._base.report, node):
                rivals[family(node), tuple(weight.shape)].append((node, _pattern(weight)))
        for node in self.left_in_head():
            weight = _largest_weight(self._head.report, node)
            group = rivals.get((family(node), tuple(weight.shape)), []) if weight else []
            if weight and 0 < len(group) <= _MOST_RIVALS:
                own = _pattern(weight)
                similarities = [float(own @ other) if own.shape == other.shape else 0 for _, other in group]
                best = int(np.argmax(similarities))
                if similarities[best] >= _LEAST_SIMILARITY:
                    self._join(group[best][0], node)

    def join_unique(self, olds: list[Node], news: list[Node], key: Callable[[Node], Hashable]) -> list[int]:
        """Pairs the nodes that alone have their key on both sides, and returns the head's ids."""
        groups: dict[Hashable, tuple[dict[int, Node], dict[int, Node]]] = defaultdict(lambda: ({}, {}))
        for node in olds:
            if node.id not in self._taken:
                groups[key(node)][0][node.id] = node
        for node in news:
            if node.id not in self._matched:
                groups[key(node)][1][node.id] = node
        joined = []
        for group_key, (old, new) in groups.items():
            if group_key is not None and len(old) == len(new) == 1:
                self._join(*old.values(), *new.values())
                joined += list(new)
        return joined

    def grow(self) -> None:
        pending = list(self._matched)
        while pending:
            new = self._head.report.node(pending.pop())
            old = self._base.report.node(self._matched[new.id])
            for neighbours in (_producers, _readers):
                olds, news = list(neighbours(self._base, old)), list(neighbours(self._head, new))
                pending += self.join_unique(olds, news, family)

    def _join(self, old: Node, new: Node) -> None:
        if old.id not in self._taken:
            self._matched[new.id] = old.id
            self._taken.add(old.id)


def _core_nodes(report: Report) -> list[Node]:
    nodes = (report.node(node_id) for node_id in report.graphs[0].nodes)
    return [node for node in nodes if node.op_type not in _LOOKED_THROUGH and node.op_type != "Constant"]


def _source(report: Report, value: Value) -> Value:
    while value.producer is not None:
        node = report.node(value.producer)
        if node.op_type not in _LOOKED_THROUGH or not node.inputs:
            break
        if node.inputs[0].producer is not None and node.inputs[0].producer >= node.id:
            break  # A cycle.
        value = node.inputs[0]
    return value


def _producers(flow: Dataflow, node: Node) -> Iterator[Node]:
    for value in node.inputs:
        source = _source(flow.report, value)
        if source.producer is not None and source.constant != "always":
            yield flow.report.node(source.producer)


def _readers(flow: Dataflow, node: Node) -> Iterator[Node]:
    pending = [node]
    while pending:
        producer = pending.pop()
        for value in producer.outputs:
            for reader, slot in flow.readers(value):
                if reader.graph == 0 and reader.op_type not in _LOOKED_THROUGH:
                    yield reader
                elif reader.graph == 0 and slot == 0 and reader.id > producer.id:
                    pending.append(reader)


def _largest_weight(report: Report, node: Node) -> StoredTensor | None:
    sources = [_source(report, value) for value in node.inputs]
    weights = [report.tensors[value.tensor] for value in sources if value.tensor is not None]
    return max(
        (each for each in weights if len(set(each.sample)) >= 8),
        key=lambda each: each.parameters,
        default=None,
    )


def _pattern(weight: StoredTensor) -> np.ndarray[tuple[int], np.dtype[np.float64]]:
    """Returns the sample's ranks as a unit vector. Ranks outlast a scale for each channel and a zero point."""
    ranks = np.argsort(np.argsort([number or 0 for number in weight.sample], kind="stable"))
    centred = ranks - ranks.mean()
    return np.asarray(centred / np.linalg.norm(centred), np.float64)


# The integer outputs of operators such as QLinearConv, as the real numbers that they stand for.


# Which input holds the output's scale, where it is not the last but one. The zero point comes next.
_SCALE_INPUT = {"QLinearConv": 6, "QGemm": 7, "QLinearConcat": 0, "QLinearWhere": 7}


@dataclass(frozen=True)
class TensorScale:
    scale: float
    zero_point: int
    dtype: str

    def quantize(self, real: Array) -> Array:
        limits = np.iinfo(self.dtype)
        steps = np.rint(np.nan_to_num(real) / self.scale) + self.zero_point
        return np.asarray(steps.clip(limits.min, limits.max), self.dtype)

    def dequantize(self, steps: Array) -> Array:
        return np.asarray((steps.astype(np.float32) - self.zero_point) * self.scale)


def output_quantization(node: Node) -> TensorScale | None:
    if not node.op_type.startswith(("QLinear", "QGemm")) or not node.outputs:
        return None
    return tensor_scale(node, _SCALE_INPUT.get(node.op_type, len(node.inputs) - 2))


def tensor_scale(node: Node, slot: int) -> TensorScale | None:
    """Returns the 8-bit scale of the node's output, if that input and the next hold one scale and zero point."""
    dtype = node.outputs[0].dtype
    match [value.value for value in node.inputs[slot : slot + 2]]:
        case [[float(scale)], [int(zero_point)]] if scale > 0 and dtype in ("int8", "uint8"):
            return TensorScale(scale, zero_point, dtype)
        case [[float(scale)]] if scale > 0 and dtype in ("int8", "uint8"):
            return TensorScale(scale, 0, dtype)
    return None


# Pair the float values of two models' main graphs.
#
# Quantization replaces the very nodes that matter, and fusing or renaming moves what a name stands for. So a value
# of the head gets several candidates in the base, and the data decides between them.


_MOST_CANDIDATES = 4
_LONGEST_FUSED_CHAIN = 3
_COMMUTATIVE = {"Add", "Mul", "Sum", "Max", "Min"}


def match_values(base: Report, head: Report) -> dict[str, list[str]]:
    """Returns, in the head's execution order, each value's candidates in the base, the likeliest first."""
    matched = {head_id: base.node(base_id) for head_id, base_id in match_main_nodes(base, head).items()}
    base_values, head_values = _computed_values(base, False), _computed_values(head, True)
    base_inputs = {value.name for value in base.graphs[0].inputs if value.dtype in FLOAT_TYPES}
    base_flow, matched_in_base = Dataflow(base), {node.id for node in matched.values()}
    as_output: dict[str, list[str]] = defaultdict(list)
    as_input: dict[str, list[str]] = defaultdict(list)
    for head_id, base_node in matched.items():
        node = head.node(head_id)
        for new, old in zip(node.outputs, base_node.outputs, strict=False):
            as_output[new.name] += [old.name, *_fused_into(base_flow, old, matched_in_base)]
        # A quantized operator has scales between its operands.
        inputs = node.inputs if node.op_type == base_node.op_type else node.inputs[:1]
        for new, old in zip(inputs, base_node.inputs, strict=False):
            others = base_node.inputs if node.op_type in _COMMUTATIVE else []
            as_input[new.name] += [old.name, *(other.name for other in others)]
            if source := _before_dynamic_quantization(head, new):
                as_input[source.name].append(old.name)
    paired = pair_across_precision(base.summary.outputs, head.summary.outputs)
    base_outputs = {head_name: base_name for base_name, head_name in paired.items()}

    candidates: dict[str, list[str]] = {}
    for name, value in head_values.items():
        found = dict.fromkeys([*as_output[name][:1], *as_input[name], *as_output[name][1:]])
        # Both ends of a Q/DQ pair are measured, which keeps its error apart from that of the next layer.
        start = None if value.producer is None else pair_start(head, head.node(value.producer))
        for each in (name, *([start.inputs[0].name] if start else [])):
            if each in base_values and is_own_name(each):
                found[each] = None
        if start and not found:
            found = dict.fromkeys(candidates.get(start.inputs[0].name, ()))
        if name in base_outputs:
            found = {base_outputs[name]: None}  # Any other candidate would hide a last step that was lost.
        # Only a pair can stand for an input itself.
        if usable := [each for each in found if each in base_values or (start and each in base_inputs)]:
            candidates[name] = usable[:_MOST_CANDIDATES]
    return candidates


def pair_start(report: Report, node: Node) -> Node | None:
    """Returns the QuantizeLinear that forms a Q/DQ pair with this node, if it is the pair's DequantizeLinear."""
    if node.op_type != "DequantizeLinear" or not node.inputs or node.inputs[0].producer is None:
        return None
    start = report.node(node.inputs[0].producer)
    return start if start.op_type == "QuantizeLinear" and start.inputs else None


def _computed_values(report: Report, with_quantized: bool) -> dict[str, Value]:
    nodes = (report.node(node_id) for node_id in report.graphs[0].nodes)
    return {
        value.name: value
        for node in nodes
        if not node.dead
        for value in node.outputs
        if value.name and value.constant != "always"
        if value.dtype in FLOAT_TYPES or (with_quantized and output_quantization(node))
    }


def _before_dynamic_quantization(report: Report, value: Value) -> Value | None:
    """Returns the float value that this one is the dynamically quantized form of, if it is one."""
    producer = None if value.producer is None else report.node(value.producer)
    if producer and producer.op_type == "DynamicQuantizeLinear" and value.slot == 0 and producer.inputs:
        return producer.inputs[0]
    return None


def _fused_into(flow: Dataflow, value: Value, matched: set[int]) -> list[str]:
    """Returns the outputs of the unmatched nodes that alone follow a value, such as a BatchNormalization."""
    names = []
    for _ in range(_LONGEST_FUSED_CHAIN):
        readers: list[Node] = [node for node, _ in flow.readers(value)]
        if len(readers) != 1 or readers[0].id in matched or not readers[0].outputs:
            break
        value = readers[0].outputs[0]
        names.append(value.name)
    return names
