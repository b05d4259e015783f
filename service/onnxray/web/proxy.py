"""Behind a reverse proxy, requests are made to look as the caller sent them."""

from collections.abc import Iterable
from urllib.parse import urlsplit
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from flask import Flask, request
from werkzeug.middleware.proxy_fix import ProxyFix

from onnxray.settings import Settings

_SENT_HOST = "onnxray.sent_host"


def sent_host() -> str:
    """Returns the Host header as it arrived, before the public address or a forwarded one took its place."""
    return str(request.environ[_SENT_HOST])


def register(app: Flask) -> None:
    settings: Settings = app.extensions["onnxray.registry"].settings
    application: WSGIApplication = _without_prefix(app.wsgi_app)
    if settings.public_url:
        application = _at_public_url(application, settings.public_url)
    if hops := settings.trusted_proxies:
        application = ProxyFix(application, x_for=hops, x_proto=1, x_host=1, x_prefix=1)

    def noting_host(environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        environ[_SENT_HOST] = environ.get("HTTP_HOST", environ["SERVER_NAME"])
        return application(environ, start_response)

    app.wsgi_app = noting_host  # type: ignore[method-assign]


def _at_public_url(application: WSGIApplication, public_url: str) -> WSGIApplication:
    url = urlsplit(public_url)
    prefix = url.path.rstrip("/")
    host = url.netloc.removesuffix(":443" if url.scheme == "https" else ":80")

    def wrapped(environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        environ.update({"wsgi.url_scheme": url.scheme, "HTTP_HOST": host, "SCRIPT_NAME": prefix})
        return application(environ, start_response)

    return wrapped


def _without_prefix(application: WSGIApplication) -> WSGIApplication:
    """Cuts the public address's prefix off the path, unless the proxy has."""

    def wrapped(environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        prefix, path = environ.get("SCRIPT_NAME", ""), environ.get("PATH_INFO", "")
        if f"{path}/".startswith(f"{prefix}/"):
            environ["PATH_INFO"] = path.removeprefix(prefix) or "/"
        return application(environ, start_response)

    return wrapped
