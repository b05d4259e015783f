"""The Chromium on PATH, with pages that may reach one origin and that remember what went wrong in them."""

import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

from onnxray.registry import access
from onnxray.web import csrf

PATIENCE_MS = 90_000

# The headless shell is the same engine without the browser around it, at less than half the CPU time.
_NAMES = ("chromium-headless-shell", "chromium", "chromium-browser", "google-chrome")
_QUIET = (
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-sync",
    "--disable-quic",
    "--no-first-run",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost",  # Nothing leaves the machine.
)


@contextmanager
def chromium():
    program = next(filter(None, map(shutil.which, _NAMES)), None) or pytest.skip("Chromium is not on PATH")
    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=list(_QUIET))
        try:
            yield browser
        finally:
            browser.close()


@contextmanager
def visit(browser, root, *, expected_errors=(), **options):
    """A page that must end with no console error, but for those that hold an expected text, and with no
    request outside `root`. Addresses are relative to `root`."""
    context = browser.new_context(
        base_url=f"{root}/", **{"viewport": {"width": 1366, "height": 800}, **options}
    )
    context.set_default_timeout(PATIENCE_MS)
    errors, outside = [], []

    def note_if_outside(request):
        is_sent = request.failure != "csp" and not request.url.startswith(("blob:", "data:"))
        if is_sent and not request.url.startswith(f"{root}/"):
            outside.append(request.url)

    # Only watched, since intercepting requests would turn off the browser's cache.
    context.on("requestfinished", note_if_outside)
    context.on("requestfailed", note_if_outside)
    context.on("console", lambda message: message.type == "error" and errors.append(message.text))
    context.on("weberror", lambda error: errors.append(str(error.error)))
    try:
        yield context.new_page()
    finally:
        context.close()
    assert outside == []
    assert [error for error in errors if not any(text in error for text in expected_errors)] == []


@contextmanager
def signed_in(browser, stack, scope="admin", models=None, **options):
    """A `visit` to the stack, signed in with a new token of this scope and pattern of models."""
    session = access.start_session(stack.registry, stack.token(scope, models))
    with visit(browser, stack.url, **options) as page:
        page.context.add_cookies(
            [{"name": csrf.COOKIE, "value": session, "url": stack.url, "httpOnly": True}]
        )
        yield page
