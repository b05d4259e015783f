"""One verdict for a release. `pair(words)` has 32 + 4 * words parameters, so 12 against 10 is 20% in the decoder."""

import onnx

from tests.bundles.parts import decoder, encoder, pair, reading
from tests.service.test_bundles import release
from tests.support import decoders
from tests.support.stack import ok, refused, unique

RULE = "decoder:limits.parameter_count.max_increase"
GROWTH = "limits: {parameter_count: {max_increase: 5%}}\n"


class Repository:
    """Builds as a CI job makes them: an upload, then a recorded verdict."""

    def __init__(self, service, policy):
        self.service, self.name, self.policy = service, unique(), policy
        self.path = f"/bundles/{self.name}"

    def build(self, files, **params):
        params = {"commit": unique("c")[2:], "branch": "main"} | params
        self.last = f"{self.path}/versions/{release(self.service, self.name, files, **params)['version']}"
        answer = self.service.request("POST", f"{self.last}/check?record=true", data=self.policy)
        self.verdict = ok(answer, 200)
        return self.failed(), self.verdict["baseline"]

    def pull_request(self, files, **params):
        return self.build(files, **{"branch": "main", "pull_request": 1, "base_branch": "main"} | params)

    def failed(self):
        return [result["rule"] for result in self.verdict["results"] if result["status"] == "failed"]

    def result(self, rule):
        return next(result for result in self.verdict["results"] if result["rule"] == rule)

    def worded(self, form):
        return self.service.request("GET", f"{self.last}/verdict", params={"format": form})

    def accept(self, **body):
        return self.service.request("POST", f"{self.last}/acceptances", json={"reason": "More words", **body})


def test_a_regression_an_acceptance_a_merge_and_a_broken_main(service):
    repository = Repository(service, f"baseline: auto\n{GROWTH}")
    assert repository.build(pair(10)) == ([], None)
    assert repository.pull_request(pair(12)) == ([RULE], "1")
    comment = repository.worded("comment").text
    assert "decoder: Parameters: up 8 (20%)" in comment and "Parts: 1 changed, 1 unchanged" in comment
    assert repository.result(RULE)["causes"]
    page = service.request("GET", service.get(repository.last)["links"]["dashboard"])
    assert page.status_code == 200 and RULE in page.text

    refused(repository.accept(rules=["limits.macs.max"]), 422, "invalid_body")
    assert ok(repository.accept(lasting=True), 201)["rules"] == [RULE]
    assert service.get(repository.last)["verdict"] == "passed"
    assert repository.pull_request(pair(13)) == ([RULE], "1")
    assert repository.pull_request(pair(12), commit="fast") == ([], "1")
    assert repository.build(pair(12), commit="fast") == ([], "1")  # The same release, now main's.
    assert repository.build(pair(20)) == ([RULE], "4")
    assert repository.build(pair(12)) == ([], "4")
    assert repository.worded("comment").headers["Onnxray-Notable"] == "false"


def test_a_part_is_compared_with_that_of_the_baseline_release(service):
    repository = Repository(service, f"baseline: branch:main\n{GROWTH}")
    repository.build(pair(10))
    # The encoder's growth fails the release, so its decoder, which passes by itself, is no baseline either.
    repository.build(pair(8, encoder=encoder(5)))
    service.upload(f"{repository.name}.decoder", decoder(2), branch="main")
    assert repository.build(pair(10)) == ([], "1")
    part = f"/models/{repository.name}.decoder/versions/4/check"
    assert ok(service.request("POST", part, data="baseline: auto"), 200)["baseline"] == "1"


def test_a_stored_policy_with_an_alias_and_a_verdict_that_stays(service, name):
    path, text = f"/bundles/{name}", f"baseline: production  # What ships.\n{GROWTH}"
    ok(service.request("PUT", f"{path}/policy", data=text), 200)
    assert service.request("GET", f"{path}/policy?format=text").text == text
    refused(
        service.request("PUT", f"{path}/policy", data=text, headers={"If-Match": '"x"'}),
        412,
        "policy_changed",
    )
    for words in (10, 12, 12):
        release(service, name, pair(words), commit=unique())
    assert "names no analysed version" in service.get(f"{path}/versions/3/check")["results"][0]["message"]
    ok(service.request("PUT", f"{path}/aliases/production", json={"version": "1"}), 200)
    recorded = ok(service.request("POST", f"{path}/versions/3/verdict"), 200)
    assert (recorded["passed"], recorded["baseline"]) == (False, "1")
    ok(service.request("PUT", f"{path}/aliases/production", json={"version": "3"}), 200)
    assert service.get(f"{path}/versions/3/check")["baseline"] == "1"
    ok(service.request("DELETE", f"{path}/policy"), 204)
    assert service.get(f"{path}/versions/3/verdict") == recorded
    by_default = service.get(f"{path}/versions/3/check")["results"]
    assert {result["rule"].partition(":")[2] for result in by_default} == {"forbid.severity.error"}


def test_totals_patterns_and_parts_that_come_and_go(service):
    first = pair(decoder_int8=decoder(5))
    size = sum(map(len, first.values()))
    policy = f"""
    forbid: breaking_change
    total: {{file_bytes: {size}, parameter_count: {{max_increase: 10%}}}}
    parts: {{"*_int8": {{limits: {{parameter_count: 20}}}}}}
    """
    repository = Repository(service, policy)
    assert repository.build(first) == ([], None)
    totals = ["total.file_bytes.max", "total.parameter_count.max_increase"]
    failed, _ = repository.build(pair(11, decoder_q4=decoder(20)))
    breaks = ["decoder:forbid.breaking_change", "decoder_int8:forbid.breaking_change"]
    assert failed == [*breaks, *totals, "parts[*_int8]"]
    causes = repository.result(totals[1])["causes"]
    assert [(each["message"].partition(":")[0], each["amount"]) for each in causes] == [
        ("decoder_q4", 80),
        ("decoder", 4),
    ]
    comment = repository.worded("comment").text
    assert comment.count("The part was removed") == 1 and "Breaking changes" not in comment
    assert ok(repository.accept(rules=failed), 201)["rules"] == failed

    diff = service.get(f"{repository.path}/diff", base="1", head="2")
    assert (diff["added"], diff["removed"], diff["file_bytes"]["base"]) == (
        ["decoder_q4"],
        ["decoder_int8"],
        size,
    )
    assert [each["change"] for each in diff["parts"]] == ["removed", "added", "changed", "unchanged"]
    assert diff["breaking"][0].startswith("decoder_int8: The part was removed")
    own = service.get("/diff", base=f"{repository.name}.decoder@1", head=f"{repository.name}.decoder@2")
    assert diff["parts"][2]["headline"] == own["headline"]
    assert "decoder_int8:limits.parameter_count.max" in repository.build(pair(decoder_int8=decoder(6)))[0]


def test_parts_that_do_not_fit_and_a_total_that_lacks_a_file(service):
    repository = Repository(service, "total: {file_bytes: 1MB}")
    failed, _ = repository.build(pair(encoder=encoder(6), other=reading("absent.bin")))
    assert failed == ["fit", "total.file_bytes.max"]
    assert '"hidden" of encoder (float32 [batch, 6])' in repository.result("fit")["message"]
    assert [each["code"] for each in service.get(repository.last)["findings"]] == ["parts_do_not_fit"]
    assert repository.worded("junit").text.count("<failure") == 2


def test_a_scenario_applies_to_the_parts_that_have_its_sizes(service):
    scenario = "scenarios: {long: {dims: {%s: 100}, limits: {macs: 4000}}}"
    repository = Repository(service, scenario % "tokens")
    assert repository.build(pair(10))[0] == []
    assert [result["rule"] for result in repository.verdict["results"]] == [
        "decoder:scenarios.long.limits.macs.max",
        "fit",
    ]
    assert repository.build(pair(11))[0] == ["decoder:scenarios.long.limits.macs.max"]
    repository.policy = scenario % "tokns"
    assert len(repository.build(pair(10))[0]) == 2


def test_prefill_and_decode_apply_to_the_parts_that_serve_them(service):
    both_steps = decoders.decoder()
    proto = onnx.load_from_string(both_steps)
    proto.graph.input[0].type.tensor_type.shape.dim[1].dim_value = 1
    one_token = proto.SerializeToString()
    repository = Repository(
        service, "scenarios: {prefill: {limits: {macs: 1G}}, decode: {limits: {macs: 1G}}}"
    )

    assert repository.build({"merged.onnx": both_steps, "step.onnx": one_token})[0] == []
    assert {result["rule"] for result in repository.verdict["results"]} == {
        "merged:scenarios.prefill.limits.macs.max",
        "merged:scenarios.decode.limits.macs.max",
        "step:scenarios.decode.limits.macs.max",
    }
    lost_its_prefill = {"merged.onnx": one_token, "other.onnx": both_steps}
    assert repository.build(lost_its_prefill)[0] == ["merged:scenarios.prefill.limits.macs.max"]
    assert repository.build({"step.onnx": one_token})[0] == ["step:scenarios.prefill.limits.macs.max"]


def test_a_target_that_a_pattern_lists_cannot_be_deleted(service, name):
    ok(service.request("PUT", f"/targets/{name}", json={"ops": ["MatMul"]}), 201)
    ok(service.request("PUT", f"/bundles/{name}/policy", data=f"parts: {{a: {{targets: [{name}]}}}}"), 200)
    refused(service.request("DELETE", f"/targets/{name}"), 409, "target_in_use")
    ok(service.request("DELETE", f"/bundles/{name}"), 204)
    ok(service.request("DELETE", f"/targets/{name}"), 204)


def test_a_policy_warns_of_what_a_pattern_names_and_for_which_part(service, name):
    def warnings():
        text = "parts: {dec*: {run: {runner: absent-phone, samples: words}}}"
        return ok(service.request("PUT", f"/bundles/{name}/policy", data=text), 200)["warnings"]

    no_runner = 'run: there is no runner "absent-phone".'
    assert warnings() == ['run: there is no sample set "words" yet.', no_runner]
    release(service, name, pair())
    assert warnings() == [f'run: there is no sample set "words" for {name}.decoder yet.', no_runner]


def test_only_an_acceptance_of_the_release_passes_it(service):
    repository = Repository(service, GROWTH)
    repository.build(pair(10))
    assert repository.build(pair(12), commit="wider") == ([RULE], "1")
    part = f"/models/{repository.name}.decoder/versions/2"
    body = {"reason": "More words", "rules": ["limits.parameter_count.max_increase"]}
    assert "decoder:RULE" in refused(
        service.request("POST", f"{part}/acceptances", json=body), 409, "part_of_bundle"
    )

    # A part can have a verdict of its own, and then its acceptance is about that alone.
    assert not ok(service.request("POST", f"{part}/check?record=true", data=GROWTH), 200)["passed"]
    ok(service.request("POST", f"{part}/acceptances", json=body), 201)
    assert service.get(f"{part}/verdict")["passed"]
    assert repository.build(pair(12), commit="wider") == ([RULE], "1")
    ok(repository.accept(), 201)
    assert repository.build(pair(12), commit="wider") == ([], "1")
    assert [each["rules"] for each in service.items(f"{repository.last}/acceptances")] == [[RULE]]
