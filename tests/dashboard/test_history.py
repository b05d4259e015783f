"""A model's page, and the deltas that it shares with the overview and the diff."""

import csv

import pytest
import sqlalchemy as sa
from onnx.helper import make_node
from playwright.sync_api import expect

from onnxray.analysis import analyze
from onnxray.compare.figures import FIGURES, size_mismatch
from onnxray.web.app import create_app
from onnxray.web.dashboard.charts import axis_labels, why_incomparable
from tests.dashboard.conftest import one_database
from tests.dashboard.samples import classifier
from tests.service.test_runners import ByHand, ask_for_run
from tests.service.test_runs import linear
from tests.support.browser import signed_in
from tests.support.builders import graph, model, value, weight
from tests.support.stack import ok, unique

NIGHTS = [f"nightly-2026-12-{day}" for day in (19, 20, 21, 22)]


def projection(shape, name="x"):
    nodes = [make_node("MatMul", [name, "w"], ["y"], "/body/MatMul")]
    return model(
        graph(nodes, [value(name, shape)], [value("y", None)], [weight("w", 8, 4)])
    ).SerializeToString()


def post_run(stack, runner, name, label, **result):
    body = {"runner": runner.name, "against": f"{name}@{NIGHTS[2]}"}
    ok(stack.request("POST", f"/models/{name}/versions/{label}/runs", json=body), 201, 202)
    ok(runner.post(runner.claim(), **result), 200, 204)


def measured(milliseconds, error, ratio):
    against = {"version": "other@1", "cosine": 0.9, "relative_error": error, "outputs": [], "suspects": []}
    return {
        "latency_ms": {"median": milliseconds, "p90": milliseconds, "load": 1},
        "against": against | {"latency_ratio": {"value": ratio, "low": ratio - 0.1, "high": ratio + 0.1}},
    }


@pytest.fixture(scope="module")
def nightly(stack):
    """Four versions. The phone has run three, of which one did not load, and the kiosk only the first."""
    name, phone, kiosk = unique(), ByHand(stack), ByHand(stack)
    for hidden, label in enumerate(NIGHTS, 1):
        stack.upload(name, classifier(64 * hidden), version=label, branch="odd" if hidden % 2 else "even")
    for label, limit in ((NIGHTS[0], "1GB"), (NIGHTS[3], "1kB")):
        policy = f"limits: {{file_bytes: {{max: {limit}}}}}"
        ok(stack.request("POST", f"/models/{name}/versions/{label}/check?record=true", data=policy), 200)
    ok(stack.request("PUT", f"/models/{name}/policy", data=f"baseline: {NIGHTS[2]}"), 200)
    post_run(stack, phone, name, NIGHTS[0], **measured(10, 0.1, 0.5))
    post_run(stack, phone, name, NIGHTS[1], outcome="refused", error={"message": "No kernel."})
    post_run(stack, phone, name, NIGHTS[3], **measured(999, 0.9, 1.9))
    post_run(stack, phone, name, NIGHTS[3], **measured(40, 0.4, 1.5))
    post_run(stack, kiosk, name, NIGHTS[0], **measured(3, 0.2, 1))
    return name, phone.name, kiosk.name


def test_each_runner_has_its_own_charts_and_each_build_its_verdict(page, nightly):
    name, phone, kiosk = nightly
    page.goto(f"models/{name}")
    expect(page.locator("#builds a")).to_have_text(["✓", "–", "–", "✕"])
    charts = page.locator(".runner-charts", has_text=phone).locator(".chart")
    expect(charts.locator("figcaption")).to_have_text(
        ["Output error 40%", "Latency ratio 1.50×", "Latency 40 ms"]
    )
    for chart, heights in zip(charts.all(), ((75, 0), (75, 25), (75, 0)), strict=True):
        places = [(dot.get_attribute("cx"), dot.get_attribute("cy")) for dot in chart.locator("circle").all()]
        assert places == [(f"{x:.1f}%", f"{y:.1f}%") for x, y in zip((0, 100), heights, strict=True)]
        expect(chart.locator(".cross")).to_have_attribute("x", "33.33%")
        expect(chart.locator(".line")).to_have_count(0)
        expect(chart.locator("circle.failed")).to_have_attribute("cx", "100.0%")
    expect(charts.nth(1).locator(".interval").last).to_have_attribute("y1", "30.0%")  # 1.4 of 2.
    expect(page.locator(".runner-charts", has_text=kiosk).locator("strong")).to_have_text(["unknown"] * 3)


def test_the_page_takes_as_many_queries_for_one_version_as_for_four(stack, nightly):
    client = create_app(stack.registry).test_client()
    headers = stack.client("read").headers | {"Accept": "text/html"}
    statements = []

    def note(_connection, _cursor, statement, *_):
        statements.append(statement)

    def queries(search):
        statements.clear()
        assert client.get(f"/models/{nightly[0]}?q={search}", headers=headers).status_code == 200
        return len(statements)

    queries("nightly")  # A token's first use is noted.
    sa.event.listen(stack.registry.database.engine, "before_cursor_execute", note)
    try:
        assert 0 < queries("nightly") == queries(NIGHTS[0])
    finally:
        sa.event.remove(stack.registry.database.engine, "before_cursor_execute", note)


@one_database
def test_a_row_names_the_base_of_its_deltas(page, nightly):
    newest = page.locator("tbody tr", has_text="gate failed")
    for search, base, growth in (("", NIGHTS[2], "+33.3%"), ("even", NIGHTS[1], "+100%")):
        page.goto(f"models/{nightly[0]}?q={search}")
        expect(newest.locator(".since")).to_have_text(f"Changes since {base}")
        expect(newest).to_contain_text(growth)


@one_database
def test_a_row_follows_its_run(page, stack):
    name, runner = unique(), ByHand(stack)
    stack.upload(name, classifier())
    ask_for_run(stack, name, runner.name)
    page.goto(f"models/{name}")
    expect(page.locator("td.status")).to_contain_text("run queued")
    ok(runner.post(runner.claim(), outcome="refused", error={"message": "No kernel."}), 200, 204)
    expect(page.locator("td.status")).to_contain_text("does not load")


@one_database
def test_a_phone_keeps_the_status_and_the_dates(browser, stack, nightly):
    long = unique()
    for label in ("a" * 40, "b" * 40):
        stack.upload(long, classifier(), version=label)
    with signed_in(browser, stack, viewport={"width": 360, "height": 740}) as page:
        page.goto(f"models/{nightly[0]}")
        labels = page.locator(".axis").first.locator("span")
        expect(labels).to_have_text(["…2026-12-19", "…2026-12-22"])
        assert labels.evaluate_all("all => all.every(each => each.scrollWidth <= each.clientWidth)")
        expect(page.locator("tbody .badge:visible", has_text="gate failed")).to_have_count(1)
        page.goto(f"models/{long}")
        expect(page.locator("tbody .badge:visible", has_text="analysed")).to_have_count(2)
        assert page.locator(".scroll:has(.pick)").evaluate("each => each.scrollWidth <= each.clientWidth")


@pytest.mark.parametrize(
    ("ends", "shown"),
    [
        (["1", "release-2.0"], ["1", "release-2.0"]),
        (["nightly-2026-12-20", "pr-42"], ["…2026-12-20", "pr-42"]),
        (["nightly-20261220-9fceb02", "nightly-20261221-9fceb02"], ["…20261220…", "…20261221…"]),
        (["nightly-2026-12-20.build-1", "nightly-2026-12-20.build-2"], ["…20.build-1", "…20.build-2"]),
        (["9fceb02d0ae598e95dc9", "77aa3e4f20261220bbbb"], ["9fceb02d0a…", "77aa3e4f20…"]),
    ],
)
def test_an_axis_shows_the_part_of_a_label_that_differs(ends, shown):
    assert axis_labels(ends) == shown


@one_database
def test_a_renamed_dimension_is_not_taken_for_a_saving(page, stack):
    name = unique()
    stack.upload(name, projection(["batch", 8]), dim="batch=8")
    stack.upload(name, projection(["rows", 8]), dim="rows=1")
    assert "do not compare" in stack.get("/diff", base=f"{name}@1", head=f"{name}@2")["warnings"][0]
    for address in (f"models/{name}/versions/2", f"diff?base={name}@1&head={name}@2", f"models/{name}"):
        page.goto(address)
        expect(page.locator(".delta", has_text="other sizes").first).to_be_visible()
        expect(page.locator("main")).not_to_contain_text("87.5%")
    expect(page.locator(".chart", has_text="MACs").locator(".broken")).to_have_count(1)


@pytest.mark.parametrize(
    ("base", "head", "compare"),
    [
        ((["a", 8], {"dims": {"a": 8}}), (["b", 8], {}), False),
        ((["a", 8], {"dims": {"a": 8}}), (["b", 8], {"dims": {"b": 8}}), True),
        ((["a", 8], {"dims": {"a": 8}}), ([None, 8], {"shapes": {"x": [8, 8]}}), True),
        ((["a", 8], {}), ([4, 8], {}), False),
        ((["a", 8], {"dims": {"a": 4}}), ([4, 8], {}), True),
        (([2, 8], {}), ([4, 8], {}), True),
        ((["a", "a", 8], {"shapes": {"x": [2, 3, 8]}}), (["b", "c", 8], {"dims": {"b": 2, "c": 3}}), True),
        ((None, {"shapes": {"x": [2, 8]}}), (["a", 8], {}), False),
    ],
)
def test_summaries_say_what_a_diff_says_of_sizes(tmp_path, base, head, compare):
    reports = []
    for shape, sizes in (base, head):
        (tmp_path / "model.onnx").write_bytes(projection(shape))
        reports.append(analyze(tmp_path / "model.onnx", **sizes))
    summaries = [report.summary for report in reports]
    assert (size_mismatch(*reports) is None) == compare
    assert (why_incomparable(FIGURES["macs"], *summaries) is None) == compare
    assert why_incomparable(FIGURES["file_bytes"], *summaries) is None


@one_database
def test_the_csv_has_verdicts_errors_and_latency_and_follows_the_filter(page, stack):
    name, branch = unique(), "=1+1"
    stack.upload(name, linear(), branch="main")
    stack.upload(name, linear(1.25), branch=branch)
    second = f"/models/{name}/versions/2"
    policy = "baseline: previous\nrun: {outputs: {max_relative_error: 10%}}"
    ok(stack.request("POST", f"{second}/check?record=true&wait=120", data=policy), 200)
    headline = stack.get(f"{second}/runs/latest", wait=120)
    ok(stack.request("POST", f"{second}/runs?wait=120", json={"dims": {"batch": 7}}), 201)

    page.goto(f"models/{name}")
    page.get_by_label("Only this branch").fill(f"{branch} ")
    page.keyboard.press("Enter")
    expect(page.locator("#versions tbody a.strong")).to_have_text(["2"])
    with page.expect_download() as download:
        page.get_by_role("link", name="as CSV").click()
    (row,) = csv.DictReader(download.value.path().read_text().splitlines())
    assert (row["verdict"], row["branch"], row["baseline"]) == ("failed", "'=1+1", f"{name}@1")
    assert float(row["output_error"]) == pytest.approx(0.25, rel=1e-3)
    assert float(row["latency_ms"]) == headline["latency_ms"]["median"]
    assert row["accuracy"] == ""


@one_database
def test_changed_in_opens_the_graph_that_has_the_module(page, stack):
    name = unique()
    for modules in (["stem", "extra", "head"], ["stem", "head"]):
        nodes = [
            make_node("Tanh" if module == "extra" else "Relu", [f"x{n}"], [f"x{n + 1}"], f"/{module}/Act")
            for n, module in enumerate(modules)
        ]
        body = graph(nodes, [value("x0", [4])], [value(f"x{len(nodes)}", [4])])
        stack.upload(name, model(body).SerializeToString())
    page.goto(f"models/{name}/versions/2")
    page.locator("#changes").get_by_role("link", name="extra").click()
    expect(page.locator("#graph .details")).to_contain_text("/extra/Act")
    expect(page.locator("#graph .notice")).to_be_hidden()
