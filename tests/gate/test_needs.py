"""Which stages of a run a policy waits for."""

from types import SimpleNamespace

import pytest

from onnxray.gate import STARTER_POLICY, parse_policy, plan
from onnxray.gate.needs import needed_stages
from onnxray.report.runs import Latency, Ratio
from onnxray.report.stages import STAGES
from tests.gate.runs import compared_run, finding, output

EXPLAINING = {"self_checks", "suspects", "searches"}
SLOWDOWN = {"ratio", "latency_causes"}


def so_far(error=0.0, latency=None, ratio=None, findings=(), busy=False, outputs=1):
    run = compared_run(
        [output(cosine=1.0, error=error, agreement=1.0)], findings=[finding(*each) for each in findings]
    )
    run.latency_ms = latency and Latency(*latency, load=1, machine_busy=busy)
    run.outputs *= outputs
    run.against.latency_ratio = ratio and Ratio(*ratio)
    return run


@pytest.mark.parametrize(
    ("policy", "run", "stages"),
    [
        (STARTER_POLICY, so_far(), set()),
        (STARTER_POLICY, so_far(error=0.5), {"self_checks"}),
        (STARTER_POLICY, so_far(outputs=2), {"self_checks"}),
        ("run: {against: other}", so_far(), {"self_checks"}),
        ("run: {latency: {max: 10}}", so_far(latency=(20, 21), busy=True), {"latency", "profile"}),
        (STARTER_POLICY, so_far(findings=[("dead_output", "error")]), EXPLAINING),
        (STARTER_POLICY, so_far(findings=[("differs_from_expected", "warning")]), EXPLAINING),
        ("forbid: [{severity: warning, level: warn}]", so_far(), {"self_checks"}),
        ("forbid: [optimizer_mismatch]", so_far(), {"self_checks"}),
        ("forbid: [cut_short]", so_far(), set(STAGES)),
        ("forbid: [{severity: info}]", so_far(), set(STAGES)),
        ("run: {outputs: {max_relative_error: 10%}}", so_far(error=0.09), {"self_checks"}),
        ("run: {outputs: {max_relative_error: 10%, level: warn}}", so_far(error=0.11), EXPLAINING),
        ("run: {peak_memory: {max: 1MB}}", so_far(), set()),
        ("run: {latency: {max: 10}}", so_far(), {"latency"}),
        ("run: {latency: {max: 10}}", so_far(latency=(8, 9)), set()),
        ("run: {latency: {max: 10}}", so_far(latency=(9, 11)), {"latency"}),
        ("run: {latency: {max: 10}}", so_far(latency=(20, 21)), {"latency", *SLOWDOWN}),
        ("run: {latency: {max_increase: 20%}}", so_far(), {"ratio"}),
        ("run: {latency: {max_increase: 20%}}", so_far(ratio=(1.1, 1.0, 1.19)), set()),
        ("run: {latency: {max_increase: 20%}}", so_far(ratio=(1.1, 1.0, 1.21)), {"ratio"}),
        ("run: {latency: {max_increase: 20%}}", so_far(ratio=(1.5, 1.4, 1.6)), SLOWDOWN),
    ],
)
def test_the_stages_that_a_policy_needs(policy, run, stages):
    [planned] = plan(parse_policy(policy), SimpleNamespace(inputs=[])).runs
    assert needed_stages(planned, run) == stages
