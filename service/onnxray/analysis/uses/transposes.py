"""Where ONNX Runtime moves Transposes to. It pushes each one forward, in the hope that it meets another."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import accumulate
from operator import mul

from onnxray.analysis.uses.products import Readers
from onnxray.report.compatibility import BROADCASTING, COUNTING_AXES, QUANTIZERS
from onnxray.report.graph import Node, Value

# The operators that a Transpose can pass: on all their inputs together, or on the first alone.
_ON_ALL_INPUTS = frozenset(
    {*BROADCASTING, *"And BitShift Concat Or PRelu Where Xor".split()} - {"Gemm"},
)
_PASSABLE = _ON_ALL_INPUTS | {
    *COUNTING_AXES,
    *"""Abs ArgMax ArgMin Cast CastLike Ceil Celu Clip Cos DequantizeLinear Elu Erf Exp Floor Gather Gelu
    HardSigmoid HardSwish Hardmax Identity IsInf IsNaN LeakyRelu Log LogSoftmax Neg Not Pad QuantizeLinear
    Reciprocal Relu Round Selu Sigmoid Sign Sin Slice Softmax Softplus Softsign Split Sqrt Tan Tanh Tile""".split(),
}
_MEETING = ("Reshape", "Shape", "Transpose")  # These can take a Transpose in, and pass none on.
# For a provider that keeps the channels last, a Conv stands between two Transposes.
_CHANGING_LAYOUT = ("Conv", "Transpose")
_LAYOUT_CHANGES = ([0, 2, 3, 1], [0, 3, 1, 2])


class Transposes:
    def __init__(self, nodes: Sequence[Node], readers: Readers) -> None:
        self._nodes = nodes
        self._readers = readers

    def permuted_shapes(self) -> Iterator[int]:
        """Yields the Shape nodes that a Transpose is pushed through, which leaves a Gather after each."""
        leading = self._leading_to(("Transpose",))
        # By node id, whether it is a change of layout, which is pushed at any cost.
        transposed: dict[int | None, bool] = {}
        for node in self._nodes:
            if node.op_type == "Transpose":
                transposed[node.id] = node.attributes.get("perm") in _LAYOUT_CHANGES
                continue
            is_shape = node.op_type == "Shape"
            # It keeps a QDQ group whole.
            if not (is_shape or node.op_type in _PASSABLE) or node.op_type in QUANTIZERS or not node.outputs:
                continue
            moved = _moved_inputs(node)
            reaching = [transposed[value.producer] for value in moved if value.producer in transposed]
            if not reaching:
                continue
            cost = sum(self._cost(value, is_transposed=value.producer in transposed) for value in moved)
            if not is_shape and node.id not in leading:
                cost += _long_axes(node.outputs[0])
            if cost >= 0 and (not any(reaching) or node.op_type == "Concat"):
                continue
            if is_shape:
                yield node.id
            else:
                transposed[node.id] = any(reaching) and len(node.outputs[0].shape or ()) == 4

    def is_between_two(self, node: Node) -> bool:
        """Whether a Transpose can reach the node's first input, and its result can reach another."""
        return node.inputs[0].producer in self._after_a_change and any(
            reader.op_type in _CHANGING_LAYOUT or reader.id in self._before_a_change
            for reader in self._readers.get(node.id, ())
        )

    @cached_property
    def _before_a_change(self) -> set[int | None]:
        return self._leading_to(_CHANGING_LAYOUT)

    @cached_property
    def _after_a_change(self) -> dict[int | None, list[int] | None]:
        """By node id, the order of the Transpose that can be pushed to its result. None if that changed on the way."""
        orders: dict[int | None, list[int] | None] = {}
        for node in self._nodes:
            reaching = [value for value in _moved_inputs(node) if value.producer in orders]
            before = orders[reaching[0].producer] if reaching else None
            rank = len(node.outputs[0].shape or ()) if node.outputs else 0
            own = node.attributes.get("perm") if node.op_type == "Transpose" else None
            if node.op_type == "Conv":
                orders[node.id] = [0, rank - 1, *range(1, rank - 1)]
            elif isinstance(own, list):
                cancels = before is not None and own == sorted(range(len(before)), key=before.__getitem__)
                if not cancels:
                    orders[node.id] = None if reaching else [axis for axis in own if isinstance(axis, int)]
            elif reaching and (node.op_type in _PASSABLE or _only_splits_axes(node)):
                # Beside data that is not transposed, only a change of layout is sure to be pushed.
                data = [value for value in _moved_inputs(node) if value.constant == "never"]
                is_kept = before in _LAYOUT_CHANGES or len(data) == len(reaching)
                orders[node.id] = before if before and len(before) == rank and is_kept else None
        return orders

    def _leading_to(self, op_types: Sequence[str]) -> set[int | None]:
        """Returns the passable nodes from whose result a Transpose could be pushed to such an operator."""
        reached: set[int | None] = set()
        found: set[int | None] = set()
        for node in reversed(self._nodes):
            if (
                node.op_type in _PASSABLE
                and node.id in reached
                and all(each.shape != [] for each in node.outputs)
            ):
                found.add(node.id)
            if node.id in found or node.op_type in op_types:
                reached.update(value.producer for value in _moved_inputs(node))
        return found

    def _cost(self, value: Value, *, is_transposed: bool) -> int:
        """Returns what pushing adds for an input: a new Transpose, or the saving of one that all readers pass."""
        if value.constant == "always":
            return 0
        if not is_transposed:
            return _long_axes(value)
        readers = (
            reader
            for reader in self._readers[value.producer]
            if any(each.name == value.name for each in reader.inputs)
        )
        can_go = all(reader.op_type in _PASSABLE or reader.op_type in _MEETING for reader in readers)
        return -_long_axes(value) if can_go else 0


def _moved_inputs(node: Node) -> list[Value]:
    return node.inputs if node.op_type in _ON_ALL_INPUTS else node.inputs[:1]


def _only_splits_axes(node: Node) -> bool:
    if node.op_type != "Reshape" or not node.outputs:
        return False
    before, after = (
        list(accumulate((size for size in value.shape or () if isinstance(size, int)), mul))
        for value in (node.inputs[0], node.outputs[0])
    )
    is_split = len(after) > len(before) and len(after) - len(set(after)) == len(before) - len(set(before))
    return is_split and set(before) <= set(after) and (before[:1] == [1]) == (after[:1] == [1])


def _long_axes(value: Value) -> int:
    """A free axis counts, whatever length it was traced at."""
    return sum(size != 1 or value.static != "always" for size in value.shape or ())
