"""Style sheets, scripts and libraries, and the policy that lets a page load no others.

Our own have addresses that change with their content, so that a browser fetches each once.
"""

import hashlib
import re
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from flask import abort, render_template, request, send_from_directory, url_for
from werkzeug import Response

from onnxray.registry.reports.stored import StoredReport
from onnxray.web.api.routes import VERSION
from onnxray.web.context import current_catalog
from onnxray.web.dashboard.common import pages, render_tab, tab
from onnxray.web.guard import public

_FOLDER = Path(__file__).with_name("static")
_YEAR_SECONDS = 365 * 24 * 3600


@pages.app_template_global()
def asset_url(filename: str) -> str:
    return url_for("dashboard.asset", stamp=_stamp(), filename=filename)


# The stamp is part of the path, since a script imports others by relative addresses.
@pages.get("/assets-<stamp>/<path:filename>")
@public
def asset(stamp: str, filename: str) -> Response:
    """A page from before an upgrade has another stamp. It gets today's file, which is not to be kept."""
    return send_from_directory(_FOLDER, filename, max_age=_YEAR_SECONDS if stamp == _stamp() else None)


@cache
def _stamp() -> str:
    digest = hashlib.sha256()
    for path in sorted(_FOLDER.rglob("*.*")):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:12]


# Netron and Swagger UI, served from the packages that ship them.


# Not their own pages: Netron's would start its telemetry.
_SERVED = (".js", ".json", ".css")
# What Netron's page loads, and a script address that the Content-Security-Policy would refuse.
_NETRON_LOADS = re.compile(r'<link [^>]*>|<script [^>]*></script>| href="javascript:[^"]*"')


def _package_folder(name: str) -> Path:
    """Without importing it."""
    spec = find_spec(name)
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError(f"The dashboard needs the package {name}.")
    return Path(spec.origin).parent


_FOLDERS = {"netron": _package_folder("netron"), "swagger-ui": _package_folder("flask_swagger_ui") / "dist"}


@pages.get("/libraries/<any(netron, 'swagger-ui'):library>/<name>")
@public
def library_file(library: str, name: str) -> Response:
    if not name.endswith(_SERVED):
        abort(404)
    return send_from_directory(_FOLDERS[library], name)


@pages.get("/docs")
def api_reference() -> str:
    return render_template("docs.html")


@tab("/netron")
def netron(stored: StoredReport) -> str:
    return render_tab("netron", stored)


@pages.get(f"{VERSION}/netron/viewer")
def netron_viewer(model: str, ref: str) -> str:
    """Netron's own page, started by our script in place of its own."""
    version = current_catalog().report(model, ref).version
    page = _NETRON_LOADS.sub("", (_FOLDERS["netron"] / "index.html").read_text(encoding="utf-8"))
    return page.replace(
        "</title>", "</title>" + render_template("parts/netron_head.html", version=version), 1
    )


# The Content-Security-Policy that keeps every page, and the libraries in it, to this origin.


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


@pages.after_app_request
def _add_policy(response: Response) -> Response:
    # A worker obeys the policy of its own script.
    if response.mimetype in ("text/html", "text/javascript"):
        rules = _NETRON_RULES if request.endpoint == "dashboard.netron_viewer" else _RULES
        response.headers["Content-Security-Policy"] = "; ".join(map(" ".join, rules.items()))
    return response
