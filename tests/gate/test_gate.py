import msgspec
import pytest

from onnxray.analysis import engine
from onnxray.gate import Acceptance, Baseline, apply_acceptances, check, parse_policy
from onnxray.report.compatibility import Compatibility
from tests.compare.reports import report_of
from tests.support.dynamic_models import detector, recogniser

MODEL = "g (float[N,2] x) => (float[N,2] y) <float[2,2] w = {1, 2, 3, 4}> { y = MatMul(x, w) }"


@pytest.fixture(scope="module")
def report():
    return report_of(MODEL)


def with_summary(report, **figures):
    return msgspec.structs.replace(report, summary=msgspec.structs.replace(report.summary, **figures))


def judge(policy, report, base=None, **options):
    verdict = check(parse_policy(policy), report, base and Baseline("7", base), **options)
    [result] = verdict.results
    assert verdict.passed == (result.status != "failed")
    assert verdict.baseline == ("7" if base else None)
    return result


@pytest.mark.parametrize(
    ("limit", "size", "status"),
    [
        ("max: 1kB", 1000, "passed"),
        ("max: 1kB", 1001, "failed"),
        ("max: 1kB, level: warn", 1001, "warning"),
        ("min: 1kB", 999, "failed"),
        ("max_increase: 2.3%", 1023, "passed"),
        ("max_increase: 2.3%", 1024, "failed"),
        ("max_increase: 0", 1000, "passed"),
        ("max_increase: 0", 1001, "failed"),
        ("max_increase: 5%", 10, "passed"),
        ("max_decrease: 10%", 900, "passed"),
        ("max_decrease: 10%", 899, "failed"),
    ],
)
def test_limits_against_a_baseline_of_1000_bytes(report, limit, size, status):
    head, base = with_summary(report, file_bytes=size), with_summary(report, file_bytes=1000)
    assert judge(f"limits: {{file_bytes: {{{limit}}}}}", head, base).status == status


def test_a_near_miss_shows_both_figures_in_full(report):
    result = judge("limits: {file_bytes: 1MB}", with_summary(report, file_bytes=1_000_001))
    assert result.message == "File size: 1,000,001 B; the maximum is 1,000,000 B."


def test_any_increase_from_zero_exceeds_a_percentage(report):
    assert not judge("limits: {macs: {max_increase: 50%}}", report, with_summary(report, macs=0)).passed


@pytest.mark.parametrize("policy", ["limits: {macs: {max_increase: 5%}}", "forbid: [breaking_change]"])
def test_a_missing_baseline_passes_only_on_the_first_version(report, policy):
    first, later = judge(policy, report, first_version=True), judge(f"baseline: prod\n{policy}", report)
    assert (first.status, later.status) == ("skipped", "failed")
    assert "first version" in first.message
    assert '"prod"' in later.message


@pytest.mark.parametrize(
    ("limit", "macs", "status", "words"),
    [
        ("max: 100", None, "failed", "unknown"),
        ("max: 100, allow_partial: true", None, "failed", "unknown"),
        ("max_increase: 5%", None, "failed", "unknown"),
        ("max: 100", 4, "failed", "partial"),
        ("max_increase: 5%", 4, "failed", "partial"),
        ("max: 100, allow_partial: true", 4, "passed", "only the part that is known"),
        ("max: 100, allow_partial: true", 101, "failed", "at least 101"),
        ("min: 2", 4, "passed", "at least 4"),
    ],
)
def test_an_unknown_or_partial_figure_never_passes_silently(report, limit, macs, status, words):
    head = with_summary(report, macs=macs, macs_complete=False)
    result = judge(f"limits: {{macs: {{{limit}}}}}", head, report)
    assert result.status == status
    assert words in result.message


@pytest.mark.parametrize("model", [detector(5), recogniser()])
def test_a_baseline_that_was_analysed_at_sizes_of_1_raises_no_false_alarm(model, monkeypatch):
    head = report_of(model)
    monkeypatch.setattr(engine, "find_working_sizes", lambda *_: None)  # As releases up to 0.2.0 analysed it.
    base = report_of(model)
    result = judge("limits: {macs: {max_increase: 10%, allow_partial: true}}", head, base)
    assert result.status == "warning" and "Reanalyse" in result.message
    assert not judge("limits: {macs: {max_increase: 10%}}", head, base).passed
    assert judge("forbid: [breaking_change]", head, base).status == "passed"


def test_compute_at_other_dims_is_not_compared(report):
    larger = report_of(MODEL, {"N": 8})
    assert "different sizes" in judge("limits: {macs: {max_increase: 5%}}", report, larger).message
    assert not judge("limits: {macs: {max_increase: 5%}}", report, larger).passed
    assert judge("limits: {file_bytes: {max_increase: 0}}", report, larger).passed


@pytest.mark.parametrize(
    ("verdict", "share", "entry", "status"),
    [
        ("runs", 1.0, "npu", "passed"),
        ("partial", 0.5, "npu", "passed"),
        ("blocked", 0.0, "npu", "failed"),
        ("unknown", None, "npu", "warning"),
        ("runs", 1.0, "deleted", "failed"),
        ("partial", 0.9, "{target: npu, macs_share: 90%}", "passed"),
        ("partial", 0.89, "{target: npu, macs_share: 90%}", "failed"),
        ("partial", None, "{target: npu, macs_share: 90%}", "failed"),
    ],
)
def test_required_targets(report, verdict, share, entry, status):
    judged = [Compatibility("npu", verdict, "documented", share, share, 1, [])]
    assert (
        judge(f"targets: [{entry}]", msgspec.structs.replace(report, compatibility=judged)).status == status
    )


def test_forbidden_operators_are_found_in_subgraphs(report):
    branch = "b () => (float[2] o) { o = Erf(x) }"
    body = f"y = If <then_branch = {branch}, else_branch = {branch}> (c)"
    nested = report_of(f"g (float[2] x, bool c) => (float[2] y) {{ {body} }}")
    assert "2 nodes" in judge("forbid: [Erf]", nested).message
    assert not judge("forbid: [Erf]", nested).passed
    assert judge("forbid: [Erf]", report).passed


def test_forbidden_findings(report):
    policy = "forbid: [non_finite_weights]"
    assert judge(policy, report).passed
    assert not judge(policy, report_of(MODEL.replace("{1,", "{nan,"))).passed
    unread = [msgspec.structs.replace(tensor, hash=None, statistics=None) for tensor in report.tensors]
    assert "could not be read" in judge(policy, msgspec.structs.replace(report, tensors=unread)).message


def test_a_forbidden_breaking_change_is_named(report):
    result = judge("forbid: [breaking_change]", report_of(MODEL.replace("x", "image")), report)
    assert (result.status, result.message) == ("failed", 'Input "x" is now called "image".')


def test_an_acceptance_covers_only_its_rules(report):
    policy = parse_policy("limits: {file_bytes: 1, node_count: 0}")
    verdict = apply_acceptances(
        check(policy, report), [Acceptance("A larger vocabulary", ["limits.file_bytes.max"])]
    )
    assert not verdict.passed
    assert [(result.status, result.accepted_because) for result in verdict.results] == [
        ("accepted", "A larger vocabulary"),
        ("failed", None),
    ]
