"""Make nodes compute in float16. The model's inputs and outputs keep their types."""

from collections.abc import Collection

import onnx_ir as ir

from onnxray.fixing.draft.facts import DraftAnalysis
from onnxray.fixing.draft.graphs import is_standard, name_of, subgraphs
from onnxray.fixing.draft.model import Draft
from onnxray.fixing.draft.retyping import Retyper
from onnxray.fixing.precision.ranges import Ranges
from onnxray.report.dtypes import LARGEST_FLOAT

_COUNTING = ("Range", "CumSum")
_ARITHMETIC = tuple(
    "Add Cast Concat Div Einsum Expand Identity MatMul Mul Reshape Slice Squeeze Sub Transpose Unsqueeze".split()
)
_EXACT_ON_COUNTS = (*(set(_ARITHMETIC) - {"Einsum", "MatMul"}), "Ceil", "Floor", "Mod", "Round")
_LARGEST_EXACT_COUNT = 2048
_CARRYING = "Add Div Identity Mul Reshape Squeeze Sub Sum Unsqueeze Where".split()
_MASK = 1e9  # A number beyond this stands for "never", and is clipped.
# These count or accumulate, which 11 bits are too few for.
_KEPT_OPERATORS = ("Cast", "CumSum", "Range", "NonMaxSuppression")


def angle_nodes(nodes: list[ir.Node], facts: DraftAnalysis) -> set[ir.Node]:
    """Returns each Sin and Cos of a number made from integers and constants alone, and the nodes that make it.

    Those turn positions into angles, as a rotary or sinusoidal embedding does. float16 counts exactly only up to
    2,048, and a sine shows every lost digit. A run on a short input would not notice. `nodes` are in execution order.
    """
    makers: set[ir.Node] = set()
    found: set[ir.Node] = set()

    def is_count(value: ir.Value) -> bool:
        return "int" in (facts.dtype(value) or "") or value.is_initializer() or value.producer() in makers

    for node in nodes:
        from_counts = all(is_count(value) for value in node.inputs if value)
        is_sized = bool(node.outputs) and facts.value(node.outputs[0]).constant != "never"
        if is_standard(node, "Sin", "Cos") and from_counts:
            found.add(node)
        elif is_sized or is_standard(node, *_COUNTING) or (is_standard(node, *_ARITHMETIC) and from_counts):
            makers.add(node)
    for node in reversed(nodes):
        if node in makers and not found.isdisjoint(node.successors()):
            found.add(node)
    return found


def _accumulating_nodes(nodes: list[ir.Node]) -> set[ir.Node]:
    """Returns the arithmetic that takes a loop's state to its next trip. A few trips would not show its drift."""
    found: set[ir.Node] = set()
    loops = [node for node in nodes if is_standard(node, "Loop", "Scan")]
    for body in (graph for loop in loops for graph in subgraphs(loop)):
        carrying, carried = set[ir.Node](), set(body.inputs)
        for node in body:
            if is_standard(node, *_CARRYING) and not carried.isdisjoint(node.inputs):
                carrying.add(node)
                carried.update(node.outputs)
        for node in reversed(body):
            if node in carrying and (
                node.outputs[0].is_graph_output() or not found.isdisjoint(node.successors())
            ):
                found.add(node)
    return found


class Float16:
    def __init__(self, draft: Draft, facts: DraftAnalysis) -> None:
        self._draft = draft
        self._facts = facts
        self.ranges: Ranges = {}  # Set from `values_to_measure` before anything else is asked.

    def values_to_measure(self) -> list[ir.Value]:
        graph = self._draft.model.graph
        values = [*graph.inputs, *(value for node in graph for value in node.outputs)]
        return [value for value in values if self._facts.dtype(value) == "float32"]

    def candidates(self) -> list[ir.Node]:
        """Nodes with large values are left out, since a later division or Tanh can hide an overflow."""
        retyper = Retyper(self._draft, self._facts)
        possible = [
            node
            for node in self._draft.nodes()
            if node.op_type not in _KEPT_OPERATORS
            and retyper.slots(node, "float32", "float16")
            and self._facts.value(node.outputs[0]).constant != "when_fixed"  # Arithmetic on sizes.
        ]
        nodes = self._draft.nodes()
        too_large = {node for node in possible if any(map(self._overflows, (*node.inputs, *node.outputs)))}
        for kept, why in (
            (angle_nodes(nodes, self._facts), "they turn positions into angles"),
            (self._large_counts(), "they compute with integers above 2,048"),
            (_accumulating_nodes(nodes), "they accumulate over the trips of a loop"),
            (too_large, "their values are beyond the range of float16"),
        ):
            names = [name_of(node) for node in possible if node in kept]
            self._draft.changes.add("kept_in_float", f"Kept {{}} in float32, as {why}.", "node", names)
            possible = [node for node in possible if node not in kept]
        return possible

    def convert(self, names: Collection[str]) -> dict[str, list[str]]:
        """Converts the named nodes, and returns for each the names of the values that show its error."""
        retyper, watched = Retyper(self._draft, self._facts), {}
        for node in self._draft.nodes():
            if node.name in names and (slots := retyper.slots(node, "float32", "float16")):
                before = [name_of(value) for value in node.outputs]
                retyper.retype(node, slots, "float32", "float16")
                watched[name_of(node)] = before + [name_of(value) for value in node.outputs]
        self._draft.changes.add("float16", "Converted {} to float16.", "node", watched, approximates=True)
        return watched

    def _large_counts(self) -> set[ir.Node]:
        """Returns the nodes that compute from integers and constants alone, with numbers that float16 rounds."""
        counts: set[ir.Value] = set()
        found = set()
        for node in self._draft.model.graph:
            computed = [value for value in node.inputs if value and not value.is_initializer()]
            if is_standard(node, "Cast") and "int" in (self._facts.dtype(node.inputs[0]) or ""):
                counts.update(node.outputs)
            elif is_standard(node, *_EXACT_ON_COUNTS) and computed and counts.issuperset(computed):
                counts.update(node.outputs)
                highs = [self.ranges.get(name_of(value), (0, 0))[1] for value in (*computed, *node.outputs)]
                if max(highs) > _LARGEST_EXACT_COUNT:
                    found.add(node)
        return found

    def _overflows(self, value: ir.Value | None) -> bool:
        if value is None or self._facts.dtype(value) != "float32":
            return False
        statistics = self._facts.statistics(value)
        ends = (
            (statistics.min or 0, statistics.max or 0) if statistics else self.ranges.get(name_of(value), ())
        )
        # Only a negative number is taken for a mask among computed values.
        return any(
            abs(end) > LARGEST_FLOAT["float16"] and not (end <= -_MASK or (statistics and end >= _MASK))
            for end in ends
        )
