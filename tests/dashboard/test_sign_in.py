"""Sign-ins that end, and tabs that outlive them."""

import pytest
from playwright.sync_api import expect

from onnxray.registry import access
from tests.dashboard.samples import classifier
from tests.dashboard.steps import choose, sign_in, submit_upload
from tests.support.browser import visit
from tests.support.stack import unique


@pytest.fixture
def tabs(browser, stack, gated):
    """Two tabs of one browser, each at the sign-in form."""
    with visit(browser, stack.url, expected_errors=["401"]) as first:
        second = first.context.new_page()
        for tab in (first, second):
            tab.goto("./?q=gated")
        yield first, second


def enter(tab, token):
    sign_in(tab, token)
    expect(tab.get_by_role("heading", level=1)).to_have_text("Models")
    tab.wait_for_load_state()


def leave(tab):
    tab.get_by_role("button", name="Sign out").click()
    expect(tab.get_by_role("heading", level=1)).to_have_text("Sign in")


def test_after_a_token_is_revoked_one_signs_out_and_in_again(tabs, stack):
    tab, name = tabs[0], unique("token")
    enter(tab, access.create_token(stack.registry, name, "read"))
    access.revoke_token(stack.registry, name)
    leave(tab)
    enter(tab, stack.token("read"))


def test_either_of_two_tabs_signs_in_and_out(tabs, stack):
    first, second = tabs
    sessions = []
    for tab in tabs:
        enter(tab, stack.token("read"))
        sessions.append(tab.context.cookies()[0]["value"])
    leave(first)  # Its page is of the session before.
    assert [access.session_access(stack.registry, session) for session in sessions] == [None, None]
    leave(second)  # And by now there is no session at all.


def test_an_upload_outlasts_the_end_of_its_sign_in(tabs, stack):
    first, second = tabs
    name, model = unique("token"), unique()
    enter(first, access.create_token(stack.registry, name, "write"))
    choose(first, {f"{model}.onnx": classifier()})
    access.revoke_token(stack.registry, name)
    submit_upload(first)
    expect(first.get_by_role("alert")).to_have_text(
        "Your sign-in has ended. Sign in again in another tab, then try again here."
    )
    enter(second, stack.token("write"))
    submit_upload(first)
    expect(first).to_have_url(f"{stack.url}/models/{model}/versions/1")


@pytest.mark.parametrize("origin", [None, "null", "http://127.0.0.1:1"])
def test_only_our_own_pages_sign_out(stack, origin):
    session = access.start_session(stack.registry, stack.token("read"))
    headers = {"Authorization": None, "Origin": origin, "Cookie": f"onnxray_session={session}"}
    answer = stack.request("POST", f"{stack.url}/sign-out", headers=headers)
    assert (answer.status_code, answer.headers.get("Set-Cookie")) == (403, None)
    assert access.session_access(stack.registry, session) is not None
