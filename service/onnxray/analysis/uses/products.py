"""What a MatMul multiplies once ONNX Runtime has optimised the graph, which it does before it asks a provider."""

from collections import Counter
from collections.abc import Mapping, Sequence

from onnxray.report.compatibility import Product
from onnxray.report.graph import Node

Readers = Mapping[int | None, Sequence[Node]]  # By the id of the node whose outputs they read.


def written_product(node: Node) -> Product | None:
    """Returns what a MatMul or QLinearMatMul multiplies as it is written, or None if a shape is unknown."""
    second = 1 if node.op_type == "MatMul" else 3
    if len(node.inputs) <= second:
        return None
    left, right = node.inputs[0].shape, node.inputs[second].shape
    if left is None or right is None:
        return None
    if len(left) != len(right) or len(left) < 2:
        return "broadcast"
    if len(left) == 2:
        return "matrices"
    sizes = zip(left[:-2], right[:-2], strict=True)
    return "batches" if all(one == other or None in (one, other) for one, other in sizes) else "broadcast"


def has_bias(matmul: Node, reader: Node) -> bool:
    """Whether ONNX Runtime can merge the MatMul and its only reader into a Gemm between two Reshapes."""
    if reader.op_type != "Add" or len(matmul.inputs) != 2:
        return False
    data, weight = matmul.inputs
    if data.static == "never" or "float" not in (data.dtype or "") or len(weight.shape or ()) != 2:
        return False
    others = [value.shape for value in reader.inputs if value.producer != matmul.id]
    return others == [(weight.shape or [])[1:]]


def kept_for_attention(norm: Node, readers: Readers) -> set[int | None]:
    """Returns the MatMul and Add nodes around a LayerNormalization that ONNX Runtime keeps out of a Gemm.

    They are the three projections of an attention block, and the bias of its output.
    """
    children = [child for child in readers.get(norm.id, ()) if child.op_type != "Shape"]
    if Counter(child.op_type for child in children) != {"MatMul": 3, "Add": 1}:
        return set()
    residual = next(child for child in children if child.op_type == "Add")
    projections = [child.id for child in children if child is not residual]
    return {*projections, *(value.producer for value in residual.inputs)}
