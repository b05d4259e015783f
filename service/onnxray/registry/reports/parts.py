"""Reads and writes the parts of one version's report; packing.py gives their layout."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import msgspec
import numpy as np
import sqlalchemy as sa
from numpy.typing import NDArray

from onnxray.db.tables import report_parts, versions
from onnxray.registry.errors import deleted
from onnxray.registry.records import Page, Window
from onnxray.registry.reports import packing
from onnxray.report.document import check_format, decode_section

T = TypeVar("T")

# From a column's distinct values, as JSON, to whether each is wanted.
Filter = Callable[[bytes], list[bool]]
Indexes = NDArray[np.intp]

_split_chunk = msgspec.json.Decoder(list[msgspec.Raw]).decode


def among(choices: Iterable[object]) -> Filter:
    wanted = set(choices)
    return lambda values: [value in wanted for value in msgspec.json.decode(values)]


def inside(module: str) -> Filter:
    prefix = f"{module}/"
    return lambda paths: [path == module or path.startswith(prefix) for path in msgspec.json.decode(paths)]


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

    def replace(self, parts: Sequence[packing.ReportPart]) -> None:
        self._connection.execute(sa.delete(report_parts).where(self._own))
        rows = [{"version_id": self._version_id, **msgspec.structs.asdict(part)} for part in parts]
        self._connection.execute(sa.insert(report_parts), rows)

    def section(self, name: str) -> Any:
        """Returns a field of the report."""
        self.check_readable()
        return decode_section(name, packing.section_json(name, self.compressed([name]).get(name, [])))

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
        return msgspec.json.decode(self._body(packing.LENGTHS, 0), type=dict[str, int])

    def records(self, table: str, indexes: Sequence[int], shape: type[T]) -> list[T]:
        self.check_readable()
        places = [divmod(index, packing.CHUNK_RECORDS) for index in indexes]
        bodies = self._bodies(table, {chunk for chunk, _ in places})
        chunks = {position: _split_chunk(body) for position, body in bodies.items()}
        return [msgspec.json.decode(chunks[chunk][place], type=shape) for chunk, place in places]

    def page(
        self, table: str, shape: type[T], filters: Mapping[str, Filter], sort: str, window: Window
    ) -> Page[T]:
        return self.page_of(table, shape, self.matching(table, filters, sort), window)

    def page_of(self, table: str, shape: type[T], indexes: Indexes, window: Window) -> Page[T]:
        items = self.records(table, indexes[window.span].tolist(), shape)
        return Page(items, len(indexes), window.following(len(indexes)))

    def matching(self, table: str, filters: Mapping[str, Filter], sort: str) -> Indexes:
        """`sort` is "id" or a column, after "-" for descending. Ties stay in the order of their ids."""
        chosen: Indexes = np.arange(self.lengths()[table])
        for field, test in filters.items():
            bodies = self._bodies(f"{table}.{field}", (packing.CODES, packing.VALUES))
            passes = np.frombuffer(bytes(test(bodies[packing.VALUES])), bool)
            chosen = chosen[passes[packing.read_codes(bodies[packing.CODES])[chosen]]]
        field, descending = sort.removeprefix("-"), sort.startswith("-")
        if field != "id":
            ranks = packing.read_codes(self._body(f"{table}.{field}", packing.CODES))[chosen]
            chosen = chosen[np.argsort(~ranks if descending else ranks, kind="stable")]
        elif descending:
            chosen = chosen[::-1]
        return chosen

    def _body(self, name: str, position: int) -> bytes:
        if bodies := self._bodies(name, [position]):
            return bodies[position]
        raise deleted()

    def _bodies(self, name: str, positions: Iterable[int]) -> dict[int, bytes]:
        wanted = report_parts.c.name == name, report_parts.c.position.in_(positions)
        rows = self._connection.execute(
            sa.select(*report_parts.c["position", "body"]).where(self._own, *wanted)
        )
        return {position: packing.expand(body) for position, body in rows}
