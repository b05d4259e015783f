"""From a finding, a saving or a target's issue to a fixed file."""

import io

import numpy as np
import onnx
import pytest
from playwright.sync_api import expect

from tests.dashboard.acting import REFUSALS, confirm, refusal
from tests.dashboard.conftest import one_database
from tests.support.browser import signed_in
from tests.support.builders import parsed, weight
from tests.support.stack import ok, unique

GRAPH = """g (float[batch, 64] x) => (float[batch, 64] y) {
    [product] a = MatMul(x, w)
    [negative] y = Neg(a)
}"""


@pytest.fixture(scope="module")
def name(stack):
    name = unique()
    stack.upload(name, parsed(GRAPH, weight("w", 64, 64), weight("spare", 64, 64)).SerializeToString())
    return name


@pytest.fixture
def target(stack, name):
    """Defines a target with these operators, for the length of the test."""

    def define(operators, **fields):
        ok(stack.request("PUT", f"/targets/{name}", json={"ops": operators, **fields}), 201)
        return name

    yield define
    ok(stack.request("DELETE", f"/targets/{name}"), 204)


def test_a_targets_issue_leads_to_a_fixed_file(browser, stack, name, target):
    npu = target(["MatMul", "Mul"], dynamic_shapes=False)
    with signed_in(browser, stack, "write", expected_errors=REFUSALS) as page:
        page.goto(f"models/{name}/versions/1/compatibility/{npu}")
        page.get_by_role("listitem").filter(has_text="--dim").get_by_role(
            "link", name="Fix this…"
        ).first.click()
        form = page.locator("#new-fix")
        expect(form.get_by_label("Rewrite it for a target")).to_have_value(npu)
        expect(form.get_by_label("batch")).to_have_value("1")
        form.get_by_label("batch").fill("3")
        form.get_by_label("Store it as").fill("no name")
        expect(refusal(form, "Start the fix")).to_contain_text("cannot be 'no name'")
        form.get_by_label("Store it as").fill(f"{name}-npu")
        confirm(form, "Start the fix")

        expect(page.locator("#outcome")).to_contain_text("Fixed and verified")
        expect(page.locator("#changes")).to_contain_text("rewritten")
        verdicts = page.locator("#figures tr", has_text="Verdict").locator("td")
        expect(verdicts).to_have_text(["Verdict", "blocked", "runs"])
        with page.expect_download() as download:
            page.get_by_role("link", name="Download").click()
        fixed = onnx.load_from_string(download.value.path().read_bytes()).graph
        assert [node.op_type for node in fixed.node] == ["MatMul", "Mul"]
        assert fixed.input[0].type.tensor_type.shape.dim[0].dim_value == 3

        result_page = page.url
        page.get_by_role("link", name=f"{name}-npu@1").click()
        stack.get(f"/models/{name}-npu/versions/1", wait=120)
        origin = page.locator(".masthead").get_by_role("link", name=f"{name}@1")
        expect(origin).to_have_attribute("href", f"/models/{name}/versions/1")
        ok(stack.request("DELETE", f"/models/{name}-npu"), 204)
        page.goto(result_page)
        expect(page.locator("#result")).to_contain_text("has been deleted")


@one_database
def test_a_fix_that_fails_names_the_node_and_keeps_its_options(page, stack, name, target):
    npu = target(["MatMul"])
    page.goto(f"models/{name}/versions/1/size")
    page.get_by_role("listitem").filter(has_text="--float16").get_by_role("link", name="Fix this…").click()
    form = page.locator("#new-fix")
    expect(form.get_by_label("float16")).to_be_checked()
    form.get_by_label("Rewrite it for a target").select_option(npu)
    form.get_by_label("Minimum cosine").fill("0.99")
    confirm(form, "Start the fix")
    expect(page.locator("#outcome")).to_contain_text("Not fixed")
    node = page.locator("#obstacles").get_by_role("link", name="negative")
    expect(node).to_have_attribute("href", f"/models/{name}/versions/1/graph?node=1")
    options = stack.get(f"/models/{name}/versions/1/fixes/latest")["options"]
    flags = {"float16": True, "int8": False, "repair": False, "min_kept": None, "max_accuracy_drop": None}
    assert options == {"dims": {}, "shapes": {}, "min_cosine": 0.99, "int8_mode": None, "task": None, **flags}

    page.get_by_role("link", name="Try other options").click()
    expect(form.get_by_label("Rewrite it for a target")).to_have_value(npu)
    expect(form.get_by_label("Minimum cosine")).to_have_value("0.99")
    expect(page.locator("#fixes li").first).to_contain_text("not fixed")

    expect(form.get_by_label("Mode of quantization")).to_be_hidden()
    form.get_by_label("int8").check()
    form.get_by_label("Mode of quantization").select_option("weights")
    confirm(form, "Start the fix")
    page.get_by_role("link", name="Try other options").click()
    expect(form.get_by_label("Mode of quantization")).to_have_value("weights")


@one_database
def test_only_a_finding_that_a_fix_mends_leads_to_the_form(page, name, gated):
    page.goto("models/gated/versions/2")
    finding = page.locator("#findings li", has_text="custom_operator")
    expect(finding).to_be_visible()
    expect(finding.get_by_role("link", name="Fix this…")).to_have_count(0)
    page.goto(f"models/{name}/versions/1")
    page.locator("#findings li", has_text="unused_initializer").get_by_role("link", name="Fix this…").click()
    expect(page.get_by_label("As it is")).to_be_checked()


@one_database
def test_an_input_of_unknown_rank_takes_a_shape(page, stack):
    name = unique()
    stack.upload(name, parsed("g (float[] x) => (float[] y) { y = Relu(x) }").SerializeToString())
    page.goto(f"models/{name}/versions/1/fixes")
    page.get_by_label("Shape of x").fill("2x3, 4")
    confirm(page.locator("#new-fix"), "Start the fix")
    fix = stack.get(f"/models/{name}/versions/1/fixes/latest", wait=120)
    assert fix["options"]["shapes"] == {"x": [2, 3, 4]}


def test_the_form_repairs_a_wrong_attribute(page, stack):
    name, content = unique(), io.BytesIO()
    x = np.linspace(-2, 2, 12, dtype=np.float32)
    np.savez(content, x=x, y=np.where(x > 0, x, x / 5))
    ok(stack.request("PUT", f"/models/{name}/samples/torch", data=content.getvalue()), 201)
    stack.upload(name, parsed("g (float[12] x) => (float[12] y) { y = LeakyRelu(x) }").SerializeToString())
    page.goto(f"models/{name}/versions/1/fixes")
    form = page.locator("#new-fix")
    form.get_by_label("Repair a wrong attribute").check()
    form.locator("select[name=samples]").select_option("torch")
    confirm(form, "Start the fix")
    expect(page.locator("#outcome")).to_contain_text("gives the expected outputs")
    expect(page.locator("#changes")).to_contain_text("alpha 0.01 → 0.2")
