"""Signing in to the dashboard with a token, and out again."""

import re
import secrets
from datetime import timedelta

from flask import Blueprint, Flask, g, make_response, redirect, render_template, request, url_for
from werkzeug import Response

from onnxray.registry import access
from onnxray.web import csrf
from onnxray.web.context import current_registry
from onnxray.web.guard import needs_no_token, public

blueprint = Blueprint("sessions", __name__)


def register(app: Flask) -> None:
    app.register_blueprint(blueprint)
    app.add_template_global(csrf.csrf_token)
    app.add_template_global(signed_in_as)


def signed_in_as() -> str | None:
    """The token's name. None under open access, and on a public page."""
    return getattr(g.get("access"), "name", None)


@blueprint.route("/sign-in", methods=["GET", "POST"])
@public
def sign_in() -> Response:
    if needs_no_token():
        return _go_on()
    if request.method != "POST":
        return _form()
    if not csrf.is_from_our_page():
        return _form("This form was out of date. Enter the token again.", 403)
    secret = access.start_session(current_registry(), _given_token())
    if secret is None:
        return _form("This token is unknown or revoked, or is a runner's.", 401)
    _end_session()
    return _with_cookie(_go_on(), secret)


@blueprint.route("/sign-out", methods=["GET", "POST"])
@public
def sign_out() -> Response:
    """Public, so that it also works once the sign-in has ended by itself."""
    if request.method != "POST":
        return redirect(url_for("dashboard.home"), 303)
    csrf.check()
    _end_session()
    response = redirect(url_for("sessions.sign_in"), 303)
    response.delete_cookie(csrf.COOKIE, path=request.script_root or "/")
    return response


def _given_token() -> str:
    request.max_content_length = csrf.LONGEST_FORM
    return request.form.get("token", "").strip()


def _end_session() -> None:
    if secret := request.cookies.get(csrf.COOKIE):
        access.end_session(current_registry(), secret)


def _form(error: str | None = None, status: int = 200) -> Response:
    # Until sign-in, the cookie is a random value that serves only to tie the form to this browser.
    if csrf.COOKIE not in request.cookies:
        g.new_cookie = secrets.token_urlsafe(32)
    response = make_response(render_template("sign_in.html", error=error), status)
    return _with_cookie(response, g.new_cookie) if "new_cookie" in g else response


def _go_on() -> Response:
    """Only to a path of this service."""
    path = request.args.get("next", "")
    return redirect(
        request.script_root + (path if re.fullmatch(r"/(?!/)[^\\\x00-\x1f]*", path) else "/"), 303
    )


def _with_cookie(response: Response, value: str) -> Response:
    response.set_cookie(
        csrf.COOKIE,
        value,
        max_age=timedelta(days=current_registry().settings.session_days),
        path=request.script_root or "/",
        secure=request.is_secure,
        httponly=True,
        samesite="Lax",
    )
    return response
