"""An open page follows the service, and keeps what a person has done to it."""

import re

from playwright.sync_api import expect

from tests.dashboard.acting import REFUSALS, come_back_to, open_dialog, refusal
from tests.dashboard.conftest import one_database
from tests.dashboard.samples import POLICY
from tests.service.samples import dense
from tests.service.test_sharing import held
from tests.support.browser import signed_in
from tests.support.stack import ok, unique

pytestmark = one_database


def test_a_model_page_follows_its_versions_and_keeps_what_was_done_to_it(browser, stack):
    name = unique()
    stack.upload(name, dense())
    ok(stack.request("PUT", f"/models/{name}/policy", data=POLICY), 200)
    with signed_in(browser, stack, expected_errors=REFUSALS, viewport={"width": 900, "height": 400}) as page:
        rows, compare = (
            page.locator("#versions tbody tr"),
            page.get_by_role("button", name="Compare selected"),
        )
        points = page.locator(".charts > *").first.locator("circle")
        with stack.holding():
            ok(stack.send(name, dense(8, note="fault:hold")), 202)
            stack.held_child()
            page.goto(f"models/{name}")
            expect(compare).to_have_count(0)
            expect(points).to_have_count(1)
            page.get_by_text("Edit the policy").click()
            editor = page.get_by_label("Policy, in YAML")
            editor.fill("forbid: [dead_node]")
            top = editor.bounding_box()["y"]
        expect(compare).to_be_visible()
        expect(points).to_have_count(2)
        expect(editor).to_be_focused()
        expect(editor).to_have_value("forbid: [dead_node]")
        assert abs(editor.bounding_box()["y"] - top) < 2

        # Nothing is pending now, and others change things.
        page.get_by_label("2 as the base").check()
        ok(stack.request("PUT", f"/models/{name}/policy", data="forbid: [custom_operator]"), 200)
        stack.upload(name, dense(16))
        stack.upload(name, dense(32))
        come_back_to(page)
        expect(rows.locator("a.strong")).to_have_text(["4", "3", "2", "1"])
        expect(page.get_by_label("2 as the base")).to_be_checked()
        expect(refusal(page.locator("#policy"), "Save")).to_contain_text("changed")


def test_an_open_dialog_outlasts_its_version(browser, stack):
    name = unique()
    stack.upload(name, dense())
    with signed_in(browser, stack, expected_errors=REFUSALS) as page:
        page.goto(f"models/{name}/versions/1")
        dialog = open_dialog(page, "Set an alias…")
        dialog.get_by_label("Alias").fill("half typed")
        ok(stack.request("DELETE", f"/models/{name}"), 204)
        with page.expect_response(page.url):
            come_back_to(page)
        expect(dialog.get_by_label("Alias")).to_have_value("half typed")
        page.keyboard.press("Escape")
        come_back_to(page)
        expect(page.get_by_role("main")).to_contain_text("There is no model")


def test_the_list_of_fixes_shows_one_end(page, stack):
    name = unique()
    stack.upload(name, dense())
    with held(stack, "fixes"):
        ok(stack.request("POST", f"/models/{name}/versions/1/fixes", json={}), 202)
        page.goto(f"models/{name}/versions/1/fixes")
        expect(page.locator("#fixes .badge")).to_have_text(re.compile("queued|running"))
    expect(page.locator("#fixes .badge").first).to_have_text(re.compile(r"^\W*fixed"))
