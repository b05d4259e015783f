"""What the overview, the list of runs and a run's page say of real runs, and of those that a runner posts."""

import re

import numpy as np
import onnx
import pytest
from onnx.helper import make_node
from onnxruntime.quantization import quantize_dynamic
from playwright.sync_api import expect

from tests.dashboard.acting import failed_builds_link
from tests.dashboard.conftest import one_database
from tests.dashboard.samples import classifier
from tests.dashboard.test_hostile_names import CLOSING, MARKUP
from tests.service.samples import zipped
from tests.service.test_runners import ByHand, ask_for_run
from tests.service.test_runs import WEIGHTS, X, latest_run, linear, npz, parsed
from tests.support.browser import signed_in
from tests.support.builders import graph, model, tensor, value, weight
from tests.support.stack import ok, unique

GREEN = re.compile(r"\bgood\b")
PHONE = {"width": 360, "height": 740}


def tile(page, title):
    return page.locator("#works .tiles > div", has=page.locator("dt", has_text=title))


def layers(count=3):
    nodes = []
    for n in range(count):
        nodes += [
            make_node("MatMul", [f"x{n}", f"w{n}"], [f"h{n}"], f"/layer.{n}/MatMul"),
            make_node("Softsign", [f"h{n}"], [f"x{n + 1}"], f"/layer.{n}/Softsign"),
        ]
    weights = [weight(f"w{n}", 32, 32) for n in range(count)]
    return model(graph(nodes, [value("x0", [4, 32])], [value(f"x{count}", [4, 32])], weights))


def with_scale_times(path, name, factor):
    proto = onnx.load(path)
    [scale] = [each for each in proto.graph.initializer if each.name == name]
    scale.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(scale) * np.float32(factor), name))
    onnx.save(proto, path)


def test_a_failed_int8_builds_link_leads_to_the_node_to_blame(page, stack, tmp_path):
    name, int8, policy = unique(), tmp_path / "int8.onnx", tmp_path / "policy.yaml"
    stack.upload(name, layers().SerializeToString())
    quantize_dynamic(layers(), int8, reduce_range=True)  # Some processors saturate on the full range.
    with_scale_times(int8, "w1_scale", 3)
    policy.write_text("run: {outputs: {max_relative_error: 10%}}")
    link = failed_builds_link(stack, int8, "--model", name, "--policy", policy)

    page.goto(link)
    works = page.locator("main > :first-child")
    expect(works).to_contain_text("The model runs, and its outputs moved")
    expect(works).not_to_have_class(GREEN)
    expect(tile(page, "Output error")).to_contain_text("on generated inputs")
    expect(page.locator("#gate > header")).to_be_in_viewport()
    expect(page.locator("#changes")).to_be_visible()
    measured = page.locator("#gate").get_by_text("of memory")
    expect(measured).to_be_hidden()  # The card above has these figures.
    page.locator("#gate summary").click()
    expect(measured).to_be_visible()
    works.locator(".suspect").get_by_role("link").first.click()
    expect(page.locator(".box.chosen")).to_be_in_viewport()
    expect(page.locator(".details")).to_contain_text("/layer.1/MatMul_quant")

    page.goto(link)
    works.get_by_role("link", name="See the run").click()
    first = page.locator("#suspects tbody tr").first
    # Three times the right value is off by twice that value, give or take the rounding to int8.
    assert float(first.locator(".measure").inner_text().strip("%\n")) == pytest.approx(200, abs=5)
    assert sorted(page.locator("#time-by-module .row a").all_inner_texts()) == [
        "layer.0",
        "layer.1",
        "layer.2",
    ]
    first.get_by_role("link").click()
    expect(page).to_have_url(re.compile(r"/graph\?.*colour=error"))
    expect(page.locator(".details")).to_contain_text("/layer.1/MatMul_quant")


def test_outputs_are_set_against_the_baseline_and_the_expected(page, stack):
    name = unique()
    stack.upload(name, linear())
    ok(stack.request("PUT", f"/models/{name}/samples/default", data=npz(x=X, y=X @ WEIGHTS * 2)), 201)
    stack.upload(name, linear(1.5), run=True)
    run = latest_run(stack, name)

    page.goto(f"models/{name}/versions/2")
    expect(tile(page, "Output error against 1")).to_contain_text(re.compile(r"50%\s+cosine .*on 1 sample"))
    expect(tile(page, "against the expected")).to_contain_text("25%")
    expect(page.locator("#works")).not_to_contain_text("generated")
    ratio = run["against"]["latency_ratio"]
    expect(tile(page, "Latency against")).to_contain_text(f"{ratio['low']:.2f} to {ratio['high']:.2f}")

    page.get_by_label("Report").get_by_role("link", name="Runs").click()
    expect(page.locator("#runs tbody tr")).to_contain_text(["50%"])
    page.get_by_role("link", name=f"Run {run['id']}").click()
    expect(page.locator("#against tbody td").nth(1)).to_have_text("50%")
    expect(page.locator("#expected tbody td").nth(1)).to_have_text("25%")
    expect(page.locator("#suspects tbody a")).to_have_text(["scale"])
    expect(page.locator("#suspects tbody td")).to_contain_text(["gain", "Mul", "50%", "50%"])
    expect(page.locator("#ports tbody tr")).to_contain_text(["[3, 8]", "[3, 4]"])
    expect(page.locator("#setting")).to_contain_text(run["runtime"]["version"])
    expect(page.get_by_role("link", name="Colour the graph by time")).to_have_attribute(
        "href", f"/models/{name}/versions/2/graph?colour=time&run={run['id']}"
    )


@one_database
def test_outputs_that_are_off_by_their_own_size_get_a_warning(page, stack):
    name = unique()
    stack.upload(name, linear())
    for gain, tone, words in [(1.9, "note", "moved by 90%"), (1.9 * 2.2, "warn", "off by 120%")]:
        stack.upload(name, linear(gain), run=True)
        latest_run(stack, name)
        page.goto(f"models/{name}/versions/latest")
        expect(page.locator(f"#works.{tone} h2")).to_contain_text(words)


@one_database
def test_a_refusal_links_to_its_node(page, stack):
    name = unique()
    nodes = [make_node("Abs", ["x"], ["a"], "fine"), make_node("Sqrt", ["a"], ["y"], "root")]
    ports = [value(port, [4], onnx.TensorProto.INT32) for port in "xy"]  # Sqrt takes no integers.
    stack.upload(name, model(graph(nodes, ports[:1], ports[1:])).SerializeToString(), run=True)
    latest_run(stack, name)
    page.goto(f"models/{name}/versions/1")
    expect(page.locator("#works.bad")).to_contain_text("The model does not load")
    expect(page.locator("#works .tiles")).to_have_count(0)
    page.get_by_role("link", name="See the run").click()
    page.locator("#error").get_by_role("link", name="root").click()
    expect(page.locator(".box.chosen")).to_contain_text("Sqrt")


def test_the_overview_follows_a_run_and_unknown_is_never_green(page, stack):
    name, runner = unique(), ByHand(stack)
    stack.upload(name, classifier())
    works = page.locator("#works")
    page.goto(f"models/{name}/versions/1")
    expect(works).to_contain_text("Never run")
    expect(works).not_to_have_class(GREEN)

    ask_for_run(stack, name, runner.name)
    page.reload()
    expect(works).to_contain_text("Waiting to be run")
    job = runner.claim()
    expect(works).to_contain_text("Being run")
    ok(runner.post(job, outcome="not_tried", error={"message": "The device was too hot."}), 200, 204)
    expect(works).to_contain_text(re.compile(r"Not tried.*The device was too hot", re.DOTALL))
    expect(works).not_to_have_class(GREEN)
    expect(page.locator("[data-pending]")).to_have_count(0)

    page.goto(ask_for_run(stack, name, runner.name).lstrip("/"))
    expect(works).to_contain_text("It waits for its runner")
    ok(runner.post(runner.claim()), 200, 204)
    expect(works).to_have_class(GREEN)
    expect(page.locator("#works .large")).to_have_text(["not compared", "unknown", "unknown"])


@one_database
def test_a_failure_on_one_runner_is_not_hidden_by_a_later_run_on_another(page, stack):
    name, failing, sound = unique(), ByHand(stack), ByHand(stack)
    stack.upload(name, classifier())
    ask_for_run(stack, name, failing.name)
    ok(failing.post(failing.claim(), outcome="failed", error={"message": "No kernel."}), 200, 204)
    ask_for_run(stack, name, sound.name)
    ok(sound.post(sound.claim()), 200, 204)
    page.goto(f"models/{name}/versions/1")
    expect(page.locator("#works li", has_text=failing.name)).to_contain_text("fails to run")


@one_database
def test_what_a_model_or_a_runner_says_stays_text_and_fits_a_phone(browser, stack):
    name, text = unique(), MARKUP + CLOSING

    def scaled(gain):
        nodes = [make_node("Mul", [text, "gain"], [f"out{text}"], f"/{MARKUP}/{MARKUP}")]
        ports = [value(text, [MARKUP, 4])], [value(f"out{text}", [MARKUP, 4])]
        return model(graph(nodes, *ports, [tensor("gain", [gain] * 4, "float32")])).SerializeToString()

    stack.upload(name, scaled(1))
    stack.upload(name, scaled(2), run=True)
    real = latest_run(stack, name)["id"]
    runner = ByHand(
        stack, {"name": "onnxruntime", "version": MARKUP[:40], "provider": "CUDAExecutionProvider"}
    )
    posted = ask_for_run(stack, name, runner.name).lstrip("/")
    output = {"name": text, "cosine": None, "relative_error": None, "max_error": None, "agreement": None}
    comparison = {
        "cosine": None,
        "relative_error": None,
        "outputs": [output | {"mismatch": "shape", "detail": text}],
    }
    finding = {
        "code": "provider_fallback",
        "severity": "warning",
        "message": text,
        "advice": text,
        "count": 1,
    }
    result = runner.post(
        runner.claim(),
        machine={
            "system": text,
            "architecture": text,
            "processor": text,
            "cores": None,
            "memory_bytes": None,
        },
        against=comparison | {"version": text, "latency_ratio": None, "suspects": []},
        reference=comparison,
        findings=[finding | {"places": [{"name": text, "node_id": 0}]}],
        provider_nodes={
            "taken": 0,
            "total": 1,
            "node_share": 0,
            "cpu_operators": {text: 1},
            "cpu_node_ids": [0],
        },
    )
    ok(result, 200, 204)

    version = f"models/{name}/versions/2"
    with signed_in(browser, stack, "read", viewport=PHONE) as page:
        for address in (f"models/{name}", version, f"{version}/runs", f"{version}/runs/{real}", posted):
            page.goto(address)
            expect(page.locator(".placeholder")).to_have_count(0)
            assert page.locator("[data-planted]").count() == 0, address
            assert MARKUP in page.locator("main").text_content(), address
            assert page.evaluate("document.documentElement.scrollWidth") == PHONE["width"], address
        expect(page.locator("#provider")).to_contain_text("took 0 of 1 node")
        expect(page.locator("#provider a")).to_have_text([f"/{MARKUP}/{MARKUP}"])
        expect(page.locator("#against")).to_contain_text("does not match")
        expect(page.locator("#works")).not_to_contain_text("0%")


@one_database
def test_a_run_of_another_version_or_model_is_not_found(stack, gated):
    name, runner = unique(), ByHand(stack)
    stack.upload(name, classifier())
    path = ask_for_run(stack, name, runner.name)

    def status(client, address):
        return client.request("GET", stack.url + address, headers={"Accept": "text/html"}).status_code

    assert status(stack, path) == 200
    assert status(stack, path.replace(name, "gated")) == 404
    stranger = stack.client("read", "gated")
    for part in (
        "runs",
        "runs/latest",
        "scenarios",
        "scenarios/a/rules",
    ):
        assert status(stranger, f"/models/{name}/versions/1/{part}") == 404
    ok(runner.post(runner.claim()), 200, 204)


def fixed_table(gain=1):
    """It adds a table of eight positions to its input, so it fails on a longer one."""
    text = """(float[1,length] x) => (float[1,length] y) {
        size = Shape<start=1>(x) rows = Slice(table, zero, size) y = Add(x, rows) }"""
    return parsed(text, table=np.arange(8, dtype=np.float32) * gain, zero=np.int64([0]))


def run_again(stack, name, **body):
    return ok(stack.request("POST", f"/models/{name}/versions/latest/runs?wait=120", json=body), 201)


def test_a_run_at_other_sizes_is_not_the_versions_status(page, stack):
    name = unique()
    stack.upload(name, fixed_table(), run=True, dim="length=4")
    own = latest_run(stack, name)
    longer = run_again(stack, name, dims={"length": 600})
    assert (own["outcome"], longer["outcome"]) == ("ran", "failed")

    page.goto(f"models/{name}")
    expect(page.locator("td.status").first).to_have_text(re.compile(r"analysed.*✓ runs", re.DOTALL))
    assert stack.items(f"/models/{name}/versions", finding="fails_to_run") == []
    page.goto(f"models/{name}/versions/1")
    expect(page.locator("#works")).to_have_class(GREEN)
    other = page.locator("#works li", has_text="exploratory, at other sizes")
    expect(other).to_contain_text(re.compile("fails to run.*length=600", re.DOTALL))
    other.get_by_role("link").click()
    expect(page.locator("#works")).to_contain_text(
        f"does not give the version's status. Run {own['id']} does"
    )


@one_database
def test_a_run_against_another_model_or_on_other_samples_is_not_the_versions_status(page, stack):
    name, twin = unique(), unique()
    stack.upload(twin, linear(1.5))
    stack.upload(name, linear())
    stack.upload(name, linear(1.5), run=True)
    own = latest_run(stack, name)
    ok(stack.request("PUT", f"/models/{name}/samples/zeros", data=npz(x=X * 0)), 201)
    for body in ({"against": f"{twin}@1"}, {"samples": "zeros"}):
        last = run_again(stack, name, **body)
        assert last["against"]["relative_error"] == 0
        page.goto(f"models/{name}/versions/2")
        expect(page.locator("#works h2")).to_contain_text("its outputs moved by 50%")
    page.goto(f"models/{name}")
    expect(page.locator("td.status").first).to_contain_text("outputs moved")
    expect(page.locator(".chart figcaption", has_text="Output error")).to_contain_text("50%")
    page.goto(f"models/{name}/versions/2/runs")
    expect(page.locator("#runs tr", has_text="headline")).to_contain_text(f"Run {own['id']}")

    # Once its policy asks for those samples, they are the version's own.
    ok(stack.request("PUT", f"/models/{name}/policy", data="run: {samples: zeros}"), 200, 201)
    page.reload()
    expect(page.locator("#runs tr", has_text="headline")).to_contain_text(f"Run {last['id']}")


@one_database
@pytest.mark.long
def test_a_version_with_only_an_exploratory_run_has_no_status(page, stack):
    name = unique()
    stack.upload(name, linear(), dim="batch=2")
    run_again(stack, name, dims={"batch": 3})
    page.goto(f"models/{name}/versions/1")
    expect(page.locator("#works.plain h2")).to_contain_text("Not run on its own inputs")
    run_again(stack, name)
    page.reload()
    expect(page.locator("#works")).to_have_class(GREEN)


@one_database
def test_each_figure_says_which_comparison_and_how_many_samples_it_is_of(page, stack):
    name = unique()
    stack.upload(name, linear())
    cases = {"a.npz": npz(x=X, y=X @ WEIGHTS * 2), "b.npz": npz(x=X + 1), "c.npz": npz(x=X + 2)}
    ok(stack.request("PUT", f"/models/{name}/samples/default", data=zipped(cases)), 201)
    stack.upload(name, linear(), run=True)
    latest_run(stack, name)
    page.goto(f"models/{name}/versions/2/runs")
    expect(page.locator("#runs .badge")).to_have_text(re.compile("differs from expected"))
    answers = ["Against 1: output error 0%", "Against the expected: output error 50%"]
    expect(page.locator("#runs .answers > div")).to_have_text(answers)
    page.get_by_role("link", name=re.compile(r"Run \d")).click()
    expect(tile(page, "against 1").first).to_contain_text("on 3 samples")
    expect(tile(page, "against the expected")).to_contain_text("on 1 sample")
    expect(page.locator("#expected > header")).to_contain_text("On 1 sample")
    expect(page.locator("#expected .worst")).to_contain_text("Furthest off on the sample a")
