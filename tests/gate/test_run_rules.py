import pytest
from msgspec.structs import replace

from onnxray.gate import (
    STARTER_POLICY,
    Baseline,
    Missing,
    PolicyError,
    RunRule,
    Why,
    check,
    parse_policy,
    plan,
)
from onnxray.gate.policy import LatencyLimits, MemoryLimits, OutputLimits
from onnxray.report.runs import Comparison, Gap, Run, RunError
from tests.compare.reports import report_of
from tests.gate.runs import busy_run, compared_run, finding, output, sound_run

MODEL = "g (float[N,2] x) => (float[N,2] y) <float[2,2] w = {1, 2, 3, 4}> { y = MatMul(x, w) }"
REFUSED = Run(outcome="refused", findings=[finding("does_not_load")])
FAILED = Run(outcome="failed", samples="default", findings=[finding("fails_to_run")])
FAILED_ON_GENERATED = Run(outcome="failed", findings=[finding("fails_to_run", "warning")])
NOT_TRIED = Run(outcome="not_tried", error=RunError("It needs 90 GB."))
PARTLY_COMPARED = Gap("comparison", "Only 3 of 9 were compared.")
NO_SELF_CHECKS = Gap("self_checks", "Another batch was not tried.")
LOWERED_NAN = finding("non_finite_output", "warning")


@pytest.fixture(scope="module")
def report():
    return report_of(MODEL)


@pytest.fixture
def judge(report):
    def results(policy, *runs):
        verdict = check(parse_policy(policy), report, Baseline("1", report), runs=runs)
        return {result.rule: result for result in verdict.results}

    return results


def test_every_key_of_a_run():
    policy = parse_policy("""
run:
  runner: phone
  samples: default
  against: minilm-float@3
  outputs: {min_cosine: 0.99, max_relative_error: 5%, min_agreement: 98%}
  expected: {max_relative_error: 0.1%}
  latency: {max: 1.5s, max_increase: 10%, level: warn}
  peak_memory: 1GB
""")
    limits = OutputLimits(0.99, 0.05, 0.98), OutputLimits(None, 0.001), LatencyLimits(1500, "10%", "warn")
    assert policy.run == [RunRule("phone", "default", "minilm-float@3", *limits, MemoryLimits(10**9))]


@pytest.mark.parametrize(
    ("source", "count"),
    [
        *(("run:", 1), ("run: {}", 1), ({"run": None}, 1), ("run: true", 1), ("run: [{}, {samples: a}]", 2)),
        *(("run: []", 0), ("run: false", 0), ("{}", 0), ("forbid: [{severity: error}]", 1)),
        ("forbid: [non_finite_output, does_not_load]", 1),
    ],
)
def test_how_many_runs_a_policy_needs(report, source, count):
    assert len(plan(parse_policy(source), report.summary).runs) == count


@pytest.mark.parametrize(
    ("keys", "compares"),
    [
        ("outputs: {min_cosine: 0.9}", True),
        ("latency: {max_increase: 5%}", True),
        ("latency: 5ms, expected: {min_cosine: 0.9}, peak_memory: 1GB", False),
    ],
)
def test_which_rules_need_another_version(keys, compares):
    assert parse_policy(f"run: {{{keys}}}").run[0].compares == compares


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("run: {output: {min_cosine: 1}}", 'nearest is "outputs"'),
        ("run: {outputs: {}}", "run.outputs: there is no bound"),
        ("run:\n  outputs:", "run.outputs: expected lines"),
        ("run: {outputs: {min_cosine: 99}}", "90% or 0.9"),
        ("run: {latency: {max_increase: 2ms}}", "not a percentage"),
        ("run: {latency: 20MB}", "not a duration"),
        ("run: {against: a b}", "MODEL@REF"),
        ("run: [{}, {samples: }]", r"run.samples \(entry 2 of run\): the value is missing"),
        ("forbid: [{severity: errors}]", 'nearest is "error"'),
    ],
)
def test_an_error_names_its_place(source, cause):
    with pytest.raises(PolicyError, match=cause):
        parse_policy(source)


@pytest.mark.parametrize(
    ("run", "status", "words"),
    [
        (sound_run(), "passed", "finite outputs"),
        (sound_run(findings=[finding("activation_overflow", "warning")]), "passed", "finite outputs"),
        (REFUSED, "failed", "does_not_load"),
        (FAILED, "failed", "fails_to_run"),
        (sound_run(findings=[finding("non_finite_output")]), "failed", "non_finite_output"),
        (FAILED_ON_GENERATED, "warning", "--samples"),
        (sound_run(findings=[finding("non_finite_output", "warning")]), "warning", "--samples"),
        (NOT_TRIED, "failed", "90 GB"),
        (Run(status="queued"), "failed", "not ended"),
        (Missing(Why.GAP, "runs are switched off"), "failed", "switched off"),
    ],
)
def test_an_empty_run_demands_finite_outputs(judge, run, status, words):
    result = judge("run:", run)["run"]
    assert result.status == status
    assert words in result.message


def test_a_run_that_was_not_given_cannot_pass(judge):
    assert judge("run:")["run"].status == "failed"


@pytest.mark.parametrize(
    ("keys", "run", "status"),
    [
        ("outputs: {min_cosine: 0.98}", compared_run(), "passed"),
        ("outputs: {min_cosine: 0.99}", compared_run(), "failed"),
        ("outputs: {min_cosine: 0.99, level: warn}", compared_run(), "warning"),
        ("outputs: {min_cosine: 0.99}", compared_run([output(cosine=1.0), output("z")]), "failed"),
        ("outputs: {max_relative_error: 20%}", compared_run(), "passed"),
        ("outputs: {max_relative_error: 19%}", compared_run(), "failed"),
        ("outputs: {min_agreement: 91%}", compared_run(), "failed"),
        ("outputs: {min_cosine: 0.99}", compared_run([output(random=True)]), "warning"),
        ("outputs: {min_cosine: 0.99}", compared_run([output(random=True), output("z")]), "failed"),
        (
            "outputs: {min_cosine: 0.1}",
            compared_run([output(), output("z", None, mismatch="shape")]),
            "failed",
        ),
        ("outputs: {min_cosine: 0.1}", compared_run([output(cosine=None)]), "failed"),
        ("outputs: {min_cosine: 0.1}", sound_run(), "failed"),
        ("outputs: {min_cosine: 0.1}", REFUSED, "skipped"),
        ("outputs: {min_cosine: 0.1}, level: warn", NOT_TRIED, "skipped"),
        ("outputs: {min_cosine: 0.1, level: fail}, level: warn", NOT_TRIED, "failed"),
        ("outputs: {min_cosine: 0.1}", FAILED_ON_GENERATED, "warning"),
        ("expected: {min_cosine: 0.1}", sound_run(), "failed"),
        ("latency: {max_increase: 20%}", compared_run(), "passed"),
        ("latency: {max_increase: 16%}", compared_run(), "warning"),
        ("latency: {max_increase: 14%}", compared_run(), "failed"),
        ("latency: 10ms", sound_run(10, 20), "passed"),
        ("latency: 6ms", sound_run(10, 20), "warning"),
        ("latency: 4ms", sound_run(10, 20), "failed"),
        ("latency: 4ms", busy_run(250, idle_at_least=3), "warning"),
        ("latency: 4ms", busy_run(250, idle_at_least=None), "warning"),
        ("latency: 4ms", busy_run(250, idle_at_least=5), "failed"),
        ("peak_memory: 100MB", sound_run(), "passed"),
        ("peak_memory: 99MB", sound_run(), "failed"),
        ("peak_memory: 1GB", sound_run(peak_memory_bytes=None), "failed"),
    ],
)
def test_limits_on_a_run(judge, keys, run, status):
    _, limit = judge(f"run: {{{keys}}}", run).values()
    assert limit.status == status


def test_expected_outputs_are_judged_apart_from_the_baselines(judge):
    expected = Comparison(cosine=1.0, relative_error=0.001, outputs=[output(error=0.001)])
    policy = "run: {outputs: {max_relative_error: 1%}, expected: {max_relative_error: 1%}}"
    results = judge(policy, compared_run(expected=expected))
    assert results["run.expected.max_relative_error"].status == "passed"
    [cause] = results["run.outputs.max_relative_error"].causes
    assert (cause.node, cause.node_id, cause.module, cause.amount) == ("/layer.1/MatMul", 3, "layer.1", 0.5)


@pytest.mark.parametrize(
    ("against", "first_version", "status"),
    [("", True, "skipped"), ("", False, "failed"), (", against: other", True, "passed")],
)
def test_a_comparison_with_no_baseline(report, against, first_version, status):
    policy = parse_policy(f"run: {{outputs: {{min_cosine: 0.9}}{against}}}")
    run = compared_run() if against else sound_run()
    verdict = check(policy, report, first_version=first_version, runs=[run])
    assert [result.status for result in verdict.results] == ["passed", status]


def test_rules_keep_their_names_when_entries_move(judge):
    first, second = "{latency: 1s}", "{runner: phone, samples: faces, latency: 1s}"
    names = {"run", "run[runner=phone,samples=faces]"}
    names |= {f"{name}.latency.max" for name in names}
    for entries in (f"{first}, {second}", f"{second}, {first}"):
        assert set(judge(f"run: [{entries}]", sound_run(), sound_run())) == names
    assert list(judge("run: [{}, {}]", sound_run(), sound_run())) == ["run", "run#2"]


@pytest.mark.parametrize(
    ("entry", "run", "status"),
    [
        ("activation_overflow", sound_run(findings=[finding("activation_overflow", "warning")]), "failed"),
        ("activation_overflow", sound_run(), "passed"),
        ("activation_overflow", REFUSED, "failed"),
        ("activation_overflow", FAILED_ON_GENERATED, "warning"),
        ("fails_to_run", FAILED_ON_GENERATED, "warning"),
        ("does_not_load", FAILED, "passed"),
        ("does_not_load", NOT_TRIED, "failed"),
        ("does_not_load", Missing(Why.GAP, "runs are switched off"), "failed"),
        ("{severity: error}", REFUSED, "failed"),
        ("{severity: error}", FAILED_ON_GENERATED, "passed"),
        ("{severity: error}", Missing(Why.GAP, "runs are switched off", by_nature=True), "warning"),
        ("{severity: error}", Missing(Why.GAP, "the samples do not fit"), "failed"),
        ("{severity: error}", Missing(Why.MACHINE_FAULT, "the disk is full"), "failed"),
        ("{severity: error}", sound_run(gaps=[Gap("checks", "Only 3 cases ran.")]), "failed"),
        ("{severity: error}", sound_run(findings=[finding("cut_short", "info")]), "failed"),  # Of 0.2.0.
        ("{severity: error}", sound_run(gaps=[PARTLY_COMPARED]), "passed"),
        ("{severity: error}", sound_run(gaps=[PARTLY_COMPARED], findings=[LOWERED_NAN]), "failed"),
        ("non_finite_output", sound_run(gaps=[Gap("checks", "Only 3 cases ran.")]), "failed"),
        ("does_not_load", sound_run(gaps=[Gap("checks", "Only 3 cases ran.")]), "passed"),
        ("{severity: error}", sound_run(gaps=[NO_SELF_CHECKS]), "passed"),
        ("non_finite_output", sound_run(gaps=[NO_SELF_CHECKS]), "passed"),
        ("{severity: warning}", sound_run(gaps=[NO_SELF_CHECKS]), "failed"),
        ("batch_dependent", sound_run(gaps=[NO_SELF_CHECKS]), "failed"),
        ("{severity: warning}", REFUSED, "failed"),
    ],
)
def test_forbidding_what_a_run_finds(judge, entry, run, status):
    [result] = judge(f"forbid: [{entry}]", run).values()
    assert result.status == status


def test_the_starter_policy_passes_a_retrain_and_catches_a_regression(report):
    def failures(head, baseline):
        policy = parse_policy(STARTER_POLICY)
        verdict = check(policy, head, baseline, first_version=baseline is None, runs=[sound_run()])
        return [result.rule for result in verdict.results if result.status == "failed"]

    twice = MODEL.replace("y = MatMul(x, w)", "a = MatMul(x, w) y = MatMul(a, w)")
    assert parse_policy(STARTER_POLICY).baseline == "auto"
    assert failures(report, None) == []
    assert failures(report_of(MODEL.replace("{1,", "{5,")), Baseline("1", report)) == []
    assert "limits.macs.max_increase" in failures(report_of(twice), Baseline("1", report))
    assert failures(report_of(MODEL.replace("{1,", "{nan,")), None) == ["forbid.severity.error"]


@pytest.mark.parametrize(
    ("reason", "ending"), [("It is gone", "gone."), ("It is gone. ", "gone."), ("Did you mean a?", "mean a?")]
)
def test_the_reason_for_no_run_ends_as_one_sentence(judge, reason, ending):
    (result,) = judge("run: {}", Run(outcome="not_tried", error=RunError(reason))).values()
    assert result.message.endswith(ending)


def test_computed_and_measured_memory_have_different_names(judge):
    results = judge("{limits: {peak_activation_bytes: 1GB}, run: {peak_memory: 1GB}}", sound_run())
    assert results["limits.peak_activation_bytes.max"].message.startswith("Peak activations: ")
    assert results["run.peak_memory.max"].message.startswith("Measured peak memory: ")


def test_a_comparison_of_some_cases_checks_no_limit_on_outputs(judge):
    run = replace(compared_run([output()]), gaps=[PARTLY_COMPARED])
    results = judge("run: {outputs: {min_cosine: 0.5}, latency: 1000s}", run)
    assert [result.status for result in results.values()] == ["passed", "failed", "passed"]
    assert PARTLY_COMPARED.message in results["run.outputs.min_cosine"].message


@pytest.mark.parametrize(("shape", "status"), [("N,2", "failed"), ("1,2", "passed")])
def test_a_delegate_must_take_some_node(shape, status):
    """NNAPI takes no node whose shapes are dynamic."""
    report = report_of(f"g (float[{shape}] x) => (float[{shape}] y) {{ y = Relu(x) }}")
    [result] = check(parse_policy("targets: [ort-nnapi]"), report).results
    assert result.status == status


@pytest.mark.parametrize(
    ("head", "status"),
    [
        ("(float[1,1] y) { y = ReduceL2(x) }", "passed"),
        ("(float[2,1] y) { y = ReduceL2<axes = [1]>(x) }", "failed"),
        ("(float[1] y) { y = ReduceL2<axes = [1]>(x) }", "failed"),
    ],
)
def test_correcting_a_stale_declared_shape_breaks_no_caller(head, status):
    base = report_of("g (float[2,8] x) => (float[1] y) { y = ReduceL2(x) }")
    verdict = check(
        parse_policy("forbid: [breaking_change]"),
        report_of(f"g (float[2,8] x) => {head}"),
        Baseline("1", base),
    )
    assert verdict.results[0].status == status


@pytest.mark.parametrize(("severity", "status"), [("error", "failed"), ("warning", "warning")])
def test_outputs_that_differ_from_the_expected_count_unless_the_entry_has_its_own_limit(
    judge, severity, status
):
    run = sound_run(samples="own", findings=[finding("differs_from_expected", severity)])
    assert judge("run:", run)["run"].status == status
    assert judge("run: {expected: {min_cosine: 0.5}}", run)["run"].status == "passed"
    assert judge("forbid: [differs_from_expected]", run)["forbid.differs_from_expected"].status == "failed"
