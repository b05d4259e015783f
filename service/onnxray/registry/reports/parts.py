"""How a report is laid out in SQL, and reading and writing its parts."""

import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from operator import attrgetter
from typing import Any, TypeVar, get_args

import msgspec
import numpy as np
import sqlalchemy as sa
from numpy.typing import NDArray

from onnxray.db.tables import report_parts, versions
from onnxray.registry.errors import deleted
from onnxray.registry.records import Page, Window
from onnxray.registry.search import report_terms
from onnxray.report import Report
from onnxray.report.base import Record
from onnxray.report.document import check_format, decode_section
from onnxray.report.findings import Severity
from onnxray.report.structure import Summary

# How a report is laid out in SQL.
#
# Each small field of the report is one compressed part, so it is read without the rest. Nodes and tensors go in
# chunks of a few records, and beside them go columns to filter and sort by: a column is its distinct values in
# order, and for each record the index of its value. A page then costs a column or two and at most one chunk for
# each record, whatever the model's size. A row for each node would take ten times the space and the time.
#
# Stored reports outlive releases, so this layout may be added to but not changed.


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

# The nodes and then the function nodes, as one list. It has columns only in a report that has function nodes.
ALL_NODES = "all_nodes"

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
        yield from _columns(name, COLUMNS[name], value)
    if report.function_nodes:
        yield from _columns(ALL_NODES, COLUMNS["nodes"], report.nodes + report.function_nodes)
    yield LENGTHS, 0, msgspec.json.encode({name: len(getattr(report, name)) for name in COLUMNS})
    for position, start in enumerate(range(0, len(graph), _GRAPH_PIECE_BYTES)):
        yield GRAPH, position, graph[start : start + _GRAPH_PIECE_BYTES]


def _columns(table: str, fields: Iterable[str], records: list[Any]) -> Iterator[tuple[str, int, bytes]]:
    for field in fields:
        codes, values = _column(list(map(attrgetter(field), records)))
        yield f"{table}.{field}", CODES, codes
        yield f"{table}.{field}", VALUES, values


def _column(cells: list[Any]) -> tuple[bytes, bytes]:
    distinct = set(cells)
    values = [None] * (None in distinct) + sorted(distinct - {None})
    index = {value: code for code, value in enumerate(values)}
    width = np.min_scalar_type(len(values)).itemsize
    codes = np.array(list(map(index.__getitem__, cells)), f"<u{width}")
    return bytes([width]) + codes.tobytes(), msgspec.json.encode(values)


T = TypeVar("T")

# From a column's distinct values, as JSON, to whether each is wanted.
Filter = Callable[[bytes], list[bool]]
Indexes = NDArray[np.intp]

_split_chunk = msgspec.json.Decoder(list[msgspec.Raw]).decode


def among(choices: Iterable[object]) -> Filter:
    wanted = set(choices)
    return lambda values: [value in wanted for value in msgspec.json.decode(values)]


def inside(module: str) -> Filter:
    """Spaces around the path count only if a module has them, since a pasted path often comes with one."""

    def test(values: bytes) -> list[bool]:
        paths = msgspec.json.decode(values)
        exact = _within(module, paths)
        return exact if any(exact) else _within(module.strip().strip("/"), paths)

    return test


def _within(module: str, paths: list[str]) -> list[bool]:
    prefix = f"{module}/" if module else ""
    return [path == module or path.startswith(prefix) for path in paths]


def outside(module: str, children: Iterable[str]) -> Filter:
    """Within the module, but in none of these children of it."""
    prefix, names = f"{module}/" if module else "", set(children)

    def is_wanted(path: str) -> bool:
        if path == module:
            return True
        return path.startswith(prefix) and path.removeprefix(prefix).partition("/")[0] not in names

    return lambda paths: [is_wanted(path) for path in msgspec.json.decode(paths)]


def containing(text: str) -> Filter:
    """In any case. Lowering the JSON as a whole leaves its escapes valid, and takes a third of the time."""
    lowered = text.lower()
    return lambda names: [lowered in name for name in msgspec.json.decode(names.decode().lower())]


class Parts:
    def __init__(self, connection: sa.Connection, version_id: int) -> None:
        self._connection = connection
        self._version_id = version_id
        self._own = report_parts.c.version_id == version_id

    def replace(self, parts: Sequence[ReportPart]) -> None:
        self._connection.execute(sa.delete(report_parts).where(self._own))
        rows = [{"version_id": self._version_id, **msgspec.structs.asdict(part)} for part in parts]
        self._connection.execute(sa.insert(report_parts), rows)

    def section(self, name: str) -> Any:
        """Returns a field of the report."""
        self.check_readable()
        return decode_section(name, section_json(name, self.compressed([name]).get(name, [])))

    def check_readable(self) -> None:
        """Raises if the version has been deleted, or a newer release wrote its report."""
        query = sa.select(versions.c.format_version).where(versions.c.id == self._version_id)
        stored_format = self._connection.scalar(query)
        if stored_format is None:
            raise deleted()
        check_format(stored_format)

    def section_sizes(self) -> dict[str, int]:
        """Returns the compressed bytes of each section."""
        sizes = sa.select(report_parts.c.name, sa.func.sum(sa.func.length(report_parts.c.body)))
        sizes = sizes.where(self._own, ~report_parts.c.name.contains(".")).group_by(report_parts.c.name)
        return dict(self._connection.execute(sizes).all())

    def compressed(self, names: Iterable[str]) -> dict[str, list[bytes]]:
        """Returns the bodies of the named parts, in the order of their positions."""
        query = sa.select(*report_parts.c["name", "body"]).where(self._own, report_parts.c.name.in_(names))
        bodies: dict[str, list[bytes]] = {}
        for name, body in self._connection.execute(query.order_by(report_parts.c.position)):
            bodies.setdefault(name, []).append(body)
        return bodies

    def lengths(self) -> dict[str, int]:
        return msgspec.json.decode(self._body(LENGTHS, 0), type=dict[str, int])

    def records(self, table: str, indexes: Sequence[int], shape: type[T]) -> list[T]:
        self.check_readable()
        places = [divmod(index, CHUNK_RECORDS) for index in indexes]
        bodies = self._bodies(table, {chunk for chunk, _ in places})
        chunks = {position: _split_chunk(body) for position, body in bodies.items()}
        return [msgspec.json.decode(chunks[chunk][place], type=shape) for chunk, place in places]

    def page_of(self, table: str, shape: type[T], indexes: Indexes, window: Window) -> Page[T]:
        items = self.records(table, indexes[window.span].tolist(), shape)
        return Page(items, len(indexes), window.following(len(indexes)))

    def matching(self, table: str, filters: Mapping[str, Filter], sort: str) -> Indexes:
        """`sort` is "id" or a column, after "-" for descending. Ties stay in the order of their ids."""
        table, length = self._stored_as(table)
        chosen: Indexes = np.arange(length)
        for field, test in filters.items():
            bodies = self._column(table, field, (CODES, VALUES))
            passes = np.frombuffer(bytes(test(bodies[VALUES])), bool)
            chosen = chosen[passes[read_codes(bodies[CODES])[chosen]]]
        field, descending = sort.removeprefix("-"), sort.startswith("-")
        if field != "id":
            ranks = read_codes(self._column(table, field, [CODES])[CODES])[chosen]
            chosen = chosen[np.argsort(~ranks if descending else ranks, kind="stable")]
        elif descending:
            chosen = chosen[::-1]
        return chosen

    def distinct(self, table: str, field: str) -> list[Any]:
        """Returns a column's values, in order."""
        values = self._column(self._stored_as(table)[0], field, [VALUES])[VALUES]
        return msgspec.json.decode(values, type=list)

    def _stored_as(self, table: str) -> tuple[str, int]:
        """Returns the name that a list's columns have, and its length."""
        lengths = self.lengths()
        if table != ALL_NODES:
            return table, lengths[table]
        return ALL_NODES if lengths["function_nodes"] else "nodes", lengths["nodes"] + lengths[
            "function_nodes"
        ]

    def _column(self, table: str, field: str, positions: Iterable[int]) -> dict[int, bytes]:
        if bodies := self._bodies(f"{table}.{field}", positions):
            return bodies
        if table != ALL_NODES:
            raise deleted()
        # Releases up to 0.2.0 stored no such columns, so this one field is read from every chunk.
        decode = msgspec.json.Decoder(list[msgspec.defstruct("Cell", [field])]).decode  # type: ignore[misc]
        chunks = self.compressed(["nodes", "function_nodes"])
        in_order = chunks.get("nodes", []) + chunks.get("function_nodes", [])
        codes, values = _column(
            [getattr(each, field) for chunk in in_order for each in decode(expand(chunk))]
        )
        return {CODES: codes, VALUES: values}

    def _body(self, name: str, position: int) -> bytes:
        if bodies := self._bodies(name, [position]):
            return bodies[position]
        raise deleted()

    def _bodies(self, name: str, positions: Iterable[int]) -> dict[int, bytes]:
        wanted = report_parts.c.name == name, report_parts.c.position.in_(positions)
        rows = self._connection.execute(
            sa.select(*report_parts.c["position", "body"]).where(self._own, *wanted)
        )
        return {position: expand(body) for position, body in rows}
