"""The browser's cookie, and the token that proves that a request comes from one of our pages.

The token is a digest of the cookie, which scripts and other sites cannot read. So the service needs no key.
A page that was opened before the last sign-in holds an old token. The browser's Origin header then serves as proof.
"""

import hashlib
import hmac

from flask import g, request

from onnxray.registry.errors import NotAllowed

COOKIE = "onnxray_session"
HEADER = "X-CSRF-Token"
FIELD = "csrf_token"
LONGEST_FORM = 1 << 20


def csrf_token() -> str:
    """For a form's `csrf_token` field or the X-CSRF-Token header. Empty where the browser has no cookie."""
    cookie = g.get("new_cookie") or request.cookies.get(COOKIE)
    return hashlib.sha256(f"csrf:{cookie}".encode()).hexdigest() if cookie else ""


def check() -> None:
    if not is_from_our_page():
        raise NotAllowed(
            "csrf_failed", "This request did not come from a current page. Reload and try again."
        )


def is_from_our_page() -> bool:
    if request.headers.get("Origin", "").lower() == f"{request.scheme}://{request.host}".lower():
        return True
    given = request.headers.get(HEADER)
    if given is None and not request.path.startswith("/api/"):  # Reading a form would eat an upload.
        request.max_content_length = LONGEST_FORM
        given = request.form.get(FIELD)
    return bool(given and hmac.compare_digest(given.encode(), csrf_token().encode()))
