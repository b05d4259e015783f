"""Name the nodes that introduce the error between two models.

Each matched value has an isolated error, which belongs to the stretch of nodes since the matched values before it.
An edit in that stretch takes the blame. The likeliest of these suspects then have their harm to the outputs measured.
"""

from collections import Counter
from dataclasses import dataclass
from enum import IntEnum

from onnxray.report import Report
from onnxray.report.graph import Node
from onnxray.report.runs import NodeError, Suspect
from onnxray.running.compare.edits import find_edits
from onnxray.running.compare.harm import measure_harm, worst_part_error
from onnxray.running.compare.inlining import inline_both
from onnxray.running.compare.isolation import IsolatedValue, Isolation, slice_bytes
from onnxray.running.compare.matching import pair_start
from onnxray.running.compare.scales import PairRange, check_biases, lost_share, odd_ranges, range_fault
from onnxray.running.dataflow import Dataflow
from onnxray.running.node_names import node_label
from onnxray.running.runtimes.base import Array, Feed, RuntimeFailure
from onnxray.running.session.client import OutOfTimeError
from onnxray.running.session.staging import StagedModel

MOST_SUSPECTS = 20
_MOST_NODE_ERRORS = 2000
_SMALLEST_ERROR = 1e-5
_BEYOND_ROUNDING = 0.25  # No sound layer adds this much error, or does this much harm.
_HARMLESS_SHARE = 0.01  # Of the largest harm.
_LONGEST_STRETCH = 5000
# Each harm takes an inference, so there are as many as pass this many bytes of weights and values.
_HARM_BYTES, _FEWEST_HARMS, _MOST_HARMS = 10**9, 6, 64
_MANY_LOST = 0.1


def is_retrained(base: Report, head: Report) -> bool:
    """Returns whether the same kind of weights nearly all hold other values, so that every layer is to blame."""
    base_weights, head_weights = (
        [each for each in report.tensors if each.parameters >= 64] for report in (base, head)
    )
    if len(head_weights) < 8 or {each.dtype for each in base_weights} != {
        each.dtype for each in head_weights
    }:
        return False
    if head.structure.quantization.scheme is not None:
        return False  # Quantizing again changes every weight too.
    layouts = Counter(tuple(each.shape) for each in base_weights)
    hashes = {each.hash for each in base_weights}
    changed = [each for each in head_weights if each.hash not in hashes and layouts[tuple(each.shape)]]
    return len(changed) > 0.9 * len(head_weights)


def find_suspects(
    head: StagedModel, feed: Feed, base: StagedModel, base_feed: Feed
) -> tuple[list[Suspect], list[NodeError]]:
    """Returns the suspects, the likeliest first, and the error of every measured node. Raises RuntimeFailure."""
    try:
        with inline_both(head, feed, base, base_feed) as (flat_head, flat_base, original_ids):
            stretches = _Search(flat_head, feed, flat_base, base_feed).ranked()
    except RuntimeFailure as failure:
        if isinstance(failure, OutOfTimeError) or len(head.report.graphs) == len(base.report.graphs) == 1:
            raise
        # A body may not be valid outside its holder, as when it has an opset of its own.
        stretches, original_ids = _Search(head, feed, base, base_feed).ranked(), {}
    if not stretches:
        raise RuntimeFailure("The two models have no float values in common.", "unsupported")
    blamed: dict[int, Suspect] = {}
    for stretch in stretches:
        for flat_id, change in stretch.changes.items():
            node = head.report.node(original_ids.get(flat_id, flat_id))
            suspect = Suspect(node.id, node_label(node), node.op_type, node.module, stretch.error, change)
            suspect.harm = stretch.harm
            blamed.setdefault(node.id, suspect)
    suspects = [each for each in blamed.values() if max(each.error, each.harm or 0) >= _SMALLEST_ERROR]
    worst = sorted(blamed.values(), key=lambda each: -each.error)[:_MOST_NODE_ERRORS]
    return suspects[:MOST_SUSPECTS], [NodeError(each.node_id, float(f"{each.error:.4g}")) for each in worst]


class _Kind(IntEnum):
    """How sure it is that something is wrong with a stretch."""

    ROUNDING = 0
    POOR_RANGE = 1  # A Q/DQ pair clips or is coarse, which inputs unlike the calibration's can also cause.
    ODD_RANGE = 2  # A pair's range does not suit those around it, which such inputs seldom cause.
    FAULT = 3  # An edit, a scale that conflicts with a bias, or more error than rounding makes.

    @classmethod
    def of_error(cls, error: float) -> "_Kind":
        return cls.FAULT if error >= _BEYOND_ROUNDING else cls.ROUNDING


@dataclass(eq=False)
class _Stretch:
    """The nodes that compute one value from the measured values before it."""

    value_name: str
    changes: dict[int, str | None]  # By the id of each node to blame, what differs there.
    error: float
    kind: _Kind
    lost_share: float = 0
    harm: float | None = None
    # An integer kernel misreads the bias, which the unfused graph does not show.
    has_hidden_harm: bool = False


class _Search:
    def __init__(self, head: StagedModel, feed: Feed, base: StagedModel, base_feed: Feed) -> None:
        self._isolation = Isolation(head, feed, base, base_feed)
        self._base, self._base_feed = base, base_feed
        self._report, self._flow = head.report, Dataflow(head.report)
        self._held = head.report.graphs_by_parent()
        self._edits = find_edits(base.report, head.report)
        self._ranges: dict[int, PairRange] = {}  # By the id of the pair's QuantizeLinear.
        # Where both are random, two draws differ and nobody is to blame.
        are_random = Dataflow(base.report).random_nodes
        self._random_ids = {node.id for node in self._flow.random_nodes} if are_random else set()
        self._measured: set[str] = set()
        # For the stretches whose harm will be measured, the base's name of the value, and the head's result.
        self._shortlist: dict[_Stretch, tuple[str, Array]] = {}

    def ranked(self) -> list[_Stretch]:
        """Returns first what ruins an output, then the other faults, then rounding, each by its harm."""
        stretches = self._measure_errors()
        harms = measure_harm(self._base, self._base_feed, list(self._shortlist.values()))
        for stretch, harm in zip(self._shortlist, harms, strict=False):
            stretch.harm = harm
        harmless = _HARMLESS_SHARE * max((each.harm or 0 for each in stretches), default=0)

        def rank(stretch: _Stretch) -> tuple[bool, _Kind, float, float]:
            if stretch.harm is None:
                return False, stretch.kind, harmless, stretch.error
            kind = stretch.kind if stretch.harm >= harmless or stretch.has_hidden_harm else _Kind.ROUNDING
            return stretch.harm >= _BEYOND_ROUNDING, kind, stretch.harm, stretch.error

        return sorted(stretches, key=rank, reverse=True)

    def _measure_errors(self) -> list[_Stretch]:
        stretches = []
        for value in self._isolation.values():
            if stretch := self._stretch(value.name, value.error):
                self._inspect(stretch, value)
                stretches.append(stretch)
                if stretch.error >= _SMALLEST_ERROR or stretch.lost_share:
                    self._shortlist[stretch] = value.base_name, value.own
                    self._trim_shortlist()
            self._measured.add(value.name)
        self._blame_scales(stretches)
        for name, error in self._isolation.other_outputs().items():
            if error and (stretch := self._stretch(name, error)):
                stretch.harm = error
                stretches.append(stretch)
        return stretches

    def _stretch(self, name: str, error: float) -> _Stretch | None:
        """Returns None for a value that is random in both models."""
        nodes = self._nodes_behind(self._flow.main_producers[name])
        if not self._random_ids.isdisjoint(nodes):
            return None
        edits = sorted(self._edits[node_id] for node_id in nodes if node_id in self._edits)
        if edits and error >= _SMALLEST_ERROR:
            # Of added and rewired nodes one is enough, since a rewrite makes many.
            edits = [edit for edit in edits if not edit.is_structural] or edits[:1]
            return _Stretch(name, {edit.node_id: edit.change for edit in edits}, error, _Kind.FAULT)
        # The costliest is to blame, such as the MatMulInteger before a Cast and a Mul.
        computing = [
            node
            for node in nodes.values()
            if node.graph == 0 and any(value.constant != "always" for value in node.outputs)
        ]
        node = max(computing or nodes.values(), key=lambda node: (node.macs != 0, node.id))
        node = pair_start(self._report, node) or node
        return _Stretch(name, {node.id: None}, error, _Kind.of_error(error))

    def _nodes_behind(self, producer: Node) -> dict[int, Node]:
        nodes, pending = {producer.id: producer}, [producer]
        while pending and len(nodes) < _LONGEST_STRETCH:
            node = pending.pop()
            sources = [node_id for graph in self._held.get(node.id, ()) for node_id in graph.nodes]
            for value in node.inputs:
                if value.producer is not None and (
                    value.name not in self._measured or self._report.node(value.producer).graph
                ):
                    sources.append(value.producer)
            for source in sources:
                if source not in nodes:
                    nodes[source] = self._report.node(source)
                    pending.append(nodes[source])
        return nodes

    def _inspect(self, stretch: _Stretch, value: IsolatedValue) -> None:
        """Looks for what the error of a whole tensor hides, and for a scale that does not suit the values."""
        if not value.error:
            return
        if (share := lost_share(value)) > max(_MANY_LOST, 3 * value.error):
            stretch.lost_share = share
            stretch.error = max(
                value.error, worst_part_error(self._report, value.name, value.own, value.base)
            )
            stretch.kind = max(stretch.kind, _Kind.of_error(stretch.error))
        start = pair_start(self._report, self._flow.main_producers[value.name])
        if start is None or stretch.changes != {start.id: None}:
            return
        if pair := PairRange.measure(start, value, stretch.error):
            self._ranges[start.id] = pair
            stretch.changes[start.id] = fault = range_fault(pair, value)
            # Where the model's own input is clipped, the input is as likely to be at fault as the scale.
            if fault and not (pair.clips and start.inputs[0].producer is None):
                stretch.kind = max(stretch.kind, _Kind.POOR_RANGE)

    def _blame_scales(self, stretches: list[_Stretch]) -> None:
        """Blames the scales that contradict a bias or other pairs, which is known only once all are measured."""
        biases = check_biases(self._report)
        by_node = {
            node_id: each for each in stretches for node_id in each.changes if node_id not in self._edits
        }
        blamed = []
        for start_id, change in odd_ranges(self._report, self._ranges, biases).items():
            if stretch := by_node.get(start_id):
                stretch.changes[start_id] = stretch.changes[start_id] or change
                stretch.kind = max(stretch.kind, _Kind.ODD_RANGE)
                blamed.append(stretch)
        errors = {node_id: each.error for each in stretches for node_id in each.changes}
        confirmed = {each.start_id for each in biases if each.agrees}
        for bias in biases:
            if bias.agrees:
                continue
            # It is the weight's or the bias's scale that is wrong if the layer is about that far off by itself.
            layer_error = max(errors.get(bias.layer.id, 0), errors.get(bias.weight_id, 0))
            is_layer = bias.start_id in confirmed or layer_error >= min(bias.deviation / 2, _BEYOND_ROUNDING)
            if culprit := by_node.get(bias.layer.id if is_layer else bias.start_id):
                if not is_layer:
                    culprit.changes[bias.start_id] = bias.change
                culprit.kind, culprit.has_hidden_harm = _Kind.FAULT, True
                blamed.append(culprit)
        self._add_to_shortlist(blamed)

    def _add_to_shortlist(self, stretches: list[_Stretch]) -> None:
        """Computes again the values that were dropped while they looked like rounding."""
        dropped = {each.value_name: each for each in stretches if each not in self._shortlist}
        for value in self._isolation.values(list(dropped)[:_FEWEST_HARMS]):
            self._shortlist[dropped[value.name]] = value.base_name, value.own
            self._trim_shortlist()

    def _trim_shortlist(self) -> None:
        """Keeps the faults and the largest errors, and half as many of those that lose the most elements."""
        work = self._base.report.summary.weight_bytes + self._isolation.value_bytes
        count = min(max(_HARM_BYTES // (work or 1), _FEWEST_HARMS), _MOST_HARMS)
        by_error = sorted(self._shortlist, key=lambda each: (each.kind, each.error), reverse=True)
        by_loss = sorted(
            (each for each in by_error[count:] if each.lost_share), key=lambda each: -each.lost_share
        )
        kept: dict[_Stretch, tuple[str, Array]] = {}
        size = 0
        for stretch in [*by_error[:count], *by_loss[: count // 2]]:
            if not kept or size + self._shortlist[stretch][1].nbytes <= slice_bytes(self._base):
                kept[stretch] = self._shortlist[stretch]
                size += kept[stretch][1].nbytes
        self._shortlist = kept
