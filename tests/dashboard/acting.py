"""What the tests of actions share."""

import io
import re

import numpy as np

REFUSALS = ("status of 4",)  # The browser logs each refusal of the API as an error.


def open_dialog(within, label):
    """Clicks the button, and returns its dialog."""
    within.get_by_role("button", name=label, exact=True).click()
    return getattr(within, "page", within).get_by_role("dialog")


def confirm(form, label):
    """Submits the form, and waits for the page that follows."""
    with form.page.expect_navigation():
        form.get_by_role("button", name=label, exact=True).click()


def refusal(form, label):
    """Submits the form, and returns where it says what is wrong."""
    form.get_by_role("button", name=label, exact=True).click()
    return form.get_by_role("alert")


def come_back_to(page):
    """As on returning to its tab, which spares the wait until the page looks for changes by itself."""
    page.wait_for_function("() => document.onvisibilitychange")
    page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")


def failed_builds_link(stack, *arguments):
    """Pushes a version that fails its gate, and returns the one address that the build's log shows."""
    pushed = stack.run("push", *arguments, ONNXRAY_URL=stack.url, ONNXRAY_TOKEN=stack.token("write"))
    assert pushed.returncode == 1, pushed.stderr
    [link] = set(re.findall(rf"{re.escape(stack.url)}/models/[^\s)]+", pushed.stdout + pushed.stderr))
    return link


def npz(**shapes):
    content = io.BytesIO()
    np.savez(content, **{name: np.ones(shape, np.float32) for name, shape in shapes.items()})
    return content.getvalue()


def fits_its_window(page):
    """Neither the page nor an open dialog scrolls sideways."""
    return page.evaluate(
        "[document.documentElement, ...document.querySelectorAll('dialog[open], .top nav')]"
        ".every((each) => each.scrollWidth <= each.clientWidth)"
    )
