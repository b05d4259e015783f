"""A bundle's pages. `pair(words)` has 32 + 4 * words parameters."""

from playwright.sync_api import expect

from tests.bundles.parts import pair
from tests.dashboard.acting import confirm, open_dialog
from tests.service.test_bundles import release
from tests.support.stack import ok, unique

RULE = "decoder:limits.parameter_count.max_increase"


def assert_the_failure_shows_on_the_part(page, name):
    """Starts and ends on the page of version 2."""
    for part, standing in (("decoder", "gate failed"), ("encoder", "gate passed")):
        expect(page.locator("#parts tr", has_text=part)).to_contain_text(standing)
    page.goto(f"./?q={name}")
    for table in ("#models", "#recent"):
        expect(page.locator(f"{table} tr", has_text="decoder").first).to_contain_text("failed")
    page.locator("#models").get_by_role("link", name="failed").click()
    expect(page.locator("#gate h2")).to_contain_text("Failed against baseline 1")
    expect(page.locator("#gate")).to_contain_text("Parameters: up 8 (20%)")
    expect(page.get_by_role("button", name="Accept…")).to_have_count(0)  # That is done for the whole.
    page.locator("#gate").get_by_role("link", name=f"{name}@2").click()


def test_a_bundle_from_its_policy_to_its_deletion(page, stack):
    name = unique()
    path = f"/bundles/{name}"
    release(stack, name, pair(10), branch="main", run=False)
    release(stack, name, pair(12), branch="wider", run=False)
    page.goto("./")
    page.get_by_role("link", name="Bundles").click()
    page.get_by_role("link", name=name).click()
    page.get_by_text("Add a policy").click()
    confirm(page.locator("#policy"), "Save")  # The one that is offered is valid.
    page.get_by_text("Edit the policy").click()
    page.get_by_label("Policy, in YAML").fill(
        "baseline: previous\nlimits: {parameter_count: {max_increase: 5%}}"
    )
    confirm(page.locator("#policy"), "Save")
    assert not ok(stack.request("POST", f"{path}/versions/2/verdict"), 200)["passed"]

    page.get_by_label("Only this branch").fill("wider ")
    page.keyboard.press("Enter")
    expect(page.locator("#versions tbody tr")).to_have_count(1)
    expect(page.locator("#versions")).to_contain_text("gate failed")
    page.locator("#versions").get_by_role("link", name="2", exact=True).click()
    expect(page.locator("#gate")).to_contain_text("decoder: Parameters: up 8 (20%)")
    expect(page.locator("#parts tr", has_text="decoder").locator("td").nth(3)).to_have_text("48")
    assert_the_failure_shows_on_the_part(page, name)
    dialog = open_dialog(page, "Accept…")
    dialog.get_by_label("Reason").fill("More words")
    confirm(dialog, "Accept")
    expect(page.locator("#gate h2")).to_contain_text("Passed")
    assert [(each["rules"], each["lasting"]) for each in stack.items(f"{path}/versions/2/acceptances")] == [
        ([RULE], True)
    ]
    dialog = open_dialog(page, "Set an alias…")
    dialog.get_by_label("Alias").fill("production")
    confirm(dialog, "Set the alias")
    assert stack.get(path)["aliases"] == {"production": "2"}

    page.goto(f"models/{name}.decoder/versions/1")
    expect(page.get_by_role("button", name="Delete…")).to_have_count(0)  # A part cannot go alone.
    page.locator(".masthead").get_by_role("link", name=f"{name}@1").click()
    confirm(open_dialog(page, "Delete…"), "Delete")
    confirm(open_dialog(page.locator("#aliases"), "Remove…"), "Remove")
    confirm(open_dialog(page, "Remove the policy…"), "Remove")
    bundle = stack.get(path)
    assert (bundle["version_count"], bundle["aliases"], bundle["has_policy"]) == (1, {}, False)

    dialog = open_dialog(page, "Delete the bundle…")
    dialog.get_by_label("Type its name").fill(name)
    confirm(dialog, "Delete")
    expect(page).to_have_url(f"{stack.url}/bundles")
    assert stack.request("GET", path).status_code == 404
