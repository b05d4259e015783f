"""The home page, the list of all versions, and the form that chooses a diff."""

import re

import pytest
from playwright.sync_api import expect

from tests.dashboard.conftest import one_database
from tests.dashboard.samples import POLICY, classifier
from tests.service.samples import dense
from tests.support.browser import signed_in
from tests.support.stack import ok, unique


@pytest.fixture
def page(browser, stack):
    with signed_in(browser, stack, expected_errors=["404", "422"]) as opened:
        yield opened


def apply(page):
    with page.expect_navigation():
        page.get_by_role("button", name="Filter").click()


def test_a_branch_finds_what_it_pushed_again(page, stack):
    name, branch, content = unique(), unique("trunk"), dense()
    for pushing in ("feature", branch):
        stack.upload(name, content, commit="9fceb02", branch=pushing)
    page.goto("versions")
    page.get_by_label("Branch").fill(f"{branch} ")
    apply(page)
    expect(page.locator("tbody a")).to_have_text([f"{name}@1"])
    expect(page.locator("tbody .origin")).to_have_text(["feature", f"→ {branch}"])


def test_every_filter_that_applies_is_in_the_form_and_stays(page, stack):
    name = unique()
    for activation, team in [("Relu", "a"), ("Relu", "b"), ("Tanh", "a")]:
        stack.upload(name, dense(activation=activation), tag=f"team={team}")
    rows = page.locator("tbody a")
    page.goto(f"versions?q={name}+&op_type=MatMul&op_type=relu+&tag=team%3Da&since=2020-01-01")
    for _ in range(2):
        expect(rows).to_have_text([f"{name}@1"])
        expect(page.get_by_label("Operators")).to_have_value("MatMul Relu")
        expect(page.get_by_label("since 2020-01-01")).to_be_checked()
        apply(page)
    page.get_by_label("tag team=a").uncheck()
    apply(page)
    expect(rows).to_have_text([f"{name}@2", f"{name}@1"])
    page.goto(f"./?q=+{name}+")
    expect(page.get_by_role("link", name=name, exact=True)).to_be_visible()


def test_a_mistake_is_told_in_its_form(page, gated):
    for address, field, kept, words in [
        ("versions?q=gated&verdict=blocked", "Its verdict", "blocked", "Choose one"),
        ("versions?q=gated&target=tensort", "Words", "gated", "tensorrt"),
        ("versions?q=gated&since=yesterday", "Words", "gated", "Give a date"),
        (f"./?q={'x' * 300}", "Search", "x" * 300, "256"),
        ("diff?base=gated@1&head=gated@22", "Head", "gated@22", "has no version '22'"),
        ("diff?base=gatd@1&head=gated@2", "Base", "gatd@1", "no model 'gatd'"),
    ]:
        page.goto(address)
        expect(page.get_by_role("alert")).to_contain_text(words)
        expect(page.get_by_label(field)).to_have_value(kept)
        expect(page.locator("tbody tr")).to_have_count(0)


def test_rows_follow_an_analysis_to_its_end(page, stack):
    name = unique()
    stack.upload(name, dense())
    ok(stack.request("PUT", f"/models/{name}/policy", data=POLICY), 200)
    tabs = {
        f"./?q={name}": page,
        f"versions?q={name}": page.context.new_page(),
        f"models/{name}": page.context.new_page(),
    }
    with stack.holding():
        ok(stack.send(name, dense(note="fault:hold")), 202)
        stack.held_child()
        for address, tab in tabs.items():
            tab.goto(address)
            expect(tab.locator("tbody tr").first).to_contain_text("running")
        page.get_by_label("Search").fill("half typed")
    for tab in tabs.values():
        expect(tab.locator("tbody tr").first).to_contain_text(re.compile("analysed|gate passed"))
    expect(page.locator("tbody tr").first).to_contain_text("passed")
    expect(page.get_by_label("Search")).to_have_value("half typed")


@pytest.mark.parametrize("scope", ["read", "write"])
def test_a_token_that_matches_no_model_is_told_that(browser, stack, gated, scope):
    with signed_in(browser, stack, scope, "no-such-*") as page:
        page.goto("./")
        expect(page.get_by_role("main")).to_contain_text("limited to models named no-such-*")
        assert "curl" not in page.content()


@one_database
def test_a_long_label_leaves_the_gate_and_the_size_on_a_phone(browser, stack):
    name, label = unique("a_model_with_a_long_name"), "9fceb02d0ae598e95dc970b74767f19372d61af8"
    stack.upload(name, classifier(odd=True), version=label)
    ok(stack.request("PUT", f"/models/{name}/aliases/{label[::-1]}", json={"version": label}), 200, 201)
    ok(stack.request("POST", f"/models/{name}/versions/{label}/check?record=true", data=POLICY), 200)
    with signed_in(browser, stack, viewport={"width": 360, "height": 740}) as page:
        for address in ("./", "versions"):
            page.goto(f"{address}?q={name}")
            expect(page.locator("tbody tr").first).to_contain_text("passed")
            hidden = page.locator("main .scroll").evaluate_all(
                "all => all.map(e => e.scrollWidth - e.clientWidth)"
            )
            assert set(hidden) == {0}, address
