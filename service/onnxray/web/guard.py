"""Decides, before any view runs, who is asking and whether they may. A route is closed unless it says not."""

import ipaddress
from collections.abc import Callable
from typing import Any, TypeVar
from urllib.parse import urlsplit

from flask import Flask, current_app, g, redirect, request, url_for
from werkzeug import Response

from onnxray.registry import Access
from onnxray.registry.access import Scope, session_access, token_access
from onnxray.registry.errors import NotAllowed, NotFound, Unauthorized
from onnxray.web import csrf, own_user, proxy
from onnxray.web.context import current_registry
from onnxray.web.problems import wants_page

View = TypeVar("View", bound=Callable[..., Any])

_SAFE_METHODS = ("GET", "HEAD", "OPTIONS")
_HEALTH = ("health.healthz", "health.readyz")


def needs(scope: Scope | None) -> Callable[[View], View]:
    """Without this, a view needs the read scope for GET, and the write scope for anything else."""

    def mark(view: View) -> View:
        view.__dict__["required_scope"] = scope
        return view

    return mark


def public(view: View) -> View:
    """The view needs no token, and has no access to any model."""
    return needs(None)(view)


def register(app: Flask) -> None:
    app.before_request(_guard)


def _guard() -> Response | None:
    if request.endpoint not in _HEALTH:  # A probe calls the machine by whatever address it has.
        _check_host()
    if request.method not in _SAFE_METHODS or request.path.startswith("/api/"):
        _check_origin()
    scope = _required_scope()
    return None if scope is None else admit(scope)


def admit(scope: Scope) -> Response | None:
    """Sets the request's access, or returns a browser's way to sign in, or raises a Refusal."""
    access = _identify()
    if access is None and wants_page():
        back = request.full_path.removesuffix("?") if request.method in _SAFE_METHODS else None
        return redirect(url_for("sessions.sign_in", next=back))
    if access is None and (csrf.HEADER in request.headers or csrf.COOKIE in request.cookies):
        raise Unauthorized(
            "token_required", "Your sign-in has ended. Sign in again in another tab, then try again here."
        )
    if access is None:
        advice = "Send a token as `Authorization: Bearer TOKEN`. `onnxray token create` makes one."
        if current_registry().settings.auth == "own-user":
            advice += " Only the user who started the service needs none, and not through a proxy."
        raise Unauthorized("token_required", advice)
    g.access = access
    access.require(scope)
    if "\x00" in request.path:
        raise NotFound("not_found", "No name holds a NUL character.")
    return None


def _required_scope() -> Scope | None:
    if request.endpoint is None:
        return "read"  # So that a known caller gets its 404 or 405.
    if request.endpoint.rpartition(".")[2] == "static":
        return None  # The sign-in page needs its style sheet.
    usual: Scope = "read" if request.method in _SAFE_METHODS else "write"
    scope: Scope | None = getattr(current_app.view_functions[request.endpoint], "required_scope", usual)
    return scope


def needs_no_token() -> bool:
    auth = current_registry().settings.auth
    return auth == "open" or (auth == "own-user" and own_user.is_calling())


def _identify() -> Access | None:
    registry = current_registry()
    if needs_no_token():
        return Access()
    kind, _, secret = request.headers.get("Authorization", "").partition(" ")
    if kind.lower() == "bearer":
        if access := token_access(registry, secret.strip()):
            return access
        raise Unauthorized(
            "invalid_token", "This token is unknown or revoked. Check that it was copied whole."
        )
    cookie = request.cookies.get(csrf.COOKIE)
    access = session_access(registry, cookie) if cookie else None
    if access is not None and request.method not in _SAFE_METHODS:
        csrf.check()
    return access


def _check_host() -> None:
    """Stops a page on the web from pointing its own name at this machine and reading the answers."""
    settings = current_registry().settings
    allowed = settings.allowed_hosts
    if allowed and not _is_among(request.host, allowed):
        raise NotAllowed(
            "host_not_allowed",
            f"This service answers only as {', '.join(allowed)}. ONNXRAY_ALLOWED_HOSTS sets the names.",
        )
    if settings.auth == "tokens":
        return
    names = ("localhost", *allowed, urlsplit(settings.public_url or "").hostname or "localhost")
    # Such a page can forge a forwarded host, but not the Host header.
    if not (_is_among(proxy.sent_host(), names) or _is_address(proxy.sent_host())):
        raise NotAllowed(
            "host_not_allowed",
            f"This service needs no token, so it answers only as {', '.join(dict.fromkeys(names))} or an IP address. "
            "Add other names to ONNXRAY_ALLOWED_HOSTS, or behind a proxy set ONNXRAY_PUBLIC_URL.",
        )


def _without_port(host: str) -> str:
    return host if host.endswith("]") else host.rsplit(":", 1)[0]


def _is_among(host: str, names: tuple[str, ...]) -> bool:
    return host.lower() in names or _without_port(host).lower() in names


def _is_address(host: str) -> bool:
    try:
        ipaddress.ip_address(_without_port(host).strip("[]"))
    except ValueError:
        return False
    return True


def _check_origin() -> None:
    """A browser names the page that makes a request; other clients name none."""
    origin = request.headers.get("Origin")
    try:
        own = origin is None or urlsplit(origin).netloc.lower() == request.host.lower()
    except ValueError:
        own = False
    if not own:
        raise NotAllowed(
            "origin_not_allowed",
            "A page of another site may not call this service. Behind a proxy, set ONNXRAY_PUBLIC_URL.",
        )
