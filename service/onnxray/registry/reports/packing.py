"""How a report is laid out in SQL.

Each small field of the report is one compressed part, so it is read without the rest. Nodes and tensors go in
chunks of a few records, and beside them go columns to filter and sort by: a column is its distinct values in
order, and for each record the index of its value. A page then costs a column or two and at most one chunk for
each record, whatever the model's size. A row for each node would take ten times the space and the time.

Stored reports outlive releases, so this layout may be added to but not changed.
"""

import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from operator import attrgetter
from typing import Any, get_args

import msgspec
import numpy as np
from numpy.typing import NDArray

from onnxray.registry.search.terms import report_terms
from onnxray.report import Report
from onnxray.report.base import Record
from onnxray.report.findings import Severity
from onnxray.report.structure import Summary

CHUNK_RECORDS = 32
GRAPH = "graph.onnx"
LENGTHS = "report.lengths"
CODES, VALUES = 0, 1  # The positions of a column's two parts.

# The report's long lists, and the fields of their records that have a column.
COLUMNS = {
    "nodes": ("name", "op_type", "domain", "module", "macs", "weight_bytes", "graph", "dead"),
    "function_nodes": (),
    "tensors": ("name", "dtype", "encoding", "kind", "module", "bytes", "parameters"),
}

_GRAPH_PIECE_BYTES = 4 << 20


class SectionTooLarge(Exception):
    """The section is too large to decode in this process."""


class ReportPart(Record):
    name: str
    position: int
    body: bytes


class PackedReport(Record):
    """All that storing needs, made by the analysis child so that the worker never holds a report."""

    format_version: int
    analyser_version: str
    summary: Summary
    finding_counts: dict[str, int]
    terms: set[int]
    parts: list[ReportPart]


def pack(report: Report, graph: bytes) -> PackedReport:
    counts = Counter(finding.severity for finding in report.findings)
    return PackedReport(
        report.format_version,
        report.analyser_version,
        report.summary,
        {severity: counts[severity] for severity in get_args(Severity)},
        report_terms(report),
        [ReportPart(name, position, compress(body)) for name, position, body in _bodies(report, graph)],
    )


def section_json(name: str, bodies: Sequence[bytes]) -> bytes | None:
    """Returns a section's JSON from its parts in order, or None if the report lacks that section."""
    if name in COLUMNS:
        return b"[%s]" % b",".join(expand(body)[1:-1] for body in bodies)
    return expand(bodies[0]) if bodies else None


def compress(body: bytes) -> bytes:
    return zlib.compress(body, 1)


def expand(body: bytes) -> bytes:
    return zlib.decompress(body)


def read_codes(body: bytes) -> NDArray[Any]:
    return np.frombuffer(body, f"<u{body[0]}", offset=1)


def _bodies(report: Report, graph: bytes) -> Iterator[tuple[str, int, bytes]]:
    """Yields each part's name, position and bytes in turn, so that a large report's JSON is never held whole."""
    for name, value in msgspec.structs.asdict(report).items():
        if name not in COLUMNS:
            yield name, 0, msgspec.json.encode(value)
            continue
        for position, start in enumerate(range(0, len(value), CHUNK_RECORDS)):
            yield name, position, msgspec.json.encode(value[start : start + CHUNK_RECORDS])
        for field in COLUMNS[name]:
            codes, values = _column(list(map(attrgetter(field), value)))
            yield f"{name}.{field}", CODES, codes
            yield f"{name}.{field}", VALUES, values
    yield LENGTHS, 0, msgspec.json.encode({name: len(getattr(report, name)) for name in COLUMNS})
    for position, start in enumerate(range(0, len(graph), _GRAPH_PIECE_BYTES)):
        yield GRAPH, position, graph[start : start + _GRAPH_PIECE_BYTES]


def _column(cells: list[Any]) -> tuple[bytes, bytes]:
    distinct = set(cells)
    values = [None] * (None in distinct) + sorted(distinct - {None})
    index = {value: code for code, value in enumerate(values)}
    width = np.min_scalar_type(len(values)).itemsize
    codes = np.array(list(map(index.__getitem__, cells)), f"<u{width}")
    return bytes([width]) + codes.tobytes(), msgspec.json.encode(values)
