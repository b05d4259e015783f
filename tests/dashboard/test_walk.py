"""From an empty service to a diff, behind a path prefix and with tokens: the hardest way to run it."""

import pytest
from playwright.sync_api import expect

from tests.dashboard.samples import classifier
from tests.dashboard.steps import sign_in
from tests.support.browser import visit
from tests.support.stack import Stack

DROP = """([name, bytes]) => {
  const dataTransfer = new DataTransfer();
  dataTransfer.items.add(new File([new Uint8Array(bytes)], name));
  document.body.dispatchEvent(new DragEvent("drop", { dataTransfer, bubbles: true, cancelable: true }));
}"""


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    """The web server alone, so that an upload stays queued until a test starts a worker."""
    stack = Stack(tmp_path_factory.mktemp("guarded"), auth="tokens")
    stack.url += "/team/xray"
    stack.environment["ONNXRAY_PUBLIC_URL"] = stack.url
    try:
        assert stack.run("migrate").returncode == 0
        stack.wait_until_up(stack.start("web", "--port", str(stack.port)))
        yield stack
    finally:
        stack.close()


def tab(page, name):
    page.get_by_role("navigation", name="Report").get_by_role("link", name=name).click()


def test_the_whole_way(browser, guarded):
    with visit(browser, guarded.url) as page:
        page.goto("./")
        sign_in(page, guarded.token("write"))
        expect(page.locator("pre")).to_contain_text(f"{guarded.url}/api/v1/models/my-model/versions")

        page.wait_for_load_state()
        page.evaluate(DROP, ["my net.onnx", list(classifier())])
        expect(page.locator("[name=model]")).to_have_value("my-net")
        page.get_by_label("Input sizes").fill("batch = 2")
        page.get_by_role("dialog").get_by_role("button", name="Upload", exact=True).click()
        expect(page.get_by_role("status")).to_contain_text("Waiting for a worker")
        guarded.start("worker")
        expect(page.get_by_label("Figures")).to_contain_text(f"{2 * (32 * 64 + 64 * 10):,}")

        page.get_by_role("link", name="my-net", exact=True).click()
        page.wait_for_load_state()
        page.get_by_role("button", name="Upload a version").click()
        second = {"name": "b.onnx", "mimeType": "text/plain", "buffer": classifier(odd=True)}
        page.locator("#upload [type=file]").set_input_files(second)
        page.get_by_role("dialog").get_by_role("button", name="Upload", exact=True).click()
        expect(page.locator("#changes")).to_contain_text("Now blocked on")

        tab(page, "Graph")
        page.get_by_role("button", name="body, 3 nodes").click()
        page.get_by_role("button", name="/body/LeakyRelu").click()
        expect(page.locator(".details")).to_contain_text("alpha0.25")
        expect(page.locator(".details")).to_contain_text("float32 [2, 64]")

        tab(page, "Compatibility")
        page.get_by_role("link", name="ort-cpu-1.20", exact=True).click()
        page.get_by_role("link", name="/head/activation").click()
        expect(page.locator(".box.chosen.bad")).to_contain_text("unsupported")
        expect(page.locator(".details")).to_contain_text("on ort-cpu-1.20")

        tab(page, "Open in Netron")
        expect(page.frame_locator("iframe").locator(".node", has_text="Wobble")).to_be_visible()

        tab(page, "Overview")
        page.get_by_role("link", name="See the full diff").click()
        expect(page.locator(".box.good")).to_contain_text("Wobble")
        page.get_by_role("link", name="Base: 1").click()
        expect(page.locator(".box.bad")).to_contain_text("Relu")

        page.get_by_role("link", name="API", exact=True).click()
        operation = page.locator(".opblock", has_text="/models/{model}/preflight")
        operation.locator(".opblock-summary-control").click()
        operation.get_by_role("button", name="Try it out").click()
        operation.get_by_role("button", name="Execute").click()
        expect(operation.locator(".live-responses-table tbody .response-col_status")).to_have_text("204")

        page.get_by_role("button", name="Sign out").click()
        expect(page.get_by_role("heading", name="Sign in")).to_be_visible()


def test_a_reader_sees_only_its_models_and_no_controls(browser, guarded):
    for name in ("ours", "theirs"):
        guarded.client("write").send(name, classifier())
    with visit(browser, guarded.url, expected_errors=["401", "404"]) as page:
        page.goto("models/ours")
        sign_in(page, "wrong")
        expect(page.get_by_role("alert")).to_contain_text("unknown or revoked")
        sign_in(page, guarded.token("read", "our*"))
        expect(page.get_by_role("heading", level=1)).to_have_text("ours")
        expect(page.get_by_role("button", name="Upload")).to_have_count(0)
        for address in ("./", "versions", "diff"):
            page.goto(address)
            assert "theirs" not in page.content()
        version = "models/theirs/versions/1"
        parts = ("", "/graph/outline", "/graph/node?id=0", "/changes", "/gate", "/netron/viewer")
        for address in ("models/theirs", "diff?base=ours&head=theirs", *(version + part for part in parts)):
            assert page.goto(address).status == 404, address
