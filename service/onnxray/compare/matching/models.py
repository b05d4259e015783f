"""The way into the matching: two reports in, their matched nodes out."""

from onnxray.compare.matching.anchors import match_graphs
from onnxray.compare.matching.pairing import Pairing
from onnxray.compare.matching.ports import pair_ports
from onnxray.compare.matching.side import Side
from onnxray.compare.opsets import revisions_between
from onnxray.garbage import without_garbage_collection
from onnxray.report import Report


@without_garbage_collection()
def match_nodes(base: Report, head: Report) -> dict[int, int]:
    """Maps the id of each head node that has a counterpart in the base to that node's id.

    This is the matching that a diff uses, so names and node order play no part. It covers subgraphs and the
    bodies of local functions; `Report.node` finds any of the ids. Two matched nodes have the same operator,
    or both call a local function, but their attributes and weights may differ. Constant nodes are left
    out, since they count as operands of the nodes that read them.
    """
    pairing = match_models(base, head)
    base_ids = {}
    for old, new in pairing.in_head.items():
        base_node = pairing.base.vertices[old].node
        head_node = pairing.head.vertices[new].node
        if base_node and head_node:
            base_ids[head_node.id] = base_node.id
    return dict(sorted(base_ids.items()))


def match_models(base: Report, head: Report) -> Pairing:
    """Matches the nodes, inputs and outputs of two models."""
    inputs = pair_ports(base.summary.inputs, head.summary.inputs)
    outputs = pair_ports(base.summary.outputs, head.summary.outputs)
    revisions = revisions_between(base, head)
    return match_graphs(Side(base, revisions, inputs, outputs), Side(head, revisions, {}, {}))
