import msgspec
import pytest
from msgspec.structs import replace

from onnxray.gate import (
    Acceptance,
    Baseline,
    Breach,
    Missing,
    Verdict,
    Why,
    apply_acceptances,
    breaches_of,
    check,
    parse_policy,
)
from onnxray.report.compatibility import Compatibility, Issue
from tests.compare.reports import report_of
from tests.gate.runs import compared_run, finding, output, sound_run

MODEL = "g (float[N,2] x) => (float[N,2] y) <float[2,2] w = {1, 2, 3, 4}> { y = MatMul(x, w) }"


@pytest.fixture(scope="module")
def judge():
    base = report_of(MODEL)  # It has 4 MACs.

    def verdict(policy, run=None, model=None, findings=(), blocked=(), **figures):
        head = report_of(model) if model else base
        issues = [Issue(0, "n", op_type, "No kernel.", None, [0]) for op_type in blocked]
        target = Compatibility("npu", "blocked", "documented", 0, 0, 1, issues)
        summary = replace(head.summary, **figures)
        head = replace(head, summary=summary, findings=list(findings), compatibility=[target])
        checked = check(parse_policy(policy), head, Baseline("1", base), runs=[run] if run else [])
        return msgspec.json.decode(msgspec.json.encode(checked), type=Verdict)

    return verdict


def lasting(verdict):
    rules = [result.rule for result in verdict.results if result.status == "failed"]
    assert rules
    return Acceptance("Intended", rules, "ci", breaches_of(verdict, rules))


def test_a_recorded_verdict_is_marked_again_with_no_report(judge):
    failed = judge("limits: {macs: 1, node_count: 5}")
    accepted = apply_acceptances(
        failed, [Acceptance("Wider", ["limits.macs.max", "limits.node_count.max"], "ci")]
    )
    assert (failed.passed, accepted.passed) == (False, True)
    assert accepted.headline == "Passed against baseline 1. Of 2 rules: 1 accepted, 1 passed."
    assert [(each.status, each.accepted_by) for each in accepted.results] == [
        ("accepted", "ci"),
        ("passed", None),
    ]
    assert apply_acceptances(accepted, []) == accepted


def dead(*places, count=None):
    return {"findings": [finding("dead_node", "warning", places, count)]}


def slower(value):
    return {"run": compared_run(ratio=(value, value - 0.05, value + 0.05))}


def cosine(value):
    return {"run": compared_run([output(cosine=value)])}


RENAMED, BOTH_RENAMED = MODEL.replace("x", "a"), MODEL.replace("x", "a").replace("y", "b")
GROWTH = "limits: {macs: {max_increase: 10%}}"
PARTIAL = {"macs_complete": False}


@pytest.mark.parametrize(
    ("policy", "accepted", "later", "covered"),
    [
        (GROWTH, {"macs": 8}, {"macs": 8}, True),
        (GROWTH, {"macs": 8}, {"macs": 7}, True),
        (GROWTH, {"macs": 8}, {"macs": 9}, False),
        ("limits: {macs: {min: 4}}", {"macs": 2}, {"macs": 3}, True),
        ("limits: {macs: {min: 4}}", {"macs": 2}, {"macs": 1}, False),
        (GROWTH, {"macs": None}, {"macs": None}, True),
        (GROWTH, {"macs": None}, {"macs": 5}, False),
        (GROWTH, {"macs": 8}, {"macs": None}, False),
        (GROWTH, PARTIAL, PARTIAL, True),
        (GROWTH, PARTIAL, PARTIAL | {"macs": 400}, False),
        ("forbid: [breaking_change]", {"model": BOTH_RENAMED}, {"model": RENAMED}, True),
        ("forbid: [breaking_change]", {"model": RENAMED}, {"model": BOTH_RENAMED}, False),
        ("forbid: [dead_node]", dead("a", "b"), dead("b"), True),
        ("forbid: [dead_node]", dead("a", "b"), dead("c"), False),
        ("forbid: [dead_node]", dead("a", count=30), dead("a", count=31), False),
        ("targets: [npu]", {"blocked": ["Erf", "Det"]}, {"blocked": ["Erf"]}, True),
        ("targets: [npu]", {"blocked": ["Erf"]}, {"blocked": ["Erf", "Det"]}, False),
        ("run: {latency: {max_increase: 10%}}", slower(1.3), slower(1.38), True),
        ("run: {latency: {max_increase: 10%}}", slower(1.3), slower(1.5), False),
        ("run: {latency: 5ms}", {"run": sound_run(10, 11)}, {"run": sound_run(12, 13)}, True),
        ("run: {latency: 5ms}", {"run": sound_run(10, 11)}, {"run": sound_run(20, 21)}, False),
        ("run: {outputs: {min_cosine: 0.99}}", cosine(0.95), cosine(0.9499), True),
        ("run: {outputs: {min_cosine: 0.99}}", cosine(0.95), cosine(0.94), False),
        (
            "run:",
            {"run": Missing(Why.GAP, "it is too large")},
            {"run": sound_run(findings=[finding("non_finite_output")])},
            False,
        ),
    ],
)
def test_a_lasting_acceptance_covers_only_what_is_no_worse(judge, policy, accepted, later, covered):
    verdict = judge(policy, **later)
    assert not verdict.passed
    assert apply_acceptances(verdict, [lasting(judge(policy, **accepted))]).passed == covered


def test_raising_the_limit_does_not_widen_an_acceptance(judge):
    acceptance = lasting(judge("limits: {macs: 10}", macs=20))
    assert not apply_acceptances(judge("limits: {macs: 15}", macs=24), [acceptance]).passed


def test_a_verdict_of_the_first_release_can_be_accepted_but_covers_nothing_later(judge):
    result = {"rule": "limits.macs.max", "passed": False, "status": "failed", "message": "Too many."}
    old = msgspec.convert(
        {"passed": False, "baseline": "1", "headline": "Failed.", "results": [result]}, Verdict
    )
    assert apply_acceptances(old, [Acceptance("Wider", ["limits.macs.max"])]).passed
    assert not apply_acceptances(judge("limits: {macs: 1}"), [lasting(old)]).passed


def test_rewording_a_breaking_change_voids_no_acceptance(judge):
    rule = "forbid.breaking_change"
    text = "g (float[{},2] x) => (float[N,2] y) {{ y = Relu(x) }}"
    verdict, other = (judge("forbid: [breaking_change]", model=text.format(size)) for size in (1, 2))
    acceptance = lasting(verdict)
    acceptance.breaches[rule] = msgspec.structs.replace(acceptance.breaches[rule], things=["Other words."])
    assert apply_acceptances(verdict, [acceptance]).passed
    assert not apply_acceptances(other, [acceptance]).passed


def test_a_stored_acceptance_of_breaking_changes_still_covers_them(judge):
    """Acceptances of 0.2.0 hold only these sentences. To reword one, migrate those that are stored."""
    changed = """g (double[1,2] x, float extra) => (double[1,3] z) <double[2,3] w = {1, 2, 3, 4, 5, 6}>
        { z = MatMul(x, w) }"""
    stored = [
        'Input "x" went from float32 to float64.',
        'Input "x" went from [N, 2] to [1, 2].',
        'Input "extra" was added.',
        'Output "y" was removed.',
    ]
    rule = "forbid.breaking_change"
    acceptance = Acceptance("Intended", [rule], "ci", {rule: Breach(things=stored)})
    verdict = judge("forbid: [breaking_change]", model=changed)
    assert not verdict.passed and apply_acceptances(verdict, [acceptance]).passed
