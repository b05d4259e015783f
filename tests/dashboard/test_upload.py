"""The upload dialog, and the upload in the API's reference."""

import onnx
import pytest
from playwright.sync_api import expect

from onnxray.registry.history.kinds import MODELS
from tests.dashboard.acting import confirm, open_dialog
from tests.dashboard.conftest import one_database
from tests.dashboard.samples import classifier
from tests.dashboard.steps import choose, submit_upload
from tests.service.samples import digest, with_data
from tests.support.browser import signed_in
from tests.support.servers import eventually
from tests.support.stack import unique


@pytest.fixture
def name():
    return unique()


@pytest.fixture
def page(browser, stack):
    """The home page, for a token that may upload and may not delete."""
    with signed_in(browser, stack, "write", expected_errors=["422"]) as opened:
        opened.goto("./?q=nothing")
        yield opened


def stored_files(stack, name):
    return {file["path"]: file["sha256"] for file in stack.items(f"/models/{name}/versions/1/files")}


def drop(page, path):
    """As from a file manager. A script cannot make a drop that holds a folder."""
    session = page.context.new_cdp_session(page)
    data = {"items": [], "files": [str(path)], "dragOperationsMask": 1}
    for kind in ("dragEnter", "dragOver", "drop"):
        session.send("Input.dispatchDragEvent", {"type": kind, "x": 300, "y": 300, "data": data})


def test_half_a_model_is_discarded_there_and_then(page, stack, name):
    half = classifier(hidden=77)[:6000]
    choose(page, {f"{name}.onnx": half})
    submit_upload(page)
    page.get_by_role("button", name="Discard this upload").click()
    assert digest(half) in stack.stored_digests()
    page.get_by_role("button", name="Discard", exact=True).click()
    expect(page).to_have_url(f"{stack.url}/")
    assert stack.get("/models", q=name)["total"] == 0
    eventually(lambda: digest(half) not in stack.stored_digests())


def test_each_file_brings_its_own_name_and_joins_no_history_unseen(page, gated):
    field, notice = page.locator("#upload [name=model]"), page.locator("#upload .notice.warn")
    choose(page, {"first.onnx": b"<!DOCTYPE html><html></html>"})
    submit_upload(page)
    expect(page.get_by_role("alert")).to_contain_text("web page")
    choose(page, {"gated.onnx": classifier()})
    expect(field).to_have_value("gated")
    expect(notice).to_contain_text("gated has 2 versions already")
    choose(page, {"model.onnx": classifier()})
    expect(field).to_have_value("")
    expect(notice).to_be_hidden()

    field.fill("typed")
    choose(page, {"third.onnx": classifier()})
    expect(page.locator("[data-chosen]")).to_have_text("third.onnx")
    expect(field).to_have_value("typed")
    page.get_by_role("button", name="Cancel").click()
    expect(field).to_have_value("")


def test_missing_data_shows_in_the_lists_until_it_is_sent(page, stack, name):
    content, data = with_data("w.bin")
    stack.upload(name, content, {"w.bin": data["w.bin"][:100]}, version="rc1")
    page.goto(f"./?q={name}")
    expect(page.locator("tbody .badge")).to_have_text(["✕ data missing"] * 2 + ["✕ 1 error"])
    choose(page, {f"{name}.onnx": content, **data})
    expect(page.locator("#upload")).to_contain_text("To complete it, use the same label: rc1")
    page.locator("#upload [name=version]").fill("rc1")
    submit_upload(page)
    expect(page.get_by_label("Figures")).to_be_visible()
    page.goto(f"./?q={name}")
    expect(page.locator("tbody .badge")).to_have_text(["✓ analysed"] * 2)


def test_a_dropped_folder_sends_the_model_and_the_files_that_it_names(page, stack, name, tmp_path):
    location = f"{'long' * 40}/wé.bin"  # Its length takes two bytes.
    content, data = with_data(location)
    others = {"other.onnx": classifier(), "tokenizer.json": b"{}", ".git/HEAD": b"x"}
    for path, each in {"model.onnx": content, **data, **others}.items():
        (tmp_path / name / "onnx" / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name / "onnx" / path).write_bytes(each)
    drop(page, tmp_path / name)
    expect(page.get_by_label("There are several models")).to_have_value(f"{name}/onnx/model.onnx")
    expect(page.locator("#upload")).to_contain_text("Left out: 2 files")
    submit_upload(page)
    expect(page).to_have_url(f"{stack.url}/models/{name}/versions/1")
    assert stored_files(stack, name) == {"model.onnx": digest(content), location: digest(data[location])}


@one_database
def test_a_model_and_its_data_may_come_one_after_the_other(page, stack, name):
    content, data = with_data("w.bin")
    dialog, model = page.locator("#upload"), {f"{name}.onnx": content}
    choose(page, model)
    expect(dialog).to_contain_text("Data is missing: w.bin")
    submit_upload(page)
    expect(page.locator("#missing-data")).to_contain_text("under the same label, 1.")

    for drops in ((data, {"other.bin": b"x"}, model), (data, model), (model, data)):
        page.reload()
        for files in drops:
            choose(page, files)
        expect(dialog.locator("[data-chosen]")).to_have_text(f"{name}.onnx, w.bin")
        expect(dialog.locator("[data-missing]")).to_be_hidden()
    with page.expect_navigation():
        submit_upload(page)
    assert stored_files(stack, name) == {f"{name}.onnx": digest(content), "w.bin": digest(data["w.bin"])}


@one_database
def test_a_version_that_lacks_data_is_discarded(page, stack, name):
    stack.upload(name, with_data()[0])
    page.goto(f"models/{name}/versions/1")
    confirm(open_dialog(page, "Discard this upload"), "Discard")
    assert stack.get("/models", q=name)["total"] == 0


@one_database
def test_metadata_named_location_is_no_missing_file(page):
    proto = onnx.load_from_string(classifier())
    onnx.helper.set_model_props(proto, {"location": "Paris"})
    choose(page, {"placed.onnx": proto.SerializeToString()})
    expect(page.locator("[data-chosen]")).to_have_text("placed.onnx")
    expect(page.locator("[data-missing]")).to_be_hidden()


def test_a_folder_is_uploaded_as_a_bundle(page, stack, name, tmp_path):
    content, data = with_data("w.bin")
    files = {"encoder.onnx": classifier(), "int8/decoder.onnx": content, "int8/w.bin": data["w.bin"]}
    for path, each in (files | {"tokenizer.json": b"{}"}).items():
        (tmp_path / name / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name / path).write_bytes(each)
    drop(page, tmp_path / name)
    page.get_by_label("There are several models").select_option(label="All 2, as one bundle")
    expect(page.locator("#upload")).to_contain_text("Left out: 1 file that the bundle does not use")
    submit_upload(page)
    expect(page).to_have_url(f"{stack.url}/bundles/{name}/versions/1")
    parts = stack.get(f"/bundles/{name}/versions/1", wait=120)["parts"]
    assert [part["path"] for part in parts] == ["encoder.onnx", "int8/decoder.onnx"]
    assert stored_files(stack, f"{name}.int8.decoder") == {
        "decoder.onnx": digest(content),
        "w.bin": digest(data["w.bin"]),
    }

    page.goto("bundles")
    drop(page, tmp_path / name)
    expect(page.locator("#upload")).to_contain_text("has the parts encoder, int8.decoder")
    submit_upload(page)
    expect(page.locator("#upload")).to_contain_text(f"{name}@1 has these files already")


@one_database
def test_a_chosen_folder_without_a_model_is_told_so(page, tmp_path):
    for each in ("config.json", "model.safetensors"):
        (tmp_path / each).write_bytes(b"{}")
    page.locator("[data-open-upload]").click()
    with page.expect_file_chooser() as chooser:
        page.get_by_role("button", name="Choose a folder").click()
    chooser.value.set_files(tmp_path)
    expect(page.get_by_role("alert")).to_contain_text("no .onnx file")


def test_cancel_stores_nothing_and_is_not_offered_once_all_is_sent(page, stack, name):
    held = []
    page.route("**/preflight", lambda route: held.append(route), times=1)
    choose(page, {f"{name}.onnx": classifier()})
    with page.expect_request("**/preflight"):
        submit_upload(page)
    page.get_by_role("button", name="Cancel").click()
    held[0].continue_()
    expect(page.locator("#upload")).to_contain_text("The upload was cancelled.")
    assert stack.get("/models", q=name)["total"] == 0

    with stack.registry.database.write() as connection:  # The service waits here, with the whole body.
        MODELS.lock_or_create_owner(connection, name)
        submit_upload(page)
        expect(page.locator("#upload")).to_contain_text("too late to cancel")
        expect(page.get_by_role("button", name="Cancel")).to_be_disabled()
        page.keyboard.press("Escape")
    expect(page).to_have_url(f"{stack.url}/models/{name}/versions/1")


@one_database
def test_a_cancel_that_the_upload_overtook_leads_to_the_version(page, stack, name):
    page.route("**/versions?*", lambda route: None)  # The browser hears nothing of its upload.
    choose(page, {f"{name}.onnx": classifier()})
    with page.expect_request("**/versions?*"):
        submit_upload(page)
    stack.upload(name, classifier())
    page.get_by_role("button", name="Cancel").click()
    expect(page.locator("#upload")).to_contain_text("Cancel may have come too late")
    page.get_by_role("link", name=f"Open {name}@1").click()
    expect(page).to_have_url(f"{stack.url}/models/{name}/versions/1")


def test_the_same_file_again_says_what_became_of_it(page, stack, name):
    stack.upload(name, classifier(), dim="batch=2")
    choose(page, {f"{name}.onnx": classifier()})
    submit_upload(page)
    expect(page.locator("#upload")).to_contain_text("has these files already, so nothing was added")
    page.get_by_label("Input sizes").fill("batch=3")
    submit_upload(page)
    expect(page).to_have_url(f"{stack.url}/models/{name}/versions/2")
    expect(page.get_by_label("Figures")).to_contain_text(f"{3 * (32 * 64 + 64 * 10):,}")
    assert stack.get(f"/models/{name}/versions/1")["summary"]["dims"] == {"batch": 2}


@one_database
def test_the_references_form_uploads_as_offered_and_invents_nothing(page, stack, name):
    page.goto("docs")
    operation = page.locator(".opblock", has_text="Upload a model")
    operation.locator(".opblock-summary-control").click()
    operation.get_by_role("button", name="Try it out").click()
    operation.get_by_label("Request content type").select_option("multipart/form-data")
    operation.get_by_placeholder("model", exact=True).fill(name)
    file = {"name": "model.onnx", "mimeType": "text/plain", "buffer": classifier()}
    operation.locator("[data-property-name=model] [type=file]").set_input_files(file)
    operation.get_by_role("button", name="Execute").click()
    expect(operation.locator(".live-responses-table tbody .response-col_status")).to_have_text("202")
    version = stack.get(f"/models/{name}/versions/1", wait=120)
    assert (version["commit"], version["pull_request"], version["tags"]) == (None, None, {})
    assert version["summary"]["assumed_dims"] == ["batch"]
