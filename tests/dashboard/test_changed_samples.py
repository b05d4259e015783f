"""Before and after, for the samples whose decisions changed, and the way from a failed build to its cause."""

import base64
import json
import re
import zipfile
from datetime import UTC, datetime

import numpy as np
import onnx
import pytest
import sqlalchemy as sa
from playwright.sync_api import expect

from onnxray.db import tables
from onnxray.registry import Registry
from onnxray.registry.versions import files
from onnxray.running.compare.pictures import image_picture
from onnxray.settings import Settings
from tests.dashboard.acting import failed_builds_link, fits_its_window
from tests.dashboard.conftest import one_database
from tests.dashboard.test_hostile_names import MARKUP
from tests.dashboard.test_runs import PHONE, run_again, tile
from tests.running.models import ints
from tests.running.test_engine_faults import GATHER, network, run_script
from tests.service.samples import zipped
from tests.service.test_runners import ByHand, ask_for_run, real_runner
from tests.service.test_runs import latest_run, npz, parsed
from tests.support.browser import signed_in
from tests.support.runtimes import require_runtime
from tests.support.stack import ok, refused, unique

# The colour of an image at one of its pixels, as the browser decodes it.
PIXEL = """async (element, [x, y]) => {
  const image = new Image();
  image.src = element.getAttribute("href") ?? element.src;
  await image.decode();
  const canvas = new OffscreenCanvas(image.width, image.height).getContext("2d");
  canvas.drawImage(image, 0, 0);
  return [...canvas.getImageData(x, y, 1, 1).data];
}"""


def with_names(content, names):
    proto = onnx.load_from_string(content)
    onnx.helper.set_model_props(proto, {"id2label": json.dumps(dict(enumerate(names)))})
    return proto.SerializeToString()


def detector(step):
    """It finds a red or a green square in each cell of 16 pixels. Its boxes and scores are rounded to one `step`."""
    text = """(float[1,3,64,128] image) => (float[1,6,32] y) {
        cells = AveragePool<kernel_shape=[16,16], strides=[16,16]>(image)
        colours = Conv(cells, pick) scores = Reshape(colours, flat) joined = Concat<axis=1>(boxes, scores)
        [round] q = QuantizeLinear(joined, step, zero) [restore] y = DequantizeLinear(q, step, zero) }"""
    y, x = np.mgrid[8:64:16, 8:128:16].reshape(2, -1)
    boxes = np.float32([[x, y, np.full(32, 16), np.full(32, 16)]])
    pick = np.eye(2, 3, dtype=np.float32).reshape(2, 3, 1, 1) * np.float32(0.9)
    if step is None:
        text = text[: text.index("[round]")] + "y = Identity(joined) }"
    rounding = {} if step is None else {"step": np.float32(step), "zero": np.uint8(0)}
    return with_names(parsed(text, boxes=boxes, pick=pick, flat=ints(1, 2, 32), **rounding), ["red", MARKUP])


def squares(*places):
    image = np.zeros((1, 3, 64, 128), np.float32)
    for channel, left, top in places:
        image[0, channel, top : top + 16, left : left + 16] = 1
    return npz(image=image)


def compared(stack, base, head, samples):
    """Returns the name of a model with both versions, and the path of the second's run on the samples."""
    name = unique()
    stack.upload(name, base)
    ok(stack.request("PUT", f"/models/{name}/samples/default", data=samples), 201)
    stack.upload(name, head, run=True)
    return name, f"models/{name}/versions/2/runs/{latest_run(stack, name)['id']}"


def shifted(shape, shift, source="x", output="logits"):
    text = f"(float{list(shape)} {source}) => (float{list(shape)} {output}) {{ {output} = Add({source}, shift) }}"
    return parsed(text, shift=np.float32(shift))


def test_a_blinded_detectors_link_shows_the_lost_boxes_and_leads_to_the_node(page, stack, tmp_path):
    name = unique()
    stack.upload(name, detector(None))
    (tmp_path / "blind.onnx").write_bytes(detector(2))  # Scores of 0.9 round to 0.
    photos = {"one.npz": squares((0, 0, 0)), "two.npz": squares((0, 32, 16), (1, 96, 48))}
    (tmp_path / "photos.zip").write_bytes(zipped(photos))
    page.goto(
        failed_builds_link(
            stack, tmp_path / "blind.onnx", "--model", name, "--samples", tmp_path / "photos.zip"
        )
    )
    expect(page.locator("#works.bad h2")).to_contain_text("keeps 0 of 3 detections")
    expect(page.locator("#works .tiles > div").first).to_contain_text(
        re.compile(r"Detections kept.*0 of 3", re.DOTALL)
    )
    before = page.locator("#works .before").first
    expect(before.locator("svg")).to_be_in_viewport(ratio=1)
    expect(before.locator(".lost title")).to_have_text(["red 90%, lost", f"{MARKUP} 90%, lost"])
    # The picture is drawn 2.5 times as large as the image, and the boxes lie on its squares.
    sides = "(all) => all.map((each) => ['x', 'y', 'width', 'height'].map((side) => each[side].baseVal.value / 2.5))"
    assert before.locator(".lost rect").evaluate_all(sides) == [[32, 16, 16, 16], [96, 48, 16, 16]]
    colours = [before.locator("image").evaluate(PIXEL, at) for at in ([40, 24], [100, 50], [0, 0])]
    assert colours == [[248, 0, 0, 255], [0, 248, 0, 255], [0, 0, 0, 255]]
    expect(page.locator("#works .after").first).to_contain_text("0 detections")

    page.get_by_role("link", name="See what changed").click()
    expect(page.locator("#against-changed figcaption .name")).to_have_text(["two.npz", "one.npz"])
    expect(page.locator("#against .part")).to_contain_text([re.compile(r"\[:, 0:4\]\s+0%"), "constant"])
    assert page.locator("[data-planted]").count() == 0
    page.locator("#suspects tbody a").first.click()
    expect(page.locator(".box.chosen")).to_contain_text("QuantizeLinear")
    expect(page.locator(".details")).to_contain_text("round")


@one_database
def test_classes_show_the_two_best_and_the_first_card_leads_with_accuracy(browser, stack):
    # The shift makes the second class three times as likely.
    odds = np.log(np.float32([[5, 3, 2], [1, 1, 8]])) - 9
    base, head = (
        with_names(shifted((2, 3), np.log(each)), ["cat", "dog", "fox"]) for each in ([1] * 3, [1, 3, 1])
    )
    name, run = compared(stack, base, head, npz(x=odds, labels=ints(0, 2)))
    with signed_in(browser, stack, "read", viewport=PHONE) as page:
        page.goto(f"models/{name}/versions/2")
        expect(page.locator("#works .large").nth(0)).to_have_text("1 of 2")
        expect(page.locator("#works .large").nth(1)).to_have_text("50%")
        expect(tile(page, "Accuracy")).to_contain_text("-50.0 points")
        assert fits_its_window(page)
        page.goto(run)
        expect(page.locator(".pair figcaption")).to_have_text(["row 0 labelled cat"])
        expect(page.locator(".before .choice")).to_have_text(["cat 50.0%", "dog 30.0%"])
        expect(page.locator(".after .choice")).to_have_text(
            [re.compile(r"dog 56\.[23]%"), re.compile(r"cat 31\.[23]%")]
        )
        assert fits_its_window(page)


@one_database
def test_two_lines_of_text_mark_what_differs(page, stack):
    alphabet = ["", *"abcdefghijk"]
    frames = np.eye(12, dtype=np.float32)[[[0, 2, 2, 0, 1, 0, 4, 0]]] * 5
    frames[0, 4, 5] = 4  # The "a" of "bad" could be an "e".
    base, head = (with_names(shifted((1, 8, 12), np.eye(12)[5] * each), alphabet) for each in (0, 2))
    page.goto(compared(stack, base, head, npz(x=frames))[1])
    expect(page.locator(".answer .line")).to_have_text(["bad", "bed"])
    expect(page.locator(".answer :is(del, ins)")).to_have_text(["a", "e"])


@one_database
def test_masks_lie_over_the_image_and_are_strong_where_they_differ(page, stack):
    image = np.zeros((1, 3, 8, 8), np.float32)
    image[0, 1, :4, :4], image[0, 2, 4:, 4:] = 1, 0.5
    base, head = (
        shifted(image.shape, np.reshape([each, 0, 0], (3, 1, 1)), output="seg") for each in (0.1, 0.7)
    )
    page.goto(compared(stack, base, head, npz(x=image))[1])
    expect(page.locator(".pair figcaption")).to_contain_text("16 of 32 mask pixels changed")
    masks = page.locator("image.mask").all()
    opacities = [[mask.evaluate(PIXEL, at)[3] for at in ([1, 1], [6, 6], [6, 1])] for mask in masks]
    assert opacities == [[100, 220, 0], [100, 0, 0]]  # What is kept, what is lost, and the background.


@one_database
@pytest.mark.long
def test_tokens_and_neighbours_show_what_was_chosen(page, stack):
    def lookup(table, output, shape):
        text = f"(int64[{shape}] input_ids) => (float[{shape},{table.shape[1]}] {output})"
        return parsed(f"{text} {{ {output} = Gather(table, input_ids) }}", table=np.float32(table))

    tables = (lookup(np.eye(1000)[[10, 11, each, 13]] * 9, "logits", "1,4") for each in (12, 99))
    page.goto(compared(stack, *tables, npz(input_ids=ints([3, 0, 2, 1])))[1])
    expect(page.locator(".pair .tokens")).to_have_text("Tokens: 3 0 2")
    expect(page.locator(".choice.strong > :first-child")).to_have_text(["token 12", "token 99"])

    def at(*degrees):
        angles = np.radians(degrees)
        return lookup(np.pad(np.c_[np.cos(angles), np.sin(angles)], [(0, 0), (0, 14)]), "embedding", "4")

    page.goto(compared(stack, at(0, 10, 50, 60), at(0, 35, 50, 60), npz(input_ids=ints(0, 1, 2, 3)))[1])
    expect(page.locator(".pair figcaption")).to_have_text(["row 1"])
    expect(page.locator(".choice")).to_have_text([re.compile(r"row 0 0\.98"), re.compile(r"row 2 0\.96")])


def test_pictures_go_with_their_samples_and_a_hidden_models_answers_stay_hidden(stack):
    name, other = unique(), unique()
    stack.upload(other, detector(None))
    stack.upload(name, detector(2))
    ok(stack.request("PUT", f"/models/{name}/samples/default", data=squares((0, 0, 0))), 201)
    run_id = run_again(stack, name, against=f"{other}@1")["id"]
    address = f"{stack.url}/models/{name}/versions/1/runs/{run_id}"

    def shown(client):
        answer = client.request("GET", address, headers={"Accept": "text/html"})
        return answer.status_code, "data:image/png" in answer.text, other in answer.text

    assert shown(stack) == (200, True, True)
    assert shown(stack.client("read", name)) == (200, False, False)
    assert shown(stack.client("read", other))[:2] == (404, False)
    ok(stack.request("DELETE", f"/models/{name}/samples/default"), 204)
    assert shown(stack) == (200, False, True)
    with stack.registry.database.read() as connection:
        assert (
            connection.execute(tables.runs.select().where(tables.runs.c.id == run_id)).one().changed_samples
            is None
        )


@one_database
@pytest.mark.long
def test_a_runner_brings_the_engines_node_its_reproducer_and_the_changed_samples(page, stack, tmp_path):
    require_runtime("ncnn")
    name = unique()
    stack.upload(name, network(**GATHER).SerializeToString())
    image = np.random.default_rng(0).normal(size=(1, 4, 6, 6)).astype(np.float32)
    ok(stack.request("PUT", f"/models/{name}/samples/default", data=npz(a0=image)), 201)
    masks, photo = unique(), np.random.default_rng(0).random((1, 3, 64, 64), np.float32)
    for background in (0.1, 0.5):
        stack.upload(masks, shifted(photo.shape, np.reshape([background, 0, 0], (1, 3, 1, 1)), output="seg"))
    ok(stack.request("PUT", f"/models/{masks}/samples/default", data=npz(x=photo)), 201)
    with real_runner(stack, tmp_path, name, stack.token("runner"), "ncnn"):
        run, of_masks = ask_for_run(stack, name, name), ask_for_run(stack, masks, name)
        assert [stack.get(each, wait=120)["outcome"] for each in (run, of_masks)] == ["ran"] * 2
    page.goto(of_masks.lstrip("/"))
    last_pixel = page.locator("#against-changed image:not(.mask)").evaluate(PIXEL, [63, 63])
    assert last_pixel[:3] == pytest.approx(photo[0, :, 63, 63] * 255, abs=8)
    page.goto(run.lstrip("/"))
    expect(page.locator("#reference-suspects tbody td")).to_contain_text(["culprit", "Gather"])
    with page.expect_download() as download:
        page.get_by_role("link", name="Download the reproducer").click()
    zipfile.ZipFile(download.value.path()).extractall(tmp_path / "reproducer")
    shown = run_script(tmp_path / "reproducer")
    assert shown.returncode == 1 and "WRONG" in shown.stdout, shown.stderr

    refused(stack.client("read", "another").request("GET", f"{run}/reproducer"), 404, "model_not_found")
    ok(stack.request("DELETE", f"/models/{name}/samples/default"), 204)
    refused(stack.request("GET", f"{run}/reproducer"), 404, "reproducer_not_found")


@one_database
def test_a_runner_may_post_only_a_few_changed_samples_with_small_pictures(stack):
    name, runner = unique(), ByHand(stack)
    stack.upload(name, shifted((1, 3), 0))
    ask_for_run(stack, name, runner.name)
    job = runner.claim()

    def post(png, count=1):
        picture = {"png": base64.b64encode(png).decode(), "width": 8, "height": 8}
        sample = {"name": "a", "changed": 1, "total": 1, "before": {}, "after": {}, "picture": picture}
        run = {"runtime": runner.runtime, "outcome": "ran"}
        return runner.on(
            job, "PUT", "result", json={"run": run, "changed_samples": {"expected": [sample] * count}}
        )

    small, larger = (image_picture(np.zeros((side, side, 3))).png for side in (8, 9))
    refused(post(small, count=7), 422, "invalid_body")
    for png in (larger, b"<svg/>", small + bytes(2000)):
        assert "a picture is" in refused(post(png), 422, "invalid_body")
    ok(post(small, count=6), 204)


@one_database
def test_what_a_runner_posts_is_shown_until_retention_drops_the_files(page, stack):
    name, runner = unique(), ByHand(stack)
    for step in (None, 2):
        stack.upload(name, detector(step))
    run = ask_for_run(stack, name, runner.name)
    node = {"node_id": 1, "node": "colours", "op_type": "Conv", "module": "neck"}
    comparison = {"cosine": 0.5, "relative_error": 0.5, "outputs": [], "suspects": [node | {"error": 0.5}]}
    cause = node | {"message": "The Conv is no longer fused.", "milliseconds": 12}
    slower = {
        "version": "",
        "latency_ratio": {"value": 2, "low": 1.9, "high": 2.1},
        "latency_causes": [cause],
    }
    result = {
        "runtime": runner.runtime,
        "outcome": "ran",
        "against": comparison | slower,
        "reference": comparison,
    }
    archive = np.random.default_rng(0).bytes(5000)
    body = {"run": result, "reproducer": base64.b64encode(archive).decode()}
    ok(runner.on(runner.claim(), "PUT", "result", json=body), 204)
    assert stack.request("GET", f"{run}/reproducer").content == archive

    page.goto(f"models/{name}/versions/2")
    page.get_by_role("link", name="Why it is slower").click()
    expect(page.locator("#latency-causes td")).to_contain_text(
        ["no longer fused", re.compile(r"12(\.0)? ms")]
    )
    expect(page.locator("#suspects td").first).to_contain_text("in neck")
    expect(page.locator("#reference-suspects td")).to_have_text(["colours", "Conv", "neck"])
    expect(page.get_by_role("link", name="Download the reproducer (5")).to_be_visible()

    stack.upload(name, detector(1))  # It becomes the baseline, whose files would stay.
    registry = Registry(Settings(data_dir=stack.data_dir, retention_days=1))
    with registry.database.write() as connection:
        its_version = sa.select(tables.runs.c.version_id).where(tables.runs.c.runner == runner.name)
        aged = tables.versions.update().values(files_since=datetime(2000, 1, 1, tzinfo=UTC))
        connection.execute(aged.where(tables.versions.c.id.in_(its_version)))
    files.drop_old_files(registry)
    registry.database.engine.dispose()
    page.reload()
    expect(page.locator("#reference-suspects")).to_contain_text("No reproducer is kept")
