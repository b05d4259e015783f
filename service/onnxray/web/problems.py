"""Every error in one shape: RFC 9457 for programs, and the same facts on a page for browsers."""

import logging
from http import HTTPStatus

from flask import Flask, Response, jsonify, make_response, render_template, request
from werkzeug.exceptions import HTTPException, MethodNotAllowed

from onnxray.db.engine import OUTAGES, describe_outage, is_disk_full
from onnxray.registry.errors import Refusal
from onnxray.report import ModelError
from onnxray.report.base import Record
from onnxray.report.document import UnreadableReport
from onnxray.storage import StorageError
from onnxray.web.context import request_id

MEDIA_TYPE = "application/problem+json"
RETRY_SECONDS = 5

_log = logging.getLogger(__name__)


class Problem(Record):
    """`code` is stable. `detail` names the cause and the remedy."""

    status: int
    title: str
    code: str
    detail: str
    request_id: str


def register(app: Flask) -> None:
    for kind in (Exception, HTTPException):
        app.register_error_handler(kind, _answer)


def wants_page() -> bool:
    return not request.path.startswith("/api/") and "text/html" in request.headers.get("Accept", "")


def _answer(error: Exception) -> Response:
    status, code, detail = _describe(error)
    problem = Problem(status, HTTPStatus(status).phrase, code, detail, request_id())
    if wants_page():
        response = make_response(render_template("error.html", problem=problem))
    else:
        response = jsonify(problem)
        response.content_type = MEDIA_TYPE
    response.status_code = status
    if status in (429, 503):
        response.headers["Retry-After"] = str(RETRY_SECONDS)
    if status == 401:
        response.headers["WWW-Authenticate"] = "Bearer"
    if isinstance(error, MethodNotAllowed):
        response.headers["Allow"] = ", ".join(sorted(error.valid_methods or ()))
    return response


def _describe(error: Exception) -> tuple[int, str, str]:
    if isinstance(error, Refusal):
        return error.status, error.code, error.detail
    if isinstance(error, ModelError):
        return 422, error.code, error.message
    if isinstance(error, UnreadableReport):
        return 409, "report_unreadable", str(error)
    if isinstance(error, HTTPException):
        return _describe_http(error)
    if isinstance(error, StorageError):
        _log.error("Storage is failing: %s", error)
        if error.full:
            return 507, "storage_full", "The service's storage is full. Nothing was stored; free some space."
        return 503, "storage_unavailable", "The service's storage is failing. Nothing was stored; try again."
    if isinstance(error, OUTAGES):
        _log.error("The database is failing: %s", describe_outage(error))
        if is_disk_full(error):
            return 507, "storage_full", "The database's disk is full. Nothing was stored; free some space."
        return 503, "database_unavailable", "The service cannot use its database. It is safe to try again."
    _log.error("The request failed", exc_info=error)
    return (
        500,
        "internal_error",
        "This is a fault in onnxray. The service's log has it under this request id.",
    )


def _describe_http(error: HTTPException) -> tuple[int, str, str]:
    status = error.code or 500
    if isinstance(error, MethodNotAllowed):
        methods = sorted(set(error.valid_methods or ()) - {"HEAD", "OPTIONS"})
        advice = " With curl -T, add -X POST." if request.method == "PUT" and "POST" in methods else ""
        return status, "method_not_allowed", f"This route takes {' or '.join(methods)}.{advice}"
    if status == 404:
        return status, "not_found", "There is nothing at this address. /docs lists the API's routes."
    return status, error.name.lower().replace(" ", "_"), error.description or error.name
