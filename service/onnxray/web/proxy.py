"""Behind a reverse proxy, requests are made to look as the caller sent them."""

from collections.abc import Iterable
from urllib.parse import urlsplit
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from flask import Flask
from werkzeug.middleware.proxy_fix import ProxyFix

from onnxray.settings import Settings


def register(app: Flask) -> None:
    settings: Settings = app.extensions["onnxray.registry"].settings
    application: WSGIApplication = app.wsgi_app
    if settings.public_url:
        application = _at_public_url(application, settings.public_url)
    if hops := settings.trusted_proxies:
        application = ProxyFix(application, x_for=hops, x_proto=1, x_host=1, x_prefix=1)
    app.wsgi_app = application  # type: ignore[method-assign,assignment]


def _at_public_url(application: WSGIApplication, public_url: str) -> WSGIApplication:
    url = urlsplit(public_url)
    prefix = url.path.rstrip("/")
    host = url.netloc.removesuffix(":443" if url.scheme == "https" else ":80")

    def wrapped(environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        path = environ.get("PATH_INFO", "")
        if f"{path}/".startswith(f"{prefix}/"):  # The proxy may or may not have cut it off.
            path = path.removeprefix(prefix)
        environ.update(
            {
                "wsgi.url_scheme": url.scheme,
                "HTTP_HOST": host,
                "SCRIPT_NAME": prefix,
                "PATH_INFO": path or "/",
            }
        )
        return application(environ, start_response)

    return wrapped
