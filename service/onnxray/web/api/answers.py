"""What the API adds to the registry's records: links, and the envelope of a list."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack, closing
from dataclasses import asdict
from functools import cache, partial
from typing import IO, Any, TypeVar
from urllib.parse import quote, urlencode

import msgspec
from flask import Response, request

from onnxray.modelfile.archives import CHUNK_BYTES
from onnxray.registry import records
from onnxray.registry.hiding import visible_address
from onnxray.registry.records import Page
from onnxray.report.base import Record
from onnxray.web import capacity
from onnxray.web.api.routes import BINARY, PREFIX, ResponseSpec
from onnxray.web.context import current_access

T = TypeVar("T")


class VersionLinks(Record):
    self: str
    structure: str
    nodes: str
    tensors: str
    findings: str
    size: str
    compatibility: str
    files: str
    check: str
    runs: str
    fixes: str
    scenarios: str
    dashboard: str


class Version(records.Version):
    """One upload. While it is analysed again, and if that fails, it keeps its summary and its report."""

    links: VersionLinks


class ModelLinks(Record):
    self: str
    versions: str
    history: str
    dashboard: str


class Model(records.Model):
    latest: Version | None
    links: ModelLinks


def linked_version(version: records.Version) -> Version:
    fields = msgspec.structs.asdict(version)
    fields["derived_from"] = visible_address(current_access(), version.derived_from)
    return Version(**fields, links=version_links(version))


def version_links(version: records.Version) -> VersionLinks:
    return links_under(VersionLinks, f"/models/{version.model}/versions/{version.version}")


def linked_model(model: records.Model) -> Model:
    fields = msgspec.structs.asdict(model)
    fields["latest"] = model.latest and linked_version(model.latest)
    return Model(**fields, links=links_under(ModelLinks, f"/models/{model.name}"))


@cache
def list_of(item: type[msgspec.Struct]) -> type[msgspec.Struct]:
    fields: list[Any] = [
        ("items", list[item]),  # type: ignore[valid-type]
        ("total", int),
        ("total_complete", bool),
        ("next", str | None),
    ]
    return msgspec.defstruct(f"{item.__name__}List", fields)


def listing(page: Page[T], shown: Callable[[T], object] = lambda item: item) -> dict[str, object]:
    """The fields that `list_of` declares."""
    items = list(map(shown, page.items))
    return {
        "items": items,
        "total": page.total,
        "total_complete": page.total_complete,
        "next": next_url(page),
    }


def next_url(page: Page[T]) -> str | None:
    if page.next is None:
        return None
    window = asdict(page.next)
    kept = [(name, value) for name, value in request.args.items(multi=True) if name not in window]
    return f"{request.base_url}?{urlencode(kept + [pair for pair in window.items() if pair[1]])}"


def links_under(kind: type[T], path: str) -> T:
    """Names need no escaping, and building a thousand links by `url_for` would double a list's time."""
    root = request.url_root.rstrip("/")
    own = root + PREFIX + path
    links = {name: f"{own}/{name}" for name in kind.__annotations__}
    return kind(**links | {"self": own, "dashboard": root + path})


DOWNLOAD = ResponseSpec(other_types={"application/octet-stream": BINARY})


def download_stream(name: str, stream: IO[bytes]) -> Response:
    """Sends the stream as a file, and closes it afterwards."""
    cleanup = ExitStack()
    cleanup.enter_context(closing(stream))
    return download(name, iter(partial(stream.read, CHUNK_BYTES), b""), cleanup)


def download(name: str, chunks: Iterable[bytes], cleanup: ExitStack | None = None) -> Response:
    cleanup = cleanup or ExitStack()
    with cleanup:
        cleanup.enter_context(capacity.transfer())
        response = Response(chunks, mimetype="application/octet-stream")
        encoded = quote(name, safe="")
        response.headers["Content-Disposition"] = (
            f"attachment; filename={encoded}; filename*=UTF-8''{encoded}"
        )
        response.call_on_close(cleanup.pop_all().close)
    return response
