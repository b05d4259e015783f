"""What needs a large report is computed once, by a worker."""

from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest

from onnxray.db import tables
from onnxray.registry.reports.computing import SMALL_LIST_RECORDS
from tests.service.conftest import WAYS, running
from tests.service.samples import chain
from tests.support.servers import eventually
from tests.support.stack import ok, unique

LENGTH = SMALL_LIST_RECORDS + 10


@pytest.fixture(scope="module", params=WAYS)
def rig(request, tmp_path_factory):
    with running(request, tmp_path_factory.mktemp("heavy"), max_results_bytes="1kB") as rig:
        for length in (LENGTH, LENGTH + 3):
            rig.upload("large", chain(length))
        yield rig


def jobs_done(rig):
    return rig.metric("onnxray_queue_ended_total", queue="reports")


def check(rig, policy):
    return ok(rig.request("POST", "/models/large/versions/2/check", data=policy), 200)


def test_a_diff_is_computed_once_however_it_is_asked_for(rig):
    before, sides = jobs_done(rig), {"base": "large@1", "head": "large@2"}
    with ThreadPoolExecutor(4) as pool:
        diffs = list(pool.map(lambda _: rig.get("/diff", **sides), range(4)))
    assert [len(each["nodes"]["added"]) for each in diffs] == [3] * 4
    assert "3 nodes added" in rig.request("GET", "/diff", params=sides | {"format": "markdown"}).text
    for page in ("/diff?base=large@1&head=large@2", "/models/large/versions/2/changes"):
        assert "3 nodes added" in rig.request("GET", rig.url + page).text
    assert jobs_done(rig) == before + 1


def test_a_rule_on_the_summary_needs_no_worker(rig):
    before = jobs_done(rig)
    assert rig.get("/models/large/versions/2/check")["passed"]
    assert check(rig, "limits: {node_count: {max_increase: 3}, macs: 1G}")["passed"]
    assert jobs_done(rig) == before


def test_a_rule_on_nodes_and_the_graph_view_wait_for_one(rig):
    before = jobs_done(rig)
    assert "202 nodes" in check(rig, "forbid: [MatMul]")["results"][0]["message"]
    outline = rig.get(f"{rig.url}/models/large/versions/1/graph/outline")
    assert len(outline["vertices"]) == LENGTH + 2
    assert jobs_done(rig) == before + 2


def test_a_teams_target_is_judged_by_a_worker_and_again_when_it_changes(rig):
    target, before = unique("npu"), jobs_done(rig)
    for operators, verdict in [("[Relu]", "blocked"), ("[Relu, MatMul]", "runs")]:
        ok(rig.request("PUT", f"/targets/{target}", data=f"ops: {operators}"), 200, 201)
        assert rig.get(f"/models/large/versions/2/compatibility/{target}")["verdict"] == verdict
        assert check(rig, f"targets: [{target}]")["passed"] == (verdict == "runs")
        eventually(lambda v=verdict: rig.get("/versions", target=target, verdict=v)["total"] == 2)
    assert jobs_done(rig) >= before + 4
    ok(rig.request("DELETE", f"/targets/{target}"), 204)


def test_results_beyond_the_bound_go_and_are_computed_again(rig):
    first = rig.get("/diff", base="large@2", head="large@1")
    with rig.registry.database.write() as connection:
        connection.execute(tables.job_results.delete().where(tables.job_results.c.size < 1000))
        connection.execute(
            tables.job_results.update().values(created_at=datetime.now(UTC) - timedelta(hours=1))
        )
    eventually(lambda: rig.count(tables.job_results) == 0)
    assert rig.get("/diff", base="large@2", head="large@1") == first


def test_a_result_follows_its_reports(rig, name):
    for length in (10, 20):
        rig.upload(name, chain(length))
    sides = {"base": f"{name}@1", "head": f"{name}@2"}
    assert len(rig.get("/diff", **sides)["nodes"]["added"]) == 10
    stored = rig.count(tables.job_results)
    ok(rig.request("DELETE", f"/models/{name}/versions/1"), 204)
    assert rig.count(tables.job_results) == stored - 1
    rig.upload(name, chain(15), version="1")
    assert len(rig.get("/diff", **sides)["nodes"]["added"]) == 5
