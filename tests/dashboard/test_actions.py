"""Accepting, aliases, samples, runs and deletion, as a person does them. The API says what came of each."""

import re

import pytest
from playwright.sync_api import expect

from tests.dashboard.acting import REFUSALS, confirm, npz, open_dialog, refusal
from tests.dashboard.conftest import one_database
from tests.dashboard.samples import POLICY, classifier
from tests.support.browser import signed_in
from tests.support.stack import ok, unique

GROWTH, BREAKING = "limits.file_bytes.max_increase", "forbid.breaking_change"


@pytest.fixture(scope="module")
def writer(browser, stack):
    with signed_in(browser, stack, "write", expected_errors=REFUSALS) as page:
        yield page


@pytest.fixture(scope="module")
def name(stack):
    """A model whose second version fails two rules."""
    name = unique()
    stack.upload(name, classifier())
    stack.upload(name, classifier(hidden=128, output="scores"))
    ok(stack.request("POST", f"/models/{name}/versions/2/check?record=true", data=POLICY), 200)
    return name


def test_a_failed_build_is_accepted_rule_by_rule(writer, stack, name):
    writer.goto(f"models/{name}/versions/2")
    expect(writer.locator("#changes")).to_be_visible()
    dialog = open_dialog(writer, "Accept…")
    dialog.get_by_label("Reason").fill("A wider body")
    for rule in (GROWTH, BREAKING):
        dialog.get_by_label(rule).uncheck()
    expect(refusal(dialog, "Accept")).to_have_text("Choose at least one rule.")
    dialog.get_by_label(GROWTH).check()
    expect(dialog.get_by_text("then passes")).to_be_hidden()
    expect(dialog.get_by_text("still fails")).to_be_visible()
    confirm(dialog, "Accept")
    expect(writer.locator("#gate")).to_contain_text(re.compile("Failed.*: A wider body", re.DOTALL))

    dialog = open_dialog(writer, "Accept…")
    expect(dialog.get_by_text("then passes")).to_be_visible()
    dialog.get_by_label("Reason").fill("Renamed on purpose")
    dialog.get_by_label("This version alone").check()
    confirm(dialog, "Accept")
    expect(writer.locator("#gate h2")).to_contain_text("Passed")
    expect(writer.get_by_role("button", name="Accept…")).to_have_count(0)
    accepted = stack.items(f"/models/{name}/versions/2/acceptances")
    assert {each["reason"]: (each["rules"], each["lasting"]) for each in accepted} == {
        "A wider body": ([GROWTH], True),
        "Renamed on purpose": ([BREAKING], False),
    }


def test_an_alias_is_set_moved_and_removed(writer, stack, name):
    def aliases():
        return stack.get(f"/models/{name}")["aliases"]

    writer.goto(f"models/{name}/versions/1")
    dialog = open_dialog(writer, "Set an alias…")
    dialog.get_by_label("Alias").fill("2")
    expect(refusal(dialog, "Set the alias")).to_contain_text("2 is a version label")
    expect(dialog.get_by_label("Alias")).to_have_value("2")
    dialog.get_by_label("Alias").fill("live+eu")
    confirm(dialog, "Set the alias")
    assert aliases() == {"live+eu": "1"}

    writer.goto(f"models/{name}")
    card = writer.locator("#aliases")
    dialog = open_dialog(card, "Add an alias…")
    dialog.get_by_label("Alias").fill("live+eu")
    expect(dialog.get_by_text("This moves live+eu away from version 1")).to_be_visible()
    dialog.get_by_role("button", name="Cancel").click()
    confirm(open_dialog(card, "Move…"), "Move")
    assert aliases() == {"live+eu": "2"}
    confirm(open_dialog(card, "Remove…"), "Remove")
    assert aliases() == {}


def test_a_policy_is_removed_only_as_it_was_shown(writer, stack, name):
    path = f"/models/{name}/policy"
    ok(stack.request("PUT", path, data=POLICY), 200)
    writer.goto(f"models/{name}")
    ok(stack.request("PUT", path, data="forbid: [dead_node]"), 200)
    expect(refusal(open_dialog(writer, "Remove the policy…"), "Remove")).not_to_be_empty()
    assert stack.get(f"/models/{name}")["has_policy"]
    writer.reload()
    confirm(open_dialog(writer, "Remove the policy…"), "Remove")
    expect(writer.locator("#policy")).to_contain_text("None is stored")
    assert not stack.get(f"/models/{name}")["has_policy"]


def test_samples_are_stored_listed_and_deleted(writer, stack, name):
    def choose(content):
        dialog = open_dialog(card, "Add samples…")
        dialog.get_by_label("File").set_input_files({"name": "s.npz", "mimeType": "", "buffer": content})
        return dialog

    writer.goto(f"models/{name}")
    card = writer.locator("#samples")
    dialog = choose(npz(x=(2, 31)))
    expect(refusal(dialog, "Store")).to_contain_text("do not fit")
    dialog.get_by_label("for a version with other inputs").check()
    confirm(dialog, "Store")
    dialog = choose(fitting := npz(x=(2, 32)))
    expect(dialog.get_by_text("This replaces the 1 case of default")).to_be_visible()
    confirm(dialog, "Store")
    with writer.expect_download() as download:
        card.get_by_role("link", name="default").click()
    assert download.value.path().read_bytes() == fitting
    assert download.value.suggested_filename == f"{name}-default.npz"
    confirm(open_dialog(card, "Delete…"), "Delete")
    assert stack.items(f"/models/{name}/samples") == []


def test_a_run_starts_with_what_was_chosen(writer, stack, name):
    def started(dialog):
        confirm(dialog, "Start")
        return stack.get(f"/models/{name}/versions/1/runs/{writer.url.rpartition('/runs/')[2]}", wait=120)

    ok(stack.request("PUT", f"/models/{name}/samples/default", data=npz(x=(3, 32))), 201)
    ok(stack.request("PUT", f"/models/{name}/policy", data="scenarios: {busy: {dims: {batch: 7}}}"), 200)
    writer.goto(f"models/{name}/versions/1/runs")
    dialog = open_dialog(writer, "Start a run…")
    expect(dialog.get_by_label("batch")).to_be_hidden()  # The default samples have sizes of their own.
    dialog.get_by_label("Inputs").select_option(label="Generated inputs")
    dialog.get_by_label("batch").fill("5")
    dialog.get_by_label("Compare with").fill("9")
    expect(refusal(dialog, "Start")).to_contain_text(f"{name} has no version '9'")
    dialog.get_by_label("Compare with").fill("1")
    run = started(dialog)
    assert (run["outcome"], run["samples"], run["dims"]) == ("ran", None, {"batch": 5})
    assert run["against"]["same_files"]

    writer.goto(f"models/{name}/versions/1/runs")
    dialog = open_dialog(writer, "Start a run…")
    dialog.get_by_label("Inputs").select_option(label="Generated inputs")
    dialog.get_by_label("batch").fill("5")  # It then stops counting.
    dialog.get_by_label("Inputs").select_option(label="Scenario busy")
    run = started(dialog)
    assert (run["scenario"], run["samples"], run["dims"]) == ("busy", None, {"batch": 7})


@one_database
def test_a_form_is_sent_once_and_outlives_an_outage(browser, stack, name):
    with signed_in(browser, stack, "write", expected_errors=["ERR_FAILED"]) as page:
        held = []
        page.route("**/aliases/*", lambda route: held.append(route))
        page.goto(f"models/{name}/versions/1")
        dialog = open_dialog(page, "Set an alias…")
        dialog.get_by_label("Alias").fill("once")
        with page.expect_request("**/aliases/once"):
            dialog.get_by_role("button", name="Set the alias").dblclick()
        dialog.locator("form").evaluate("form => form.requestSubmit()")
        expect(dialog.get_by_role("button", name="Cancel")).to_be_disabled()
        (request,) = held
        request.abort()
        expect(dialog.get_by_role("alert")).to_have_text("The service could not be reached.")
        page.unroute("**/aliases/*")
        confirm(dialog, "Set the alias")
    assert stack.get(f"/models/{name}")["aliases"] == {"once": "1"}


@one_database
def test_a_part_that_loads_later_leaves_a_typed_reason_alone(page, gated):
    held = []
    page.route("**/changes*", lambda route: held.append(route))
    with page.expect_request("**/changes*"):
        page.goto("models/gated/versions/2")
    dialog = open_dialog(page, "Accept…")
    dialog.get_by_label("Reason").fill("Half a thought")
    with page.expect_request_finished():
        held[0].continue_()
    dialog.get_by_label("This version alone").check()
    expect(dialog.get_by_label("Reason")).to_have_value("Half a thought")
    dialog.get_by_role("button", name="Cancel").click()
    expect(page.locator("#changes")).to_be_visible()


def test_versions_and_their_model_are_deleted(browser, stack):
    name = unique("v1.0")
    stack.upload(name, classifier())
    assert stack.upload(name, classifier()[:5000])["summary"] is None
    ok(stack.request("PUT", f"/models/{name}/aliases/live", json={"version": "1"}), 200)
    with signed_in(browser, stack, expected_errors=REFUSALS) as page:
        page.goto(f"models/{name}/versions/2")
        confirm(open_dialog(page, "Delete…"), "Delete")
        expect(page).to_have_url(f"{stack.url}/models/{name}")
        page.goto(f"models/{name}/versions/1")
        expect(refusal(open_dialog(page, "Delete…"), "Delete")).to_contain_text("is live")
        assert [each["version"] for each in stack.items(f"/models/{name}/versions")] == ["1"]

        page.goto(f"models/{name}")
        dialog = open_dialog(page, "Delete the model…")
        expect(dialog).to_contain_text("This deletes 1 version,")
        dialog.get_by_label("Type its name").fill(name.replace(".", "x"))
        dialog.get_by_role("button", name="Delete").click()
        expect(dialog.locator("input:invalid")).to_be_focused()
        dialog.get_by_label("Type its name").fill(name)
        confirm(dialog, "Delete")
        expect(page).to_have_url(f"{stack.url}/")
    assert stack.request("GET", f"/models/{name}").status_code == 404
