"""A week of pull requests: which version is the baseline, what is recorded, and what an acceptance covers.

Each test runs on a model and on a bundle. `dense(width)` has 8 * width parameters, so width 12 against 10 is 20% more.
"""

import pytest

from tests.service.owners import Owner
from tests.service.samples import dense
from tests.support.stack import ok, refused, unique

RULE = "limits.parameter_count.max_increase"


def policy(baseline):
    return f"baseline: {baseline}\nlimits: {{parameter_count: {{max_increase: 5%}}}}\n"


class Repository(Owner):
    """Builds as a CI job makes them: an upload, then a recorded verdict."""

    def __init__(self, service, kind, baseline):
        super().__init__(service, kind)
        self.policy = policy(baseline)

    def build(self, content, **params):
        params = {"commit": unique("c")[2:], "branch": "main"} | params
        self.last = self.upload(content, **params)
        return self.judge(self.last["version"])

    def pull_request(self, content, number=1, **params):
        return self.build(
            content, **{"branch": "topic", "pull_request": number, "base_branch": "main"} | params
        )

    def judge(self, ref):
        answer = self.service.request("POST", f"{self.path(ref)}/check?record=true", data=self.policy)
        verdict = ok(answer, 200)
        return verdict["passed"], verdict["baseline"]

    def accept(self, ref, **body):
        return self.service.request("POST", f"{self.path(ref)}/acceptances", json={"reason": "Wider", **body})

    def recorded(self, ref):
        return self.service.get(f"{self.path(ref)}/verdict")

    def promote(self, ref):
        alias = f"{self.url}/aliases/production"
        ok(self.service.request("PUT", alias, json={"version": ref}), 200)


@pytest.fixture(params=["auto", "branch:main"])
def repository(request, service, kind):
    return Repository(service, kind, request.param)


def test_a_failed_version_of_main_is_no_baseline(repository):
    sound, broken = dense(10), dense(12)
    assert repository.build(sound) == (True, None)
    assert repository.build(broken) == (False, "1")
    assert repository.pull_request(broken) == (False, "1")
    assert repository.build(sound) == (True, "1")
    assert repository.pull_request(sound) == (True, "4")


@pytest.mark.parametrize("width", [10, 12], ids=["passing", "failing"])
def test_a_pull_request_from_a_branch_called_main_is_no_baseline(repository, width):
    repository.build(dense(10))
    repository.pull_request(dense(width), branch="main")
    assert repository.pull_request(dense(12), 2) == (False, "1")


def test_a_back_merge_leaves_the_verdict_of_its_commit_on_main(repository):
    content = dense(12)
    repository.build(dense(10), branch="release")
    repository.build(content, commit="abcdef1")
    repository.accept("2", rules=[repository.rule(RULE)])
    repository.pull_request(content, commit="abcdef1", branch="main", base_branch="release")
    assert repository.last["version"] == "3" and repository.recorded("2")["passed"]


def test_the_pull_request_that_adds_the_gate_passes_every_commit(repository):
    assert [repository.pull_request(dense(width)) for width in (10, 20)] == [(True, None)] * 2
    assert repository.build(dense(20)) == (True, None)
    assert repository.pull_request(dense(30), 2) == (False, "3")


def test_a_misspelt_branch_does_not_open_the_gate(service, kind):
    repository = Repository(service, kind, "branch:mian")
    repository.build(dense(10))
    assert repository.pull_request(dense(10)) == (False, None)


def test_a_fast_forward_merge_makes_a_pull_requests_version_the_baseline(repository):
    repository.build(dense(20))
    merged = dense(10)
    repository.pull_request(merged, commit="abcdef1", branch="main")
    assert repository.build(merged, commit="abcdef1") == (True, "1")
    assert (repository.last["version"], repository.last["pull_request"]) == ("2", "1")
    assert repository.pull_request(dense(12), 2) == (False, "2")


def test_a_build_that_never_got_its_verdict_is_no_baseline(repository, service):
    wider = dense(12)
    repository.build(dense(10), gated="true")
    repository.upload(wider, branch="main", commit="cancelled", gated="true")
    assert repository.build(wider, gated="true") == (False, "1")


def test_running_an_old_build_again_does_not_turn_the_baseline_back(repository):
    narrow, wider = dense(10), dense(12)
    repository.build(narrow, commit="aaaaaaa", gated="true")
    repository.build(wider, gated="true")
    ok(repository.accept("2"), 201)
    assert repository.build(narrow, commit="aaaaaaa", gated="true") == (True, None)
    assert repository.pull_request(wider) == (True, "2")


@pytest.mark.parametrize("first", [{"branch": "queue"}, {"pull_request": 1, "base_branch": "main"}])
def test_nor_does_running_the_build_of_a_merge_again(repository, first):
    merged, wider, same = dense(10), dense(12), {"commit": "bbbbbbb", "gated": "true"}
    repository.build(dense(10))
    repository.build(merged, **same, **first)
    repository.build(merged, **same)
    repository.build(wider, gated="true")
    ok(repository.accept("3"), 201)
    assert repository.build(merged, **same) == (True, "1")
    assert repository.last["version"] == "2"
    assert repository.pull_request(wider, 2) == (True, "3")


def test_a_labelled_version_joins_the_history_when_it_is_merged(repository):
    first, second, fix = dense(12), dense(11), dense(10)
    repository.build(dense(12), version="1.0")
    assert repository.pull_request(first, version="1.1") == (True, "1.0")
    assert repository.pull_request(second, 2, version="1.2") == (True, "1.0")
    repository.build(fix, version="1.0.1", commit="fix")
    assert repository.build(second, version="1.2", commit="merge") == (False, "1.0.1")
    ok(repository.accept("1.2"), 201)
    assert repository.build(first, version="1.1") == (False, "1.2")
    ok(repository.accept("1.1"), 201)
    # Old builds keep their baselines, and another branch moves nothing on main.
    assert repository.build(fix, version="1.0.1", commit="fix") == (True, "1.0")
    assert repository.build(second, version="1.2", commit="merge") == (True, "1.0.1")
    repository.build(fix, version="1.0.1", branch="release")
    assert repository.pull_request(dense(12), 3) == (True, "1.1")


@pytest.mark.parametrize("label", [None, "abcdef1"])
@pytest.mark.parametrize("pull_request_first", [True, False])
def test_a_branch_and_its_pull_request_are_each_judged_against_their_own_line(
    service, kind, label, pull_request_first
):
    repository = Repository(service, kind, "auto")
    repository.build(dense(20))
    repository.build(dense(21), branch="develop")
    content, same = dense(22), {"commit": "abcdef1", "version": label, "branch": "develop", "gated": "true"}
    builds = [(repository.build, (True, "2")), (repository.pull_request, (False, "1"))]
    for build, verdict in reversed(builds) if pull_request_first else builds:
        assert build(content, **same) == verdict
    passed, baseline = repository.build(dense(23), branch="develop")
    assert passed and service.get(repository.path(baseline))["commit"] == "abcdef1"


def test_a_misspelt_rule_is_not_accepted(service, kind):
    repository = Repository(service, kind, "auto")
    repository.build(dense())
    assert "forbid.breaking_change" in refused(
        repository.accept("1", rules=[repository.rule("forbid.breaking_chang")]), 422, "invalid_body"
    )


def test_auto_outside_a_pull_request(service, kind):
    repository = Repository(service, kind, "auto")
    repository.build(dense(10))
    repository.pull_request(dense(10))
    assert repository.build(dense(10), branch="release") == (True, "1")
    repository.build(dense(10))
    assert repository.build(dense(10), branch="release") == (True, "3")
    ok(service.request("PUT", f"{repository.url}/aliases/auto", json={"version": "2"}), 200)
    assert repository.build(dense(10)) == (True, "2")


def test_a_lasting_acceptance_covers_no_more_than_was_accepted(repository):
    sound, wider = dense(10), dense(12)
    repository.build(sound)
    assert repository.pull_request(wider) == (False, "1")
    assert ok(repository.accept("2", lasting=True), 201)["lasting"]
    assert repository.pull_request(wider) == (True, "1")
    assert repository.recorded("3")["results"][0]["accepted_because"] == "Wider"
    assert repository.pull_request(dense(11)) == (True, "1")
    assert repository.pull_request(dense(13)) == (False, "1")
    repository.build(sound)  # Main moves on, with the same model.
    assert repository.build(wider) == (True, "6")
    assert repository.pull_request(dense(14), 2) == (False, "7")


def test_a_plain_acceptance_covers_its_version_alone_and_shows_everywhere(repository, service):
    wider = dense(12)
    repository.build(dense(10))
    repository.pull_request(wider)
    assert service.get(repository.path("2"))["verdict"] == "failed"
    first, again = (ok(repository.accept("2"), 201) for _ in range(2))
    assert first == again and (first["rules"], first["lasting"]) == ([repository.rule(RULE)], False)
    assert repository.recorded("2")["passed"] and service.get(repository.path("2"))["verdict"] == "passed"
    for page in ("", "/changes", "/gate") if repository.kind == "model" else ("",):
        assert (
            "Passed against baseline 1"
            in service.request("GET", service.url + repository.path("2") + page).text
        )
    assert repository.pull_request(wider) == (False, "1")
    refused(repository.accept("1"), 409, "nothing_to_accept")
    refused(
        repository.accept("3", rules=[repository.rule("forbid.dead_node")], lasting=True),
        409,
        "nothing_to_accept",
    )


def test_sizes_carry_over_only_along_the_baselines_history(repository):
    def batch():
        return repository.summary(repository.last)["dims"]["batch"]

    repository.build(dense(), dim="batch=2")
    repository.pull_request(dense(), dim="batch=9")
    repository.build(dense(), branch="topic", dim="batch=7")
    repository.build(dense())
    assert batch() == 2
    repository.pull_request(dense())
    assert batch() == 2


@pytest.mark.parametrize("unused", [{"dim": ["batch=2", "tokens=7"]}, {"dim": "batch=2", "shape": "x=2x9"}])
def test_a_size_that_went_unused_is_not_inherited(repository, service, unused):
    for sizes, codes in ((unused, ["unknown_dim"]), ({}, [])):
        repository.build(dense(), **sizes)
        findings = service.items(f"/models/{repository.model}/versions/latest/findings")
        assert [each["code"] for each in findings if each["code"] == "unknown_dim"] == codes
        assert repository.summary(repository.last)["dims"] == {"batch": 2}


def test_an_acceptance_outlasts_its_baseline(repository, service):
    repository.build(dense(10))
    repository.pull_request(dense(12))
    ok(service.request("DELETE", repository.path("1")), 204)
    assert ok(repository.accept("2", lasting=True), 201)["lasting"]
    assert repository.recorded("2")["passed"]


def test_the_first_build_is_not_judged_against_a_later_version(service, kind):
    repository = Repository(service, kind, "production")
    assert repository.build(dense(12)) == (True, None)
    repository.build(dense(10))
    repository.promote("2")
    assert repository.judge("1") == (True, None)


def test_a_recorded_verdict_outlives_its_alias_and_its_policy(service, kind):
    repository = Repository(service, kind, "production")
    stored = f"{repository.url}/policy"
    repository.upload(dense(10), commit="aaaaaaa", branch="main")
    repository.promote("1")
    ok(service.request("PUT", stored, data=repository.policy), 200)
    for width in (12, 10, 5):
        version = repository.upload(dense(width))["version"]
        ok(service.request("POST", f"{repository.path(version)}/verdict"), 200)
    before = [repository.recorded(ref) for ref in "23"]
    assert [(each["passed"], each["baseline_commit"]) for each in before] == [
        (False, "aaaaaaa"),
        (True, "aaaaaaa"),
    ]
    assert before[0]["policy"]["limits"]["parameter_count"]["max_increase"] == "5%"

    repository.promote("2")
    assert repository.judge("2") == (False, "1")
    repository.promote("4")
    assert repository.judge("3") == (True, "1")
    ok(service.request("PUT", stored, data="forbid: [dead_node]"), 200)
    assert [repository.recorded(ref) for ref in "23"] == before
    page = service.url + repository.path("2") + ("/changes" if kind == "model" else "")
    assert "Failed against baseline 1" in service.request("GET", page).text
    assert [each["verdict"] for each in service.items(f"{repository.url}/versions")] == [
        *("passed", "passed", "failed", None)
    ]


def test_a_version_is_never_its_own_baseline(service, kind):
    repository = Repository(service, kind, "production")
    for width in (10, 12):
        repository.upload(dense(width))
    repository.promote("2")
    assert repository.judge("2") == (False, "1")
    repository.promote("1")
    assert repository.judge("1") == (True, None)


def test_a_get_records_nothing(owner):
    owner.upload(dense())
    ok(owner.request("PUT", "/policy", data=policy("previous")), 200)
    ok(owner.request("GET", "/versions/1/check", headers={"User-Agent": "onnxray/0.1.0"}), 200)
    refused(owner.request("GET", "/versions/1/verdict"), 404, "verdict_not_found")


def test_a_base_branch_needs_its_pull_request(owner):
    assert "pull_request" in refused(owner.send(dense(), base_branch="main"), 422, "invalid_parameter")
