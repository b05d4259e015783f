"""The graph, coloured by what a run measured."""

import re

import pytest
from onnx import numpy_helper
from onnx.helper import make_node
from playwright.sync_api import expect

from onnxray.registry.runs.version_runs import node_errors
from onnxray.report.runs import Run, Suspect, VersionComparison
from tests.support.browser import signed_in
from tests.support.builders import graph, model, noise, value
from tests.support.stack import ok, unique

UNMEASURED, HOTTEST = re.compile("unmeasured"), re.compile("heat-4")


def blocks(*factors):
    """Block N is nodes 3N to 3N + 2, and its weight is scaled by factor N. The last node makes integers."""
    nodes, weights = [], []
    for n, factor in enumerate(factors):
        weights.append(numpy_helper.from_array(noise(f"w{n}", 16, 16) * factor, f"w{n}"))
        nodes += [
            make_node("MatMul", [f"x{n}", f"w{n}"], [f"a{n}"], f"/block.{n}/MatMul"),
            make_node("Sin", [f"a{n}"], [f"b{n}"], f"/block.{n}/Sin"),
            make_node("Identity", [f"b{n}"], [f"x{n + 1}"], f"/block.{n}/Identity"),
        ]
    last = f"x{len(factors)}"
    nodes.append(make_node("ArgMax", [last], ["label"], f"/block.{len(factors) - 1}/pick", axis=1))
    outputs = [value(last, [4, 16]), value("label", [4, 1], 7)]
    return model(graph(nodes, [value("x0", [4, 16])], outputs, weights)).SerializeToString()


@pytest.fixture(scope="module")
def measured(stack):
    """Version 3 is run against 1, from which two blocks differ, and then against 2, from which one does."""
    name = unique()
    for factors in ((1, 1, 1), (1, 1.5, 1), (1, 1.5, 1.25)):
        stack.upload(name, blocks(*factors))
    path = f"/models/{name}/versions/3/runs"
    runs = [
        ok(stack.request("POST", path, params={"wait": 170}, json={"against": f"{name}@{base}"}), 201)
        for base in (1, 2)
    ]
    return name, [run["id"] for run in runs]


def test_error_colours_the_node_to_blame_and_tells_unknown_from_zero(page, measured):
    name, (first, newest) = measured
    page.goto(f"models/{name}/versions/3/graph?node=3&colour=error&run={first}")
    expect(page.locator(".legend summary")).to_have_text(f"Isolated error in run {first} against {name}@1")
    expect(page.locator(".box.chosen")).to_contain_text("50% error")
    expect(page.locator(".box.chosen")).to_have_class(HOTTEST)
    expect(page.locator(".details .measured")).to_contain_text(re.compile(r"Isolated error\s*50%"))
    expect(page.get_by_role("button", name="block.2,")).to_contain_text("up to 25% error")
    sound = page.get_by_role("button", name="block.0,")
    expect(sound).to_contain_text(re.compile(r"(· 0|<0\.01)% error"))
    expect(sound).not_to_have_class(UNMEASURED)

    page.get_by_role("button", name="Next worst").click()
    expect(page.locator(".box.chosen title")).to_have_text("/block.2/MatMul")
    integers = page.get_by_role("button", name="/block.2/pick")
    expect(integers).to_contain_text("not measured")
    expect(integers).to_have_class(UNMEASURED)
    page.get_by_label("Run", exact=True).select_option(str(newest))
    expect(page.locator(".legend summary")).to_contain_text(f"run {newest} against {name}@2")
    expect(page.locator(".box.chosen")).to_have_class(HOTTEST)
    expect(page).to_have_url(re.compile(f"run={newest}"))

    page.goto(f"models/{name}/versions/3/graph?colour=error")
    expect(page.locator(".legend summary")).to_contain_text(f"run {newest} ")
    expect(page.get_by_role("button", name="/block.2/MatMul")).to_be_in_viewport()


def test_time_is_the_profiles_and_a_node_that_did_not_run_has_none(page, stack, measured):
    name, (first, _) = measured
    profile = stack.get(f"/models/{name}/versions/3/runs/{first}/profile")
    (row,) = [row for row in profile["nodes"] if row["node"] == "/block.0/MatMul"]
    page.goto(f"models/{name}/versions/3/graph?node=0&colour=time&run={first}")
    expect(page.locator(".legend summary")).to_have_text(f"Measured time in run {first} on local")
    # The profiler counts whole microseconds, so a quick node can take none.
    shown = f"{row['milliseconds']:.3g} ms" if row["milliseconds"] >= 0.001 else "under 0.001 ms"
    for place in (".box.chosen", ".details .measured"):
        expect(page.locator(place)).to_contain_text(shown)
    # The runtime removes an Identity.
    expect(page.get_by_role("button", name="/block.0/Identity")).to_have_class(UNMEASURED)
    page.get_by_label("Colour by").select_option("error")
    expect(page.locator(".legend summary")).to_contain_text(f"Isolated error in run {first} ")


def test_figures_that_no_run_has_are_named_and_not_drawn(browser, stack, measured):
    name, (first, _) = measured
    with signed_in(browser, stack, expected_errors=["404"]) as page:
        for query, said in (("time", "No run of this version"), (f"error&run={first}", f"no run '{first}'")):
            page.goto(f"models/{name}/versions/1/graph?colour={query}")
            expect(page.locator("#graph").get_by_role("alert")).to_contain_text(said)
            expect(page.get_by_label("Colour by")).to_have_value("macs")
        expect(page.locator("option[value=error]")).to_be_disabled()


def test_a_run_that_kept_only_its_suspects_gives_those():
    suspects = [Suspect(7, "dense", "MatMul", "", 0.5)]
    against = VersionComparison(
        cosine=0.9, relative_error=0.4, outputs=[], version="m@1", latency_ratio=None, suspects=suspects
    )
    assert node_errors(Run(against=against)) == {7: 0.5}
