"""The pages of what all models share: targets, runners and webhooks."""

import json
import threading
from datetime import timedelta

import pytest
import sqlalchemy as sa
from playwright.sync_api import expect
from standardwebhooks import Webhook

from onnxray.db.engine import now
from onnxray.db.tables import runners
from tests.dashboard.acting import REFUSALS, come_back_to, confirm, open_dialog, refusal
from tests.dashboard.samples import classifier
from tests.service.receiver import answer
from tests.support.browser import signed_in
from tests.support.servers import eventually
from tests.support.stack import ok, unique

DEFINITION = """\
title: "Ünit: yes"
version: 2.10
opset_range: [11, null]
dynamic_shapes: false
ops:
  Relu:
  com.microsoft::Gelu:
  Conv:
    types: [float32]
    rules: [{input: 1, must_be: constant}, {attribute: dilations, all_equal: 1}]
"""
MACHINE = {
    "system": "Linux",
    "architecture": "aarch64",
    "processor": None,
    "cores": 6,
    "memory_bytes": 8 * 10**9,
}


@pytest.fixture(scope="module")
def admin(browser, stack):
    with signed_in(browser, stack, expected_errors=REFUSALS) as page:
        yield page


@pytest.fixture(scope="module")
def model(stack):
    return stack.upload(unique(), classifier())["model"]


def test_a_target_is_defined_edited_and_deleted(admin, stack):
    name = unique("npu")
    admin.goto("targets")
    admin.get_by_text("Define a target").click()
    form = admin.locator("#own")
    form.get_by_label("Id", exact=True).fill(name)
    form.get_by_label("Definition").fill(mistaken := DEFINITION.replace("Relu", "Rleu"))
    expect(refusal(form, "Save")).to_contain_text("Relu")
    expect(form.get_by_label("Definition")).to_have_value(mistaken)
    form.get_by_label("Definition").fill(DEFINITION)
    confirm(form, "Save")
    expect(admin.locator("#operators td.name")).to_have_text(["Conv", "Relu", "com.microsoft::Gelu"])
    expect(admin.locator("#operators")).to_contain_text("input: 1, must_be: constant")
    expect(admin.locator("#facts")).to_contain_text("11 and later")
    defined = stack.get(f"/targets/{name}")
    assert defined["version"] == "2.10"

    admin.get_by_text("Edit the definition").click()
    text = admin.get_by_label("Definition, in YAML")
    text.fill(text.input_value() + "max_rank: 4\n")
    confirm(admin.locator("#definition"), "Save")
    assert stack.get(f"/targets/{name}") == defined | {"max_rank": 4}
    confirm(open_dialog(admin, "Delete…"), "Delete")
    assert stack.request("GET", f"/targets/{name}").status_code == 404


def test_a_built_in_target_is_extended_but_not_changed(admin, stack):
    name = unique("npu")
    admin.goto("targets")
    admin.get_by_role("link", name="ort-nnapi", exact=True).click()
    expect(admin.locator("#operators")).to_contain_text("Conv")
    expect(admin.locator("main form")).to_have_count(0)
    admin.get_by_role("link", name="Build your own on it").click()
    admin.get_by_label("Id", exact=True).fill(name)
    confirm(admin.locator("#own"), "Save")
    assert stack.get(f"/targets/{name}")["ops"] == stack.get("/targets/ort-nnapi")["ops"]
    ok(stack.request("DELETE", f"/targets/{name}"), 204)


def test_a_runner_is_listed_given_a_run_and_deleted(admin, stack, model):
    name, runs = unique("kiosk"), f"/models/{model}/versions/1/runs"
    local = ok(stack.request("POST", runs, params={"wait": 120}), 201)
    description = {"runtime": {"name": "openvino", "version": "2026.5.1"}, "machine": MACHINE}
    ok(stack.client("runner").request("PUT", f"/runners/{name}", json=description), 201)
    admin.goto(f"models/{model}/versions/1/runs")
    dialog = open_dialog(admin, "Start a run…")
    dialog.get_by_label("Runner").select_option(name)
    confirm(dialog, "Start")

    admin.goto("runners")
    expect(admin.locator("#runners tbody tr").first).to_contain_text(
        f"onnxruntime {local['runtime']['version']}"
    )
    row = admin.locator(f"#runner-{name}")
    for text in ("online", "openvino 2026.5.1", "Linux aarch64, 6 cores, 8", "0 running, 1 queued"):
        expect(row).to_contain_text(text)
    with stack.registry.database.write() as connection:
        silent_since = now(connection) - timedelta(hours=3)
        connection.execute(sa.update(runners).where(runners.c.name == name).values(last_seen_at=silent_since))
    come_back_to(admin)
    expect(row).to_contain_text("offline")
    expect(row).to_contain_text("last seen 3 hours ago")
    confirm(open_dialog(row, "Delete…"), "Delete")
    expect(row).to_have_count(0)
    assert stack.get(f"{runs}/latest")["outcome"] == "not_tried"


def test_a_webhook_shows_its_secret_once_and_lists_its_deliveries(admin, stack, receiver, model):
    def take_secret():
        secret = admin.get_by_role("dialog").locator("pre").text_content()
        confirm(admin.get_by_role("dialog"), "Done")
        assert secret not in admin.content() + admin.url
        return Webhook(secret)

    def has_ended(status):
        return eventually(lambda: stack.items(f"/webhooks/{name}/deliveries", status=status))

    name = unique("hook")
    url = f"http://{receiver.host}/{name}?key=hush"
    admin.goto("webhooks")
    dialog = open_dialog(admin, "Add a webhook…")
    dialog.get_by_label("Name", exact=True).fill(name)
    dialog.get_by_label("URL").fill(f"{url}#part")
    dialog.get_by_label("Models").fill(f"{model}, other-*")
    for event in ("version.analysed", "run.ended", "verdict.recorded"):
        dialog.get_by_label(event).uncheck()
    expect(refusal(dialog, "Add")).to_contain_text("cannot hold")
    dialog.get_by_label("URL").fill(url)
    dialog.get_by_role("button", name="Add", exact=True).click()
    first = take_secret()
    assert "hush" not in admin.locator("main").inner_text()
    stored = stack.get(f"/webhooks/{name}")
    assert (stored["url"], stored["events"], stored["models"]) == (url, ["alias.moved"], [model, "other-*"])

    receiver.answers[name].append(answer(410))
    ok(stack.request("PUT", f"/models/{model}/aliases/live", json={"version": "1"}), 200)
    has_ended("failed")
    admin.get_by_role("link", name="Failed").click()
    expect(admin.locator("#deliveries summary")).to_have_text("1 attempt, last: HTTP 410")
    dialog = open_dialog(admin, "New secret…")
    dialog.get_by_label("Hours").fill("0")
    dialog.get_by_role("button", name="Make a new secret").click()
    second = take_secret()
    admin.get_by_role("link", name="All", exact=True).click()
    page_is_shown = threading.Event()
    receiver.answers[name].append(lambda handler: page_is_shown.wait(60) and handler.wfile.write(answer(204)))
    confirm(admin.locator("#deliveries"), "Send again")
    expect(admin.locator("#deliveries .badge")).not_to_contain_text("delivered")
    page_is_shown.set()
    expect(admin.locator("#deliveries .badge")).to_contain_text("delivered")
    for secret, request in zip((first, second), receiver.received[name], strict=True):
        assert secret.verify(request.body, request.headers) == json.loads(request.body)
        assert len(request.headers["webhook-signature"].split()) == 1

    dialog = open_dialog(admin, "Edit…")
    dialog.get_by_label("Models").fill("")
    confirm(dialog, "Save")
    stored = stack.get(f"/webhooks/{name}")
    assert (stored["url"], stored["events"], stored["models"]) == (url, ["alias.moved"], None)
    admin.goto("webhooks")
    expect(admin.locator("#webhooks tr", has_text=name)).to_contain_text("delivered")
    admin.get_by_role("link", name=name).click()
    confirm(open_dialog(admin, "Delete…"), "Delete")
    assert stack.request("GET", f"/webhooks/{name}").status_code == 404
