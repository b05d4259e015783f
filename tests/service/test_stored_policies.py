"""The stored policy of a model, and of a bundle."""

import io
import json

import numpy as np
import pytest

from onnxray.db import tables
from onnxray.gate import STARTER_POLICY
from tests.service.samples import dense
from tests.support.stack import ok, refused, unique

TYPED = "# Phones are small.\nlimits:\n  file_bytes: 100MB   # The store's limit.\n"


@pytest.fixture
def policy(owner):
    owner.upload(dense(), branch="main")
    return f"{owner.url}/policy"


def test_the_text_stays_as_it_was_typed(service, owner, policy):
    ok(service.request("PUT", policy, data=TYPED.encode("utf-16")), 200)
    assert service.request("GET", policy, params={"format": "text"}).text == TYPED
    assert service.get(policy)["limits"]["file_bytes"]["max"] == 100_000_000
    assert "file_bytes: 100MB   # The store" in service.request("GET", f"{service.url}{owner.url}").text


def test_a_second_editor_does_not_overwrite_the_first(service, policy):
    def put(text, **headers):
        return service.request(
            "PUT", policy, data=text, headers={k.replace("_", "-"): v for k, v in headers.items()}
        )

    refused(put(TYPED, If_Match='"absent"'), 412, "policy_changed")
    revision = put(TYPED, If_None_Match="*").headers["ETag"]
    refused(put("forbid: [dead_node]", If_None_Match="*"), 412, "policy_changed")
    assert service.request("GET", policy).headers["ETag"] == revision
    ok(put(TYPED + "# Only a comment.\n", If_Match=revision), 200)
    refused(put("forbid: [dead_node]", If_Match=revision), 412, "policy_changed")
    refused(service.request("DELETE", policy, headers={"If-Match": revision}), 412, "policy_changed")
    assert service.get(policy)["forbid"] == []


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("baseline: prevous", "Did you mean previous?"),
        ("baseline: branch:mian", "Did you mean branch:main?"),
        ("run: {samples: photos}", '"photos"'),
        ("scenarios: {long: {samples: essays, limits: {macs: 1G}}}", '"essays"'),
        ("run: {runner: absent-phone}", '"absent-phone"'),
        ("run: {against: absent-model, outputs: {min_cosine: 0.9}}", '"absent-model"'),
    ],
)
def test_a_name_that_means_nothing_yet_is_saved_with_a_warning(service, policy, text, words):
    answer = ok(service.request("PUT", policy, data=text), 200)
    assert [words in warning for warning in answer["warnings"]] == [True]
    assert ok(service.request("PUT", policy, json=answer), 200) == answer


@pytest.mark.parametrize("text", ["baseline: branch:main", "baseline: '1'", STARTER_POLICY])
def test_a_sound_policy_gets_no_warning(service, policy, text):
    assert "warnings" not in ok(service.request("PUT", policy, data=text), 200)


def test_a_warning_ends_once_the_samples_and_the_alias_exist(service, owner, policy):
    text = "baseline: production\nrun: {samples: ones}"
    assert len(ok(service.request("PUT", policy, data=text), 200)["warnings"]) == 2
    samples = io.BytesIO()
    np.savez(samples, x=np.ones((1, 8), np.float32))
    ok(service.request("PUT", f"/models/{owner.model}/samples/ones", data=samples.getvalue()), 200, 201)
    ok(owner.request("PUT", "/aliases/production", json={"version": "1"}), 200)
    assert "Did you mean production?" in service.request("PUT", policy, data="baseline: prodution").text
    assert "warnings" not in ok(service.request("PUT", policy, data=text), 200)


def test_a_target_stays_while_a_policy_lists_it(service, owner, policy):
    target = unique("npu")
    ok(service.request("PUT", f"/targets/{target}", data="ops: [MatMul, Relu]"), 201)
    ok(service.request("PUT", policy, data=f"targets: [{target}]"), 200)
    assert owner.name in refused(service.request("DELETE", f"/targets/{target}"), 409, "target_in_use")
    ok(service.request("DELETE", policy), 204)
    ok(service.request("DELETE", f"/targets/{target}"), 204)


@pytest.mark.parametrize("text", ["limits: {macs: {max_increase: 1e39%}}", 'baseline: "\\U99999999"'])
def test_a_policy_that_could_not_be_read_back_is_refused(service, policy, text):
    refused(service.request("PUT", policy, data=text), 422, "invalid_policy")
    refused(service.request("GET", policy), 404, "policy_not_found")


def test_such_a_policy_breaks_no_page_if_it_is_stored_already(service, owner, policy):
    owner.upload(dense(8))
    stored = {
        "baseline": "auto",
        "limits": {"macs": {"max_increase": f"{10**39}%"}},
        "targets": [],
        "forbid": [],
    }
    table = tables.metadata.tables[f"{owner.kind}s"]
    with service.registry.database.write() as connection:
        connection.execute(
            table.update()
            .where(table.c.name == owner.name)
            .values(policy=stored, policy_text=json.dumps(stored))
        )
    assert service.get(f"{owner.url}/versions/2/check")["passed"]
    assert service.get(policy)["limits"]["macs"]["max_increase"].endswith("0%")
    tabs = ("/versions/2/changes", "/versions/2/gate") if owner.kind == "model" else ()
    for page in ("", "/versions/2", *tabs):
        assert service.request("GET", f"{service.url}{owner.url}{page}").status_code == 200


def test_a_policy_can_be_stored_before_the_first_upload(owner):
    refused(owner.request("PUT", "/policy", data="limits: 3"), 422, "invalid_policy")
    refused(owner.request("GET", ""), 404, f"{owner.kind}_not_found")
    ok(owner.request("PUT", "/policy", data="limits: {parameter_count: 1}"), 200)
    owner.upload(dense())
    assert not ok(owner.request("GET", "/versions/latest/check"), 200)["passed"]
