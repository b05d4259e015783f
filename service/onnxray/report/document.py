"""The whole report and its stored form."""

import msgspec

from onnxray.report.base import Json, Record
from onnxray.report.compatibility import Compatibility
from onnxray.report.findings import Finding
from onnxray.report.graph import Graph, Node
from onnxray.report.operator_uses import OperatorUses
from onnxray.report.size import Size
from onnxray.report.structure import Structure, Summary
from onnxray.report.tensors import StoredTensor

# Raise it when a stored report would no longer decode as it is, and upgrade older ones in `decode_report`.
FORMAT_VERSION = 1


class Report(Record):
    format_version: int
    analyser_version: str
    summary: Summary
    structure: Structure
    size: Size
    findings: list[Finding]
    # The main graph and its subgraphs in execution order, a subgraph's nodes right after their holder.
    # A node's id is its index.
    nodes: list[Node]
    # The bodies of local functions, once for each call. Their ids continue those of `nodes`.
    function_nodes: list[Node]
    graphs: list[Graph]  # A graph's id is its index, and so is a tensor's.
    tensors: list[StoredTensor]
    # What an unset attribute means, by "domain::op_type".
    attribute_defaults: dict[str, dict[str, Json]]
    input_names: dict[str, list[str]]  # The schema's names for an operator's inputs, likewise.
    operator_uses: OperatorUses
    compatibility: list[Compatibility]

    def node(self, node_id: int) -> Node:
        listed = len(self.nodes)
        return self.nodes[node_id] if node_id < listed else self.function_nodes[node_id - listed]


def encode_report(report: Report) -> bytes:
    return msgspec.json.encode(report)


def decode_report(encoded: bytes) -> Report:
    return msgspec.json.decode(encoded, type=Report)
