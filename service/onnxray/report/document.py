"""The whole report and its stored form."""

from typing import Any

import msgspec

from onnxray.report.base import Json, Record
from onnxray.report.compatibility import Compatibility, OperatorUses
from onnxray.report.findings import Finding
from onnxray.report.graph import Graph, Node, StoredTensor
from onnxray.report.size import Size
from onnxray.report.structure import Structure, Summary
from onnxray.text.units import format_bytes, plural

# A new field, here or in a record below, needs only a default. Any other change raises the format.
FORMAT_VERSION = 1


class UnreadableReport(ValueError):
    """A newer release wrote the report, or it lacks a required section."""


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

    @property
    def in_brief(self) -> str:
        summary = self.summary
        counts = plural(summary.node_count, "node"), plural(len(self.findings), "finding")
        return f"{format_bytes(summary.file_bytes)}, {counts[0]}, {counts[1]}"

    def __repr__(self) -> str:
        return f"<Report: {self.in_brief}>"

    def node(self, node_id: int) -> Node:
        listed = len(self.nodes)
        return self.nodes[node_id] if node_id < listed else self.function_nodes[node_id - listed]

    def graphs_by_parent(self) -> dict[int, list[Graph]]:
        """Returns the subgraphs that each node holds, or the function body that it calls."""
        held: dict[int, list[Graph]] = {}
        for graph in self.graphs:
            if graph.parent is not None:
                held.setdefault(graph.parent, []).append(graph)
        return held


SECTIONS = {field.name: field for field in msgspec.structs.fields(Report)}


def encode_report(report: Report) -> bytes:
    return msgspec.json.encode(report)


def decode_report(encoded: bytes) -> Report:
    """Decodes a report that this release or an earlier one wrote. Raises ValueError for anything else."""
    sections = msgspec.json.decode(encoded, type=dict[str, msgspec.Raw])
    check_format(msgspec.json.decode(sections.get("format_version", b"null"), type=int))
    return Report(**{name: decode_section(name, sections.get(name)) for name in SECTIONS})


def check_format(stored_format: int) -> None:
    """Raises UnreadableReport if the format is newer than this release's. Call it before decoding a stored report."""
    if stored_format > FORMAT_VERSION:
        raise UnreadableReport("A newer release of onnxray wrote this report. Upgrade onnxray.")


def decode_section(name: str, body: bytes | msgspec.Raw | None) -> Any:
    """Decodes one field of a report from its JSON, or returns the field's default if the report lacks it."""
    field = SECTIONS[name]
    if body is not None:
        return msgspec.json.decode(body, type=field.type)
    if field.required:
        raise UnreadableReport(f"This report has no {name}. Reanalyze the version.")
    return field.default_factory() if field.default is msgspec.NODEFAULT else field.default
