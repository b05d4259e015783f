"""Scenarios in a policy, and limits at assumed sizes, through `onnxray check`."""

import json

import msgspec
import pytest
from click.testing import CliRunner

from onnxray.cli.local.check import command
from onnxray.gate import STARTER_POLICY, Policy, PolicyError, parse_policy
from onnxray.gate.rule_names import check_rule_name
from tests.support.decoders import POSITIONS, decoder, decoder_macs, flagged, paired


@pytest.fixture
def results(tmp_path):
    def check(policy, model, baseline=None, options=()):
        (tmp_path / "policy.yaml").write_text(policy)
        (tmp_path / "head.onnx").write_bytes(model)
        arguments = [tmp_path / "head.onnx", "--policy", tmp_path / "policy.yaml", "--json", *options]
        if baseline is not None:
            (tmp_path / "base.onnx").write_bytes(baseline)
            arguments += ["--baseline", tmp_path / "base.onnx"]
        outcome = CliRunner().invoke(command, list(map(str, arguments)), catch_exceptions=False)
        verdict = json.loads(outcome.stdout)
        assert outcome.exit_code == (0 if verdict["passed"] else 1)
        for result in verdict["results"]:
            check_rule_name(result["rule"])
        return verdict["results"]

    return check


def test_a_policy_with_scenarios_reads_back_the_same():
    policy = parse_policy("""
        scenarios:
          decode:
            dims: {new: 1, "past + new": 2048}
            shapes: {x: 1x3x8, y: [2, 4], z: []}
            values: {flag: true, scale: 0.5, size: [2, 3], word: en}
            samples: chat
            limits: {macs: 250M, working_memory_bytes: 256MB}
          prefill:
        run: {scenario: prefill}
    """)
    decode = policy.scenarios["decode"]
    assert decode.shapes == {"x": [1, 3, 8], "y": [2, 4], "z": []}
    assert decode.values == {"flag": True, "scale": 0.5, "size": [2, 3], "word": "en"}
    assert (decode.dims["past + new"], decode.limits["working_memory_bytes"].max) == (2048, 256_000_000)
    assert (
        parse_policy(msgspec.json.encode(policy))
        == msgspec.convert(msgspec.to_builtins(policy), Policy)
        == policy
    )


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("scenarios: {decoed: {limits: {macs: 1G}}}", "scenarios.decoed: there are no sizes"),
        ("scenarios: {decoed: null}", "scenarios.decoed: there are no sizes"),
        ("scenarios: {a: {dim: {n: 1}}}", 'scenarios.a: unknown key "dim"'),
        ("scenarios: {a: {dims: {n: -1}}}", "scenarios.a.dims.n: '-1' is not a whole number"),
        ("scenarios: {a: {dims: {n: }}}", "scenarios.a.dims.n: the value is missing"),
        ("scenarios: {a: {dims: {n=1}}}", "with a colon"),
        ("scenarios: {a: {dims: {n: 2,047}}}", '"047" is not a name'),
        ("scenarios: {a: {dims: [1]}}", 'scenarios.a.dims: expected lines of "name: value"'),
        ("scenarios: {a: {values: {v: [[1]]}}}", "scenarios.a.values.v: expected one value"),
        ("scenarios: {a.b: {dims: {n: 1}}}", '"a.b" is not a name'),
        ("scenarios: {decode: {limits: {mac: 1}}}", 'scenarios.decode.limits: unknown metric "mac"'),
        ("scenarios: [decode]", "scenarios: expected lines"),
        ("run: {scenario: decoed}", 'run.scenario: unknown scenario "decoed"'),
    ],
)
def test_a_mistake_is_named_with_its_place(text, words):
    with pytest.raises(PolicyError) as error:
        parse_policy(text)
    assert words in str(error.value)


@pytest.mark.parametrize(("excess", "status"), [(0, "passed"), (1, "failed")])
def test_limits_alone_use_the_automatic_sizes(results, excess, status):
    limit = decoder_macs(1, POSITIONS - 1) - excess
    [result] = results(f"scenarios: {{decode: {{limits: {{macs: {limit}}}}}}}", decoder())
    assert (result["rule"], result["status"]) == ("scenarios.decode.limits.macs.max", status)
    assert result["causes"] == []  # The report's nodes are at other sizes.


def test_a_relative_limit_takes_the_baseline_at_the_same_sizes(results):
    policy = "scenarios: {long: {dims: {new: 4, past: 30}, limits: {macs: {max_increase: 0}}}}"
    [result] = results(policy, decoder(projections=2), decoder())
    assert (result["breach"]["value"], result["breach"]["limit"]) == (
        decoder_macs(4, 30, 2),
        decoder_macs(4, 30),
    )
    assert results(policy, decoder())[0]["status"] == "skipped"
    [renamed] = results(policy, decoder(), decoder(past="past_length"))
    assert renamed["breach"]["unchecked"] and '"past_key" is [1, 1, 8] there' in renamed["message"]


@pytest.mark.parametrize(
    ("scenario", "model", "words"),
    [
        ("a: {dims: {batch: 1, new: 1, past: 5, pats: 9}, LIMITS}", decoder, "pats"),
        ("a: {dims: {pats: 9}}", decoder, "pats"),
        ("a: {values: {twise: true}, LIMITS}", flagged, "twise"),
        ("a: {dims: {left: 2, right: 3}, LIMITS}", paired, "cannot run"),
        ("a: {samples: chat, LIMITS}", decoder, "chat"),
        ("decode: {LIMITS}", paired, "no automatic scenario"),
    ],
)
def test_sizes_that_do_not_fit_never_pass(results, scenario, model, words):
    scenario = scenario.replace("LIMITS", "limits: {macs: {max: 1G, allow_partial: true}}")
    [result] = results(f"scenarios: {{{scenario}}}", model())
    assert result["status"] == "failed" and words in result["message"]


def test_values_choose_a_branch(results):
    policy = "{limits: {macs: 1}, scenarios: {once: {values: {twice: false}, limits: {macs: 1}}}}"
    found = results(policy, flagged(), options=["--value", "twice=true"])
    assert [result["breach"]["value"] for result in found] == [128, 64]


def test_a_limit_that_an_unset_flag_leaves_unchecked_says_how_to_set_it(results):
    policy = "{limits: {macs: 1k, node_count: 1}, scenarios: {a: {dims: {batch: 2}, limits: {macs: 1k}}}}"
    macs, nodes, in_scenario = results(policy, flagged())
    assert macs["status"] == "failed" and "--value twice=false" in macs["message"]
    assert in_scenario["status"] == "failed" and "scenarios.a.values" in in_scenario["message"]
    assert "--value" not in nodes["message"]
    [with_value] = results("limits: {macs: 1k}", flagged(), options=["--value", "twice=false"])
    assert with_value["status"] == "passed" and "--value" not in with_value["message"]


def test_a_run_takes_a_scenario(results):
    [result] = results("run: {scenario: decode}", decoder())
    assert (result["rule"], result["status"]) == ("run[scenario=decode]", "passed")
    assert 'in the scenario "decode"' in result["message"]


def test_a_maximum_that_holds_only_at_assumed_sizes_is_unchecked(results):
    policy = "limits: {peak_activation_bytes: 150MB, file_bytes: 1MB, macs: {min: 1}}"
    found = results(policy, decoder())
    assert [result["status"] for result in found] == ["failed", "passed", "passed"]
    assert found[0]["breach"]["unchecked"]
    assert "No size was given for new, past" in found[0]["message"] and "--dim" in found[0]["message"]
    sized = results(policy, decoder(), options=["--dim", "new=1", "--dim", "past=30"])
    assert {result["status"] for result in sized} == {"passed"}
    [partly] = results("scenarios: {a: {dims: {new: 1}, limits: {macs: 1G}}}", decoder())
    assert partly["status"] == "failed" and "scenarios.a.dims" in partly["message"]
    [allowed] = results("limits: {macs: {max: 1G, allow_partial: true}}", decoder())
    assert allowed["status"] == "warning"


def test_a_relative_limit_at_assumed_sizes_warns_only_if_the_figure_moved(results):
    [moved] = results("limits: {macs: {max_increase: 500%}}", decoder(projections=2), decoder())
    assert moved["status"] == "warning"
    assert {result["status"] for result in results(STARTER_POLICY, decoder(), decoder())} == {"passed"}
