from xml.etree import ElementTree

import pytest

from tests.service.owners import Owner
from tests.service.samples import damaged, dense, with_data
from tests.support.servers import eventually
from tests.support.stack import ok, refused, unique

NO_GROWTH = "limits:\n  parameter_count: {max_increase: 0}\n"
RULE = "limits.parameter_count.max_increase"


@pytest.fixture(scope="module")
def grown_model(service):
    return grow(Owner(service, "model")).name


@pytest.fixture(scope="module")
def grown(service, kind):
    return grow(Owner(service, kind))


def grow(owner):
    """Versions 1 (main, production), 2 (main), 3 (topic), 4 (failed) and 5 (topic), each wider than the last."""
    for width, branch in [(1, "main"), (2, "main"), (3, "topic"), (None, "main"), (5, "topic")]:
        owner.upload(dense(width) if width else damaged(), branch=branch)
    ok(owner.request("PUT", "/aliases/production", json={"version": "1"}), 200)
    return owner


def check(client, url, ref, policy, **params):
    return client.request("POST", f"{url}/versions/{ref}/check", data=policy, params=params)


def test_diff(service, grown_model, name):
    changes = service.get("/diff", base=f"{grown_model}@production", head=grown_model)
    assert not changes["identical"]
    assert changes["summary"]["parameter_count"] == {"base": 8, "head": 40, "delta": 32, "complete": True}
    service.upload(name, dense(5), version="1+cpu")
    assert service.get(f"/diff?base={grown_model}@5&head={name}@1+cpu")["identical"]
    comment = service.request(
        "GET", "/diff", params={"base": f"{grown_model}@1", "head": grown_model, "format": "markdown"}
    )
    assert comment.headers["Content-Type"].startswith("text/markdown") and f"{grown_model}@5" in comment.text
    refused(service.request("GET", f"/diff?base={grown_model}@4&head={grown_model}"), 409, "analysis_failed")
    assert "head" in refused(service.request("GET", f"/diff?base={grown_model}"), 422, "invalid_parameter")


@pytest.mark.parametrize(
    ("ref", "baseline", "label", "passed"),
    [
        ("5", "previous", "3", False),
        ("5", "branch:main", "2", False),
        ("2", "branch:main", "1", False),
        ("5", "production", "1", False),
        ("2", "'3'", "3", True),
        ("5", "staging", None, False),
        ("5", "'4'", None, False),
        ("1", "previous", None, True),
        ("1", "staging", None, True),
    ],
)
def test_the_verdict_names_its_baseline(service, grown, ref, baseline, label, passed):
    verdict = ok(check(service, grown.url, ref, f"baseline: {baseline}\n{NO_GROWTH}"), 200)
    assert (verdict["baseline"], verdict["passed"]) == (label, passed)


def test_a_verdict_as_markdown_and_junit(service, grown):
    assert "Failed" in check(service, grown.url, "5", NO_GROWTH, format="markdown").text
    suite = ElementTree.fromstring(check(service, grown.url, "5", NO_GROWTH, format="junit").content)
    assert len(suite.findall(".//failure")) == 1


def test_a_verdict_is_kept_only_on_request(service, grown):
    recorded = f"{grown.url}/versions/3/verdict"
    ok(check(service, grown.url, "3", NO_GROWTH), 200)
    refused(
        check(service.client("read"), grown.url, "3", NO_GROWTH, record="true"), 403, "insufficient_scope"
    )
    refused(service.request("GET", recorded), 404, "verdict_not_found")
    for policy, passed in [(NO_GROWTH, False), ("forbid: [dead_node]", True)]:
        verdict = ok(check(service, grown.url, "3", policy, record="true"), 200)
        assert service.get(recorded) == verdict and verdict["passed"] == passed


def test_a_stored_policy_and_an_accepted_regression(service, owner):
    policy, versions = f"{owner.url}/policy", f"{owner.url}/versions"
    for width in (1, 2, 3):
        owner.upload(dense(width))
    refused(service.request("GET", policy), 404, "policy_not_found")
    assert service.get(f"{versions}/2/check")["passed"]
    stored = ok(
        service.request("PUT", policy, data=b"\xef\xbb\xbf" + NO_GROWTH.replace("\n", "\r\n").encode()), 200
    )
    assert service.get(policy) == stored == ok(service.request("PUT", policy, json=stored), 200)
    assert not service.get(f"{versions}/2/check")["passed"]

    refused(
        service.request("POST", f"{versions}/2/acceptances", json={"reason": " "}), 422, "invalid_parameter"
    )
    refused(
        service.request("POST", f"{versions}/1/acceptances", json={"reason": "x"}), 409, "nothing_to_accept"
    )
    for body in ({"reason": "Wider on purpose"}, {"reason": "Wider on purpose", "rules": [owner.rule(RULE)]}):
        ok(service.request("POST", f"{versions}/2/acceptances", json=body), 201)
    (kept,) = service.items(f"{versions}/2/acceptances")
    assert (kept["reason"], kept["rules"], kept["accepted_by"][:6]) == (
        "Wider on purpose",
        [owner.rule(RULE)],
        "token-",
    )
    verdict = service.get(f"{versions}/2/check")
    assert (verdict["passed"], verdict["results"][0]["accepted_because"]) == (True, "Wider on purpose")
    assert not service.get(f"{versions}/3/check")["passed"]
    ok(service.request("DELETE", policy), 204)
    assert service.get(f"{versions}/3/check")["passed"]


def test_preflight_checks_and_stores_nothing(service, owner):
    ok(service.request("POST", f"{owner.url}/preflight"), 204)
    ok(service.request("POST", f"{owner.url}/preflight", data=NO_GROWTH), 204)
    wrong = service.request("POST", f"{owner.url}/preflight", data="targets: [tensort]")
    assert "tensorrt" in refused(wrong, 422, "invalid_policy")
    refused(service.request("POST", f"/{owner.kind}s/-a/preflight"), 422, "invalid_name")
    refused(service.request("POST", f"{owner.url}/preflight", data=bytes(3_000_000)), 413, "limit_exceeded")
    refused(service.request("GET", owner.url), 404, f"{owner.kind}_not_found")


def test_a_teams_target_applies_to_old_and_new_versions(service, name):
    target = unique("npu")

    def verdicts():
        return [
            service.get(f"/models/{name}/versions/{ref}/compatibility/{target}")["verdict"] for ref in "12"
        ]

    def blocked():
        def settled():
            page = service.get(f"/models/{name}/versions", target=target, verdict="blocked")
            return page["total_complete"] and page

        return [version["version"] for version in eventually(settled)["items"]]

    service.upload(name, dense(activation="Tanh"))
    assert not ok(service.request("PUT", f"/targets/{target}", json={"ops": ["MatMul", "Relu"]}), 201)[
        "built_in"
    ]
    service.upload(name, dense(activation="Relu"))
    assert (blocked(), verdicts()) == (["1"], ["blocked", "runs"])
    assert not ok(check(service, f"/models/{name}", "1", f"targets: [{target}]"), 200)["passed"]

    ok(service.request("PUT", f"/targets/{target}", data="ops: [MatMul, Tanh]"), 200)
    assert (verdicts(), blocked()) == (["runs", "blocked"], ["2"])
    facts = service.get(f"/targets/{target}")
    assert ok(service.request("PUT", f"/targets/{target}", json=facts), 200) == facts
    assert {"tensorrt", target} <= {each["id"] for each in service.items("/targets")}

    ok(service.request("DELETE", f"/targets/{target}"), 204)
    refused(
        service.request("GET", f"/models/{name}/versions/1/compatibility/{target}"), 404, "target_not_found"
    )


def test_a_bad_target_is_refused(service):
    assert "Relu" in refused(
        service.request("PUT", "/targets/npu", json={"ops": ["Rleu"]}), 422, "invalid_target"
    )
    refused(service.request("PUT", "/targets/tensorrt", json={"ops": ["Relu"]}), 409, "built_in_target")
    refused(service.request("DELETE", "/targets/tensorrt"), 409, "built_in_target")


def test_a_fast_forward_merge_becomes_the_branchs_baseline(service, owner):
    policy, merged = f"baseline: branch:main\n{NO_GROWTH}", dense(2)
    owner.upload(dense(1), branch="topic")
    for branch in ("topic", "main"):
        assert owner.upload(merged, commit="abcdef1", branch=branch)["version"] == "2"
    assert ok(check(service, owner.url, "2", policy), 200)["results"][0]["status"] == "skipped"
    owner.upload(dense(3), branch="next")
    verdict = ok(check(service, owner.url, "3", policy), 200)
    assert (verdict["baseline"], verdict["passed"]) == ("2", False)


def test_the_same_bytes_at_other_sizes_are_judged_at_those(service, owner):
    content, policy = dense(4), "limits: {macs: 100}"
    owner.upload(content)
    assert ok(check(service, owner.url, "1", policy), 200)["passed"]
    again = owner.upload(content, dim="batch=8")
    assert (again["version"], owner.summary(again)["macs"]) == ("2", 8 * 8 * 4)
    assert "batch=8" in ok(check(service, owner.url, "2", policy), 200)["results"][0]["message"]


def test_a_misspelt_dim_or_a_missing_data_file_does_not_open_the_gate(service, owner):
    owner.upload(dense(4), dim="bacth=8")
    owner.upload(with_data()[0])
    for label, policy, cause in (
        ("1", "limits: {macs: 100}", "bacth"),
        ("2", "limits: {file_bytes: 1MB}", "w.bin"),
    ):
        (result,) = ok(check(service, owner.url, label, policy), 200)["results"]
        assert result["status"] == "failed"
        assert cause in result["message"]


def test_what_would_be_ignored_is_refused(service, grown_model):
    version = f"/models/{grown_model}/versions/5"
    acceptance = {"reason": "Wider", "rules": ["limits.file_bytes"]}
    assert "limits.file_bytes.m" in refused(
        service.request("POST", f"{version}/acceptances", json=acceptance), 422, "invalid_body"
    )
    assert "query" in refused(
        service.request("POST", f"{version}/reanalyze", data={"dim": "batch=3"}), 422, "invalid_body"
    )
    assert "Relu" in refused(service.request("GET", "/versions?op_type=relu"), 422, "invalid_parameter")
    assert [node["op_type"] for node in service.items(f"{version}/nodes", op_type="ai.onnx::Relu")] == [
        "Relu"
    ]
    for policy, hint in (
        ("baseline: latest", "previous"),
        ("forbid: [relu]", '"Relu"'),
        ("forbid: [com.microsoft::FusedMatmul]", "FusedMatMul"),
    ):
        assert hint in refused(check(service, f"/models/{grown_model}", "5", policy), 422, "invalid_policy")


def test_a_commit_of_digits_does_not_move_the_next_label(service, owner):
    owner.upload(dense(), version="1234567", commit="1234567abc")
    assert owner.upload(dense())["version"] == "1"
