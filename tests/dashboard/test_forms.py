"""No form drops what it was given, and no dialog promises what will not happen."""

import io
import tarfile

import numpy as np
import pytest
from playwright.sync_api import expect

from tests.dashboard.acting import REFUSALS, confirm, npz, open_dialog
from tests.dashboard.conftest import one_database
from tests.dashboard.samples import classifier
from tests.service.samples import with_data, zipped
from tests.service.test_sharing import held
from tests.support.browser import signed_in
from tests.support.builders import parsed
from tests.support.stack import ok, refused, unique

pytestmark = one_database

GROWTH = "limits: {file_bytes: {max_increase: 5%}}"


@pytest.fixture(scope="module")
def page(browser, stack):
    with signed_in(browser, stack, expected_errors=REFUSALS) as opened:
        yield opened


@pytest.fixture(scope="module")
def name(stack):
    """A model with default samples. Version 2 grows more than its stored policy allows, and 3 is as small as 1."""
    name = unique()
    for hidden in (64, 128, 65):
        stack.upload(name, classifier(hidden=hidden))
    ok(stack.request("PUT", f"/models/{name}/policy", data=f"baseline: previous\n{GROWTH}"), 200)
    ok(stack.request("PUT", f"/models/{name}/samples/default", data=npz(x=(3, 32))), 201)
    return name


def test_other_sizes_keep_the_given_shapes_and_values(page, stack):
    name = unique()
    graph = """g (float[batch, length] x, float[] any, bool flag) => (float[batch, length] y, float[] z) {
        y = Where(flag, x, x)
        z = Neg(any)
    }"""
    given = {"dim": ["batch=2", "length=0"], "shape": "any=4x5", "value": "flag=true"}
    stack.upload(name, parsed(graph).SerializeToString(), **given)
    page.goto(f"models/{name}/versions/1")
    page.get_by_text("Use other sizes").click()
    page.get_by_label("batch").fill("3")
    confirm(page.get_by_label("Figures"), "Analyse again")
    summary = stack.get(f"/models/{name}/versions/1", wait=120)["summary"]
    assert summary["dims"] == {"batch": 3, "length": 0, "any[0]": 4, "any[1]": 5}
    assert summary["values"] == {"flag": True}

    page.goto(f"models/{name}/versions/1/runs")
    dialog = open_dialog(page, "Start a run…")
    dialog.get_by_label("length").fill("6")
    confirm(dialog, "Start")
    run = stack.get(f"/models/{name}/versions/1/runs/latest", wait=120)
    assert (run["input_shapes"], run["values"]) == ({"x": [3, 6], "any": [4, 5], "flag": []}, {"flag": True})

    # The API keeps them too.
    for body, x, other in (
        ({"dims": {"length": 2}}, [3, 2], [4, 5]),
        ({"shapes": {"any": [7]}}, [3, 0], [7]),
    ):
        run = ok(stack.request("POST", f"/models/{name}/versions/1/runs?wait=120", json=body), 201)
        assert run["input_shapes"] == {"x": x, "any": other, "flag": []}


@pytest.mark.parametrize(
    "body",
    [
        {"samples": "default", "dims": {"batch": 2}},
        {"samples": "default", "generated": True},
        {"samples": "default", "scenario": "any"},
        {"dims": {"bach": 2}},
    ],
)
def test_a_run_is_refused_sizes_that_it_would_ignore(stack, name, body):
    refused(stack.request("POST", f"/models/{name}/versions/1/runs", json=body), 422, "invalid_parameter")


def test_a_verdict_against_another_base_offers_no_acceptance(page, stack, name):
    page.goto(f"diff?base=3&head={name}@2")
    expect(page.locator("#gate")).to_contain_text("as if this were the baseline")
    expect(page.get_by_role("button", name="Accept…")).to_have_count(0)
    page.goto(f"diff?base={name}@1&head=2")
    expect(page.get_by_role("button", name="Accept…")).to_be_visible()
    body = {"reason": "Why not", "rules": ["limits.file_bytes.max_increase"], "lasting": True}
    answer = stack.request("POST", f"/models/{name}/versions/3/acceptances", json=body)
    assert "breaks none of these rules against its baseline" in refused(answer, 409, "nothing_to_accept")


def test_an_acceptance_that_cannot_last_says_so(page, stack):
    name = unique()
    stack.upload(name, with_data()[0])
    policy = "limits: {file_bytes: 1}\nforbid: [non_finite_weights]"
    ok(stack.request("POST", f"/models/{name}/versions/1/check?record=true", data=policy), 200)
    page.goto(f"models/{name}/versions/1")
    expect(page.locator(".placeholder")).to_have_count(0)
    dialog = open_dialog(page, "Accept…")
    expect(dialog.locator("label", has_text="non_finite_weights")).to_contain_text("cannot last")
    expect(dialog.get_by_label("and later ones")).to_be_visible()
    dialog.get_by_label("limits.file_bytes").uncheck()
    expect(dialog.get_by_label("and later ones")).to_be_hidden()


def test_an_alias_dialog_warns_of_a_failed_version(page, stack, name, gated):
    incomplete = unique()
    stack.upload(incomplete, with_data()[0])
    for model, label, warning in (("gated", "2", "failed its gate"), (incomplete, "1", "data is missing")):
        page.goto(f"models/{model}/versions/{label}")
        expect(open_dialog(page, "Set an alias…")).to_contain_text(warning)
    page.goto(f"models/{name}")
    dialog = open_dialog(page, "Add an alias…")
    dialog.get_by_label("Version").fill("2")
    expect(dialog).to_contain_text("Check version 2 first. It failed its gate.")
    dialog.get_by_label("Version").fill("1")
    expect(dialog).not_to_contain_text("Check version")


def test_the_last_version_takes_an_empty_model_with_it(page, stack):
    bare, with_policy = unique(), unique()
    for name in (bare, with_policy):
        stack.upload(name, classifier())
    ok(stack.request("PUT", f"/models/{with_policy}/policy", data=GROWTH), 200)
    for name in (bare, with_policy):
        page.goto(f"models/{name}/versions/1")
        confirm(open_dialog(page, "Delete…"), "Delete")
    expect(page.locator("#versions")).to_contain_text("This model has no versions")
    assert stack.request("GET", f"/models/{bare}").status_code == 404


def test_every_filter_can_be_set_back_to_any(page, name):
    version = f"models/{name}/versions/1"
    for address in (
        "versions?status=succeeded&finding=dead_node&target=tensorrt",
        f"{version}/nodes?op_type=Tanh",
        f"{version}/weights?dtype=float32&kind=constant",
    ):
        page.goto(address)
        form = page.locator("form.filters")
        for field in form.locator("select", has_text="Any").all():
            field.select_option(label="Any")
        confirm(form, "Filter")
        expect(page.get_by_role("alert")).to_have_count(0)
        expect(page.locator("tbody a").first).to_be_visible()


def test_a_cancelled_fix_offers_all_its_options_again(page, stack, name):
    fields = {
        "batch": "3",
        "Minimum cosine": "0.98",
        "Minimum share": "0.9",
        "Maximum drop": "0.02",
        "Store it as": f"{name}-small",
    }
    page.goto(f"models/{name}/versions/1/fixes")
    form = page.locator("#new-fix")
    form.locator("[name=samples]").select_option("default")
    for label, text in fields.items():
        form.get_by_label(label).fill(text)
    with held(stack, "fixes"):
        confirm(form, "Start the fix")
        page.get_by_role("button", name="Cancel the fix").click()
        expect(page.locator("#obstacles")).to_contain_text("The fix was cancelled")
    page.get_by_role("link", name="Try other options").click()
    for label, text in fields.items():
        expect(form.get_by_label(label)).to_have_value(text)
    expect(form.locator("[name=samples]")).to_have_value("default")


def test_a_run_is_cancelled(page, stack, name):
    page.goto(f"models/{name}/versions/1/runs")
    with held(stack, "runs"):
        confirm(open_dialog(page, "Start a run…"), "Start")
        page.get_by_role("button", name="Cancel the run").click()
        expect(page.locator("main")).to_contain_text("The run was cancelled")
    run = stack.get(f"/models/{name}/versions/1/runs/latest")
    assert (run["outcome"], run["samples"]) == ("not_tried", "default")


def test_samples_download_with_the_extension_of_their_format(stack):
    def tar(mode):
        content, member = io.BytesIO(), tarfile.TarInfo("a.npz")
        member.size = len(case)
        with tarfile.open(fileobj=content, mode=mode) as archive:
            archive.addfile(member, io.BytesIO(case))
        return content.getvalue()

    name, case, array = unique(), npz(x=(2,)), io.BytesIO()
    np.save(array, np.ones(2))
    files = {
        "npz": case,
        "npy": array.getvalue(),
        "zip": zipped({"a.npz": case}),
        "tar": tar("w"),
        "tar.gz": tar("w:gz"),
    }
    for extension, content in files.items():
        ok(stack.request("PUT", f"/models/{name}/samples/s", data=content), 200, 201)
        answer = stack.request("GET", f"/models/{name}/samples/s/file")
        assert answer.headers["Content-Disposition"].endswith(f"{name}-s.{extension}")
        assert answer.content == content
