"""The groups of DequantizeLinear, operator and QuantizeLinear that ONNX Runtime offers a provider as one unit."""

from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from onnxray.analysis.uses.clipping import is_redundant_before
from onnxray.analysis.uses.patterns import Patterns
from onnxray.analysis.uses.products import Readers
from onnxray.report.compatibility import QUANTIZED_INPUTS, Trait
from onnxray.report.graph import Node, Value

DEQUANTIZE, QUANTIZE = "DequantizeLinear", "QuantizeLinear"
# ONNX Runtime carries a quantization with one scale across these, in both directions.
_CARRYING = ("MaxPool", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze")
# It forms no group around these, so their quantizers stand alone.
_UNGROUPED = frozenset(
    """Acos Acosh Asinh Atanh Col2Im Cosh CumProd DFT DeformConv Det Expm1 GlobalLpPool Hardmax Log1p MaxRoiPool
    MaxUnpool RNN ReverseSequence Sinh TensorScatter Trilu Unique""".split()
)
_WITH_WEIGHT = ("Conv", "ConvTranspose", "LayerNormalization")
_OUTPUT_CHANNELS = {"Conv": 0, "ConvTranspose": 1}  # The axis of the weight.
_MIDDLE_OF_UINT16 = 1 << 15


class Quantization(NamedTuple):
    """How one input of a quantized operator is quantized."""

    position: int
    dtype: str | None
    scales: Literal["per_tensor", "per_channel"]


def quantization(position: int, tensor: Value, scale: Value) -> Quantization:
    return Quantization(position, tensor.dtype, "per_tensor" if _is_one_number(scale) else "per_channel")


class QdqGroups:
    def __init__(
        self,
        nodes: Sequence[Node],
        readers: Readers,
        graph_outputs: set[int | None],
        patterns: Patterns,
    ) -> None:
        self._readers = readers
        self._graph_outputs = graph_outputs
        self._patterns = patterns
        # By the id of a node that gives dequantized floats, the quantizer that has their type and scale.
        self._quantizers: dict[int | None, Node] = {}
        self.operators: dict[int, tuple[Quantization, ...]] = {}
        self.members: list[int] = []
        self._dequantizers: list[Node] = []
        moved_weights = []  # They and their DequantizeLinear serve their readers as one.
        for node in nodes:
            if node.op_type == DEQUANTIZE:
                self._dequantizers.append(node)
                if len(node.inputs) > 1:
                    self._quantizers[node.id] = node
            elif self._reads_dequantized(node) and self._takes_in_its_quantizers(node):
                if (
                    node.id in self._quantizers
                    and node.op_type in _CARRYING
                    and node.inputs[0].constant == "always"
                ):
                    moved_weights.append(node)
                    continue
                self.operators[node.id] = tuple(
                    quantization(position, _integers(quantizer), quantizer.inputs[1])
                    for position, value in enumerate(node.inputs)
                    if (quantizer := self._quantizers.get(value.producer))
                )
        # ONNX Runtime transposes the stored integers instead.
        self.merged_transposes = [node.id for node in moved_weights if node.op_type == "Transpose"]
        grouped = set(self.operators)
        for node in (*reversed(moved_weights), *self._dequantizers):
            others = self._inner_readers(node)
            if others and all(each.id in grouped for each in others):
                grouped.add(node.id)
                self.members.append(node.id)

    def loose_channels(self) -> Iterator[tuple[int, Trait]]:
        """Yields each weight's DequantizeLinear by channel that is in no group, and each convolution by it.

        A provider may fold one that only a matrix product reads.
        """
        for node in self._dequantizers:
            if len(node.inputs) < 2 or node.inputs[0].constant != "always" or _is_one_number(node.inputs[1]):
                continue
            loose = [each for each in self._inner_readers(node) if each.id not in self.operators]
            if any(each.op_type not in ("MatMul", "Gemm") for each in loose):
                yield node.id, "loose_channels"
            for each in loose:
                is_weight = [value.producer for value in each.inputs[1:2]] == [node.id]
                if is_weight and _OUTPUT_CHANNELS.get(each.op_type) == node.attributes.get("axis", 1):
                    yield each.id, "loose_channels"

    def has_asymmetric_weight(self, operator: Node) -> bool:
        """Whether input 1 is uint16, with a zero point that is not the middle of that range."""
        weights = operator.inputs[1:2] if operator.op_type in _WITH_WEIGHT else []
        quantizer = self._quantizers.get(weights[0].producer) if weights else None
        if quantizer is None or _integers(quantizer).dtype != "uint16":
            return False
        zero_points = quantizer.inputs[2].value if len(quantizer.inputs) > 2 else [0]
        return any(each != _MIDDLE_OF_UINT16 for each in zero_points or ())

    def _reads_dequantized(self, node: Node) -> bool:
        """Whether all its data is dequantized. Shapes, axes, bounds and scales are no data."""
        if not node.inputs or node.inputs[0].producer not in self._quantizers or node.op_type in _UNGROUPED:
            return False
        others = node.inputs[1 : QUANTIZED_INPUTS.get(node.op_type)]
        return all(value.producer in self._quantizers for value in others if "float" in (value.dtype or ""))

    def _takes_in_its_quantizers(self, node: Node) -> bool:
        """Returns whether its result is quantized, and notes the nodes that do it as members."""
        readers = self._inner_readers(node)
        # A Relu or Clip that its quantizer makes redundant belongs to the group of the node before it.
        clip = self._patterns.sole_reader(node, "Relu") or self._patterns.sole_reader(node, "Clip")
        last = self._patterns.sole_reader(clip, QUANTIZE)
        if clip and last and is_redundant_before(clip, last):
            readers = [clip, last]
        elif not readers or any(reader.op_type != QUANTIZE for reader in readers):
            carried = self._carried_quantizer(node)
            if carried is not None:
                self._quantizers[node.id] = carried
            return carried is not None
        self.members += [reader.id for reader in readers]
        return True

    def _carried_quantizer(self, node: Node) -> Node | None:
        """Returns the quantizer that ONNX Runtime copies to the node's result, from before it or from further on."""
        if node.op_type in _CARRYING and node.id not in self._graph_outputs:
            found = self._quantizers.get(node.inputs[0].producer)
        else:
            found = self._patterns.sole_reader(node)
            while found and found.op_type in _CARRYING:
                found = self._patterns.sole_reader(found)
            if found is None or found.op_type != QUANTIZE or len(found.inputs) < 2 or not found.outputs:
                return None
        return found if found and _is_one_number(found.inputs[1]) else None

    def _inner_readers(self, node: Node) -> Sequence[Node]:
        """Returns none for a node that gives an output of a graph."""
        return () if node.id in self._graph_outputs else self._readers.get(node.id, ())


def is_folded_with_its_reader(dequantizer: Node, patterns: Patterns) -> bool:
    """Whether it leads from a constant through one node of one input to a QuantizeLinear."""
    if any(value.constant != "always" for value in dequantizer.inputs):
        return False
    reader = patterns.sole_reader(dequantizer)
    is_unary = reader is not None and len(reader.inputs) == len(reader.outputs) == 1
    return is_unary and patterns.sole_reader(reader, QUANTIZE) is not None


def _integers(quantizer: Node) -> Value:
    return quantizer.inputs[0] if quantizer.op_type == DEQUANTIZE else quantizer.outputs[0]


def _is_one_number(scale: Value) -> bool:
    return all(size == 1 for size in scale.shape or ())
