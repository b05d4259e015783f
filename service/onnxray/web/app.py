"""The app factory."""

from typing import Any

import msgspec
from flask import Flask, Response
from flask.json.provider import JSONProvider
from werkzeug.routing import PathConverter

from onnxray.registry import Registry
from onnxray.web import (
    api,
    capacity,
    client_file,
    dashboard,
    guard,
    health,
    metrics,
    problems,
    proxy,
    request_log,
    sessions,
)

_DEFAULT_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "default-src 'none'; frame-ancestors 'none'",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


class _Json(JSONProvider):
    """Encodes records, and writes null where the standard library would write NaN."""

    def dumps(self, obj: Any, **_: Any) -> str:
        return msgspec.json.encode(obj).decode()

    def loads(self, s: str | bytes, **_: Any) -> Any:
        return msgspec.json.decode(s)


class _AnyPath(PathConverter):
    """Also matches a line break, which the name of a stored file may hold."""

    regex = "[^/](?s:.*?)"


def create_app(registry: Registry) -> Flask:
    app = Flask(__name__, static_folder=None)
    app.json = _Json(app)
    app.url_map.converters["path"] = _AnyPath
    app.url_map.merge_slashes = False  # An empty variable in a script must not redirect to another route.
    app.extensions["onnxray.registry"] = registry
    app.after_request(_add_default_headers)
    hooks = request_log, metrics, guard, capacity
    routes = sessions, health, client_file, api, dashboard
    for part in (*hooks, *routes, problems, proxy):
        part.register(app)
    metrics.start_counting(app)
    return app


def _add_default_headers(response: Response) -> Response:
    for name, value in _DEFAULT_HEADERS.items():
        response.headers.setdefault(name, value)
    return response
