"""Gives each request an id, and a line in the log. Neither headers nor the query are logged."""

import logging
import re
import time
import uuid

from flask import Flask, Response, g, request

from onnxray import logs
from onnxray.web.sessions import signed_in_as

HEADER = "X-Request-Id"

_log = logging.getLogger(__name__)


def register(app: Flask) -> None:
    app.before_request(_begin)
    app.after_request(_end)


def seconds_so_far() -> float:
    return float(time.monotonic() - g.started)


def _begin() -> None:
    given = request.headers.get(HEADER, "")
    g.request_id = given if re.fullmatch(r"[A-Za-z0-9._-]{1,64}", given) else uuid.uuid4().hex[:16]
    g.started = time.monotonic()
    logs.context.set({"request_id": g.request_id})


def _end(response: Response) -> Response:
    response.headers[HEADER] = g.request_id
    routine = request.blueprint in ("health", "metrics") and response.status_code == 200
    details = logs.fields(
        status=response.status_code,
        seconds=round(seconds_so_far(), 3),
        client=request.remote_addr,
        token_name=signed_in_as(),
    )
    _log.log(logging.DEBUG if routine else logging.INFO, "%s %s", request.method, request.path, extra=details)
    return response
