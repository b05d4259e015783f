"""The Content-Security-Policy that keeps every page, and the libraries in it, to this origin."""

from flask import Flask, Response, request

_RULES = {
    "default-src": "'none'",
    "script-src": "'self'",
    "style-src": "'self'",
    "style-src-attr": "'unsafe-inline'",  # The sizes of bars and tiles.
    "img-src": "'self' data:",
    "connect-src": "'self'",
    "worker-src": "'self'",
    "frame-src": "'self'",
    "form-action": "'self'",
    "base-uri": "'none'",
    "frame-ancestors": "'none'",
}
# Netron's page has its styles inline, exports pictures through blobs, and stands in a frame of ours.
_NETRON_RULES = _RULES | {
    "style-src": "'self' 'unsafe-inline'",
    "img-src": "'self' data: blob:",
    "frame-ancestors": "'self'",
}


def register(app: Flask) -> None:
    app.after_request(_add_policy)


def _add_policy(response: Response) -> Response:
    # A worker obeys the policy of its own script.
    if response.mimetype in ("text/html", "text/javascript"):
        rules = _NETRON_RULES if request.endpoint == "dashboard.libraries.netron_viewer" else _RULES
        response.headers["Content-Security-Policy"] = "; ".join(map(" ".join, rules.items()))
    return response
