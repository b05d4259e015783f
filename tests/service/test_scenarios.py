"""Input values and scenarios in the service."""

import io

import numpy as np
import pytest
import sqlalchemy as sa

from onnxray.db import tables
from onnxray.registry.history.kinds import MODELS
from tests.service.samples import dense
from tests.support.decoders import POSITIONS, WIDTH, decoder, decoder_macs, flagged, paired
from tests.support.stack import ok, refused


@pytest.fixture(scope="module")
def rig(service_with_runs):
    return service_with_runs


def upload(rig, model, content, **params):
    return rig.upload(model, content, run=False, **params)


def scenarios(rig, model, ref="latest"):
    return {each["name"]: each for each in rig.items(f"/models/{model}/versions/{ref}/scenarios", wait=120)}


def macs(rig, model, ref="latest"):
    return {name: each["summary"]["macs"] for name, each in scenarios(rig, model, ref).items()}


def history(rig, model, scenario):
    return [point["macs"] for point in rig.items(f"/models/{model}/history", scenario=scenario, wait=120)]


def store_policy(rig, model, text):
    ok(rig.request("PUT", f"/models/{model}/policy", data=text), 200, 201)


def results(rig, model, policy, **params):
    path = f"/models/{model}/versions/latest/check"
    verdict = ok(rig.request("POST", path, data=policy, params=params), 200)
    return {result["rule"]: result for result in verdict["results"]}


def change_version(rig, model, label, table, **values):
    with rig.registry.database.write() as connection:
        model_id = connection.scalar(sa.select(tables.models.c.id).where(tables.models.c.name == model))
        version_id = MODELS.by_label(connection, model_id, label).id
        key = table.c.id if table is tables.versions else table.c.version_id
        connection.execute(sa.update(table).where(key == version_id).values(values))


def test_a_value_is_kept_inherited_and_used_by_runs(rig, name):
    first = rig.upload(name, flagged(), dim="batch=3", value="twice=true", run=False)["summary"]
    second = rig.upload(name, flagged())["summary"]
    assert (first["macs"], first["macs_complete"]) == (second["macs"], True) == (3 * 128, True)
    run = rig.get(f"/models/{name}/versions/2/runs/latest", wait=120)
    assert (run["outcome"], run["values"], run["macs"]) == ("ran", {"twice": True}, 3 * 128)

    again = f"/models/{name}/versions/1/reanalyze"
    summary = ok(rig.request("POST", again, params={"value": "twice=false", "wait": 60}), 200)["summary"]
    assert (summary["macs"], summary["values"]) == (64, {"twice": False})
    assert "INPUT=VALUE" in refused(rig.send(name, flagged(), value="twice"), 422, "invalid_parameter")

    rig.upload(name, flagged("renamed"))
    assert rig.get(f"/models/{name}/versions/3/runs/latest", wait=120)["outcome"] == "ran"


def test_a_model_with_a_cache_gets_prefill_and_decode_beside_its_own_figures(rig, name):
    ok(rig.send(name, decoder(), run=False), 202)
    found = scenarios(rig, name)
    assert {name: each["summary"]["macs"] for name, each in found.items()} == {
        "prefill": decoder_macs(POSITIONS, 0),
        "decode": decoder_macs(1, POSITIONS - 1),
    }
    decode = found["decode"]
    assert (decode["source"], decode["status"]) == ("automatic", "succeeded")
    assert decode["dims"] == {"batch": 1, "new": 1, "past": POSITIONS - 1}
    assert decode["summary"]["kv_cache_bytes_per_token"] == WIDTH * 4
    assert rig.get(f"/models/{name}/versions/1")["summary"]["macs"] == decoder_macs(1, 1)

    upload(rig, name, dense())
    assert scenarios(rig, name) == {}
    assert history(rig, name, "decode") == [None, decoder_macs(1, POSITIONS - 1)]
    answer = rig.request("GET", f"/models/{name}/history?scenario=decod")
    assert "decode" in refused(answer, 404, "scenario_not_found")


def test_a_redefined_scenario_shows_no_old_figures(rig, name):
    upload(rig, name, decoder())
    store_policy(rig, name, "scenarios: {decode: {dims: {new: 1, past: 9}}, prefill: {limits: {macs: 1G}}}")
    upload(rig, name, decoder(projections=2))
    assert macs(rig, name) == {"prefill": decoder_macs(POSITIONS, 0, 2), "decode": decoder_macs(1, 9, 2)}
    assert history(rig, name, "decode") == [decoder_macs(1, 9, 2), decoder_macs(1, 9)]

    change_version(rig, name, "1", tables.versions, files_since=None)
    assert macs(rig, name, "1")["decode"] == decoder_macs(1, 9)
    store_policy(rig, name, "scenarios: {decode: {dims: {new: 1, past: 19}}}")
    assert history(rig, name, "decode") == [decoder_macs(1, 19, 2), None]
    old = scenarios(rig, name, "1")["decode"]
    assert (old["summary"], old["status"], old["error"]["code"]) == (None, "failed", "files_dropped")
    [result] = results(
        rig, name, "scenarios: {decode: {dims: {past: 5}, limits: {macs: {max_increase: 9G}}}}"
    ).values()
    assert result["status"] == "failed" and "dropped" in result["message"]


def test_a_reanalysis_or_the_same_upload_computes_the_figures_again(rig, name):
    content = decoder()
    upload(rig, name, content)
    expected = macs(rig, name)
    failure = {"figures": None, "error_code": "scenario_crashed", "error_message": "It was cut short."}
    change_version(rig, name, "1", tables.scenario_figures, **failure)
    assert scenarios(rig, name)["decode"]["error"]["code"] == "scenario_crashed"
    upload(rig, name, content)
    assert macs(rig, name) == expected

    with rig.registry.database.read() as connection:
        stale = connection.scalar(
            sa.select(tables.scenario_figures.c.figures).where(tables.scenario_figures.c.figures.is_not(None))
        )
    stale.summary.macs = 1
    change_version(rig, name, "1", tables.scenario_figures, figures=stale)
    ok(rig.request("POST", f"/models/{name}/versions/1/reanalyze?dim=batch=4"), 200, 202)
    assert macs(rig, name) == expected


def test_a_builds_policy_compares_at_the_same_sizes_and_can_be_accepted(rig, name):
    policy = (
        "baseline: '1'\nscenarios: {long: {dims: {new: 2, past: 30}, limits: {macs: {max_increase: 5%}}}}"
    )
    rule = "scenarios.long.limits.macs.max_increase"
    upload(rig, name, decoder(), dim="new=7")
    upload(rig, name, decoder(projections=2), dim="new=3")
    breach = results(rig, name, policy, record=True)[rule]["breach"]
    assert (breach["value"], breach["limit"]) == (decoder_macs(2, 30, 2), int(decoder_macs(2, 30) * 1.05))
    assert scenarios(rig, name)["long"]["source"] == "build"
    assert history(rig, name, "long") == [decoder_macs(2, 30, 2), decoder_macs(2, 30)]

    body = {"reason": "A second projection.", "rules": [rule], "lasting": True}
    ok(rig.request("POST", f"/models/{name}/versions/2/acceptances", json=body), 201)
    change_version(rig, name, "1", tables.versions, files_since=None)
    upload(rig, name, decoder(projections=2))
    assert results(rig, name, policy)[rule]["status"] == "accepted"
    upload(rig, name, decoder(projections=3))
    assert results(rig, name, policy)[rule]["status"] == "failed"


def test_a_stored_policy_warns_of_samples_that_are_missing(rig, name):
    upload(rig, name, decoder())
    answer = rig.request("PUT", f"/models/{name}/policy", data="scenarios: {chat: {samples: talk}}")
    assert ok(answer, 200, 201)["warnings"] == ['scenarios.chat: there is no sample set "talk" yet.']
    assert scenarios(rig, name)["chat"]["error"]["code"] == "no_sizes"


def test_the_gate_says_what_it_waits_for(rig, name):
    upload(rig, name, paired())
    policy = "scenarios: {odd: {dims: {left: 2, right: 3}, limits: {macs: {max: 1G, allow_partial: true}}}}"
    answer = rig.request("POST", f"/models/{name}/versions/1/check?wait=0", data=policy)
    assert '"odd"' in refused(answer, 429, "run_pending")
    [result] = results(rig, name, policy).values()
    assert result["status"] == "failed" and "cannot run" in result["message"]


def test_a_builds_own_samples_stand_in_for_a_scenarios_default(rig, name):
    upload(rig, name, decoder())
    buffer = io.BytesIO()
    np.savez(buffer, input_ids=np.zeros((2, 5), np.int64), past_key=np.zeros((2, 6, WIDTH), np.float32))
    ok(rig.request("PUT", f"/models/{name}/samples/pushed", data=buffer.getvalue()), 201)
    ok(rig.request("DELETE", f"/models/{name}/versions/1"), 204)
    upload(rig, name, decoder(), samples="pushed", version="1")
    store_policy(rig, name, "scenarios: {chat: {samples: default}}")
    assert macs(rig, name)["chat"] == decoder_macs(5, 6, batch=2)


def test_a_scenario_is_run_at_its_own_sizes(rig, name):
    upload(rig, name, decoder(), dim=["batch=4", "new=3"])
    buffer = io.BytesIO()
    np.savez(buffer, input_ids=np.zeros((2, 5), np.int64), past_key=np.zeros((2, 6, WIDTH), np.float32))
    ok(rig.request("PUT", f"/models/{name}/samples/default", data=buffer.getvalue()), 201)
    policy = """
        scenarios: {short: {dims: {new: 2, past: 3}}, chat: {samples: default}, typo: {dims: {pats: 3}}}
        run: [{scenario: short}, {scenario: chat}, {scenario: typo}]
    """
    store_policy(rig, name, policy)
    assert macs(rig, name)["chat"] == decoder_macs(5, 6, batch=2)
    statuses = {rule: result["status"] for rule, result in results(rig, name, policy).items()}
    assert [rule for rule in statuses if statuses[rule] != "passed"] == [
        "scenarios.typo",
        "run[scenario=typo]",
    ]

    runs = f"/models/{name}/versions/1/runs"
    ok(rig.request("POST", f"{runs}?wait=120", json={"scenario": "decode"}), 201)
    assert {run["scenario"]: (run["samples"], run["macs"]) for run in rig.items(runs)} == {
        "short": (None, decoder_macs(2, 3)),
        "chat": ("default", decoder_macs(5, 6, batch=2)),
        "decode": (None, decoder_macs(1, POSITIONS - 1)),
    }
    refused(rig.request("POST", runs, json={"scenario": "shrot"}), 404, "scenario_not_found")
    refused(rig.request("POST", runs, json={"scenario": "typo"}), 422, "scenario_does_not_fit")
    assert rig.request("POST", runs, json={"scenario": "short", "dims": {"new": 1}}).status_code == 422
