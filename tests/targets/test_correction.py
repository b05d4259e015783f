"""A real load corrects the predicted verdicts."""

import copy
from itertools import permutations

import pytest
from msgspec.structs import replace

from onnxray.analysis import analyze
from onnxray.report.findings import Finding, Place
from onnxray.report.runs import Comparison, ProviderNodes, Run, RunError, Runtime
from onnxray.targets import builtin_targets, check_targets, correct_by_run, parse_target, target_of
from tests.targets.models import write

OWN = {"on-ort": "extends: ort-cpu-1.20", "npu": "{kind: delegate, ops: [Relu]}", "board": "[Relu, Abs]"}


def predicted(folder, **options):
    report = analyze(write(folder, "(float[N,2] x) => (float[N,2] y) { a = Relu(x) y = Abs(a) }", **options))
    return check_targets(report, [*builtin_targets().values(), *(parse_target(v, k) for k, v in OWN.items())])


def run_of(outcome, version="1.32.0", name="onnxruntime"):
    error = None if outcome == "ran" else RunError("No such luck.", node_id=1)
    finding = Finding("does_not_load", "error", "", "", 1, [Place("abs", node_id=1)])
    return Run(id=7, runtime=Runtime(name, version), outcome=outcome, error=error, findings=[finding])


def corrected(entries, run):
    """By target. Every use also checks that the function is pure and idempotent."""
    before = copy.deepcopy(entries)
    after = correct_by_run(entries, run)
    assert entries == before
    assert correct_by_run(after, run) == after
    assert [entry.target for entry in after] == [entry.target for entry in entries]
    return {entry.target: entry for entry in after}


def changed(entries, after):
    return {entry.target for entry in entries if after[entry.target] != entry}


@pytest.mark.parametrize("stored_by_first_release", [False, True])
def test_an_unforeseen_refusal_blocks_its_release_and_doubts_the_others(tmp_path, stored_by_first_release):
    entries = predicted(tmp_path)
    if stored_by_first_release:
        entries = [replace(entry, onnx_runtime=None) for entry in entries]
    after = corrected(entries, run_of("refused"))
    tried = after["ort-cpu-1.32"]
    assert (tried.verdict, tried.basis, tried.confirmed_by_run) == ("blocked", "measured", 7)
    assert [(issue.node_id, issue.node, issue.effect) for issue in tried.issues] == [(1, "abs", "blocks")]
    assert "No such luck." in tried.issues[0].reason
    for target in ("ort-cpu-1.16", "ort-cpu-1.31", "ort-cuda", "on-ort", "npu"):
        assert after[target].verdict == "unknown"
        assert "not tried" in after[target].message
    assert not changed(entries, after) & {"board", "tensorrt", "openvino", "tract", "mnn", "ncnn", "rknn"}


def test_a_foreseen_refusal_leaves_the_others_alone(tmp_path):
    entries = predicted(tmp_path, ir=10)  # 1.16 loads up to IR version 9.
    after = corrected(entries, run_of("refused", "1.16.3"))
    assert changed(entries, after) == {"ort-cpu-1.16"}
    assert [issue.code for issue in after["ort-cpu-1.16"].issues] == ["ir_version", "refused"]


@pytest.mark.parametrize(("outcome", "words"), [("ran", "loaded and ran"), ("failed", "did not run")])
def test_a_load_drops_a_false_block(tmp_path, outcome, words):
    entries = predicted(tmp_path, ir=10)
    after = corrected(entries, run_of(outcome, "1.16.3"))
    assert changed(entries, after) == {"ort-cpu-1.16"}
    tried = after["ort-cpu-1.16"]
    assert (tried.verdict, tried.issues, tried.node_share, tried.confirmed_by_run) == ("runs", [], 1, 7)
    assert words in tried.message


def test_a_release_without_a_target_is_judged_by_its_neighbours(tmp_path):
    entries = predicted(tmp_path, ir=10)
    assert not changed(entries, corrected(entries, run_of("refused", "1.17.1")))
    after = corrected(entries, run_of("refused", "1.25.0"))
    assert [after[f"ort-cpu-{release}"].verdict for release in ("1.16", "1.23")] == ["blocked", "unknown"]


def test_a_run_that_says_nothing_of_a_target_changes_nothing(tmp_path):
    entries = predicted(tmp_path)
    silent = [run_of("not_tried"), run_of("ran", "1.25.0"), run_of("refused", name="tvm")]
    for run in [*silent, run_of("refused", "nightly"), Run(status="queued")]:
        assert correct_by_run(entries, run) == entries


def on_provider(outcome, nodes=None, provider="CUDAExecutionProvider"):
    return replace(run_of(outcome), runtime=Runtime("onnxruntime", "1.30.2", provider), provider_nodes=nodes)


@pytest.mark.parametrize("name", ["openvino", "tract", "mnn", "ncnn"])
def test_another_runtime_corrects_only_its_own_target(tmp_path, name):
    entries, release = predicted(tmp_path), builtin_targets()[name].version
    after = corrected(entries, run_of("refused", release, name))
    assert changed(entries, after) == {name}
    assert (after[name].verdict, after[name].confirmed_by_run) == ("blocked", 7)
    assert "not tried" not in after[name].message
    again = corrected(list(after.values()), run_of("ran", "0.1", name))[name]
    assert (again.verdict, again.issues) == ("runs", [])
    assert "0.1 loaded and ran it" in again.message and f"describes {release}, which was not" in again.message


def test_a_conversion_that_loads_and_is_wrong_gets_a_warning(tmp_path):
    finding = Finding("runtime_mismatch", "error", "Its outputs differ.", "Compare them.", 0, [])
    after = corrected(predicted(tmp_path), replace(run_of("ran", "3.6.1", "mnn"), findings=[finding]))["mnn"]
    assert [(issue.effect, issue.reason) for issue in after.issues] == [("warning", "Its outputs differ.")]


@pytest.mark.parametrize(
    ("run", "verdict", "share"),
    [
        (on_provider("ran", ProviderNodes(2, 2, 1.0)), "runs", 1.0),
        (on_provider("ran", ProviderNodes(1, 2, 0.5, {"Abs": 1}, [1])), "partial", 0.5),
        (on_provider("failed", ProviderNodes(0, 2, 0.0, {"Abs": 1, "Relu": 1}, [0, 1])), "partial", 0.0),
        (on_provider("refused"), "blocked", None),
    ],
)
def test_a_provider_corrects_only_its_delegate(tmp_path, run, verdict, share):
    entries = predicted(tmp_path)
    after = corrected(entries, run)
    assert changed(entries, after) == {"ort-cuda"}
    assert (after["ort-cuda"].verdict, after["ort-cuda"].node_share) == (verdict, share)
    assert all(issue.advice for issue in after["ort-cuda"].issues)


@pytest.mark.parametrize("target", ["mnn", "ort-cuda"])
def test_only_answers_that_agree_clear_a_node_that_is_expected_to_be_wrong(tmp_path, target):
    facts = parse_target(f"{{extends: {target}, failures: {{Abs: {{wrong_answer: true}}}}}}", "ours")
    report = analyze(write(tmp_path, "(float[1,2] x) => (float[1,2] y) { y = Abs(x) }"))
    entries = check_targets(report, [replace(facts, id=target)])
    run = run_of("ran", "3.6.1", "mnn") if target == "mnn" else on_provider("ran", ProviderNodes(1, 1, 1.0))
    compared = replace(run, reference=Comparison(cosine=1, relative_error=0, outputs=[]))
    differing = replace(compared, findings=[Finding("runtime_mismatch", "error", "It differs.", "", 0, [])])
    verdicts = [corrected(entries, each)[target].verdict for each in (run, differing, compared)]
    assert verdicts == ["blocked", "blocked", "runs"]


def with_provider(name, emulated=False, **options):
    return Runtime("onnxruntime", "1.32.0", f"{name}ExecutionProvider", None, emulated, options)


@pytest.mark.parametrize(
    ("runtime", "target"),
    [
        (Runtime("ncnn", "1.0.20260526"), "ncnn"),
        (Runtime("opencv", "4.12.0"), "opencv-4"),
        (Runtime("opencv", "5.0.0"), None),
        (with_provider("WebGpu"), "ort-webgpu"),
        (with_provider("WebGpu", forceCpuNodeNames="abs"), None),
        (with_provider("QNN", emulated=True), "ort-qnn"),
        (with_provider("QNN", backend_type="htp", soc_model="69"), "ort-qnn"),
        (with_provider("QNN", backend_path="C:\\sdk\\QnnHtp.dll"), "ort-qnn"),
        (with_provider("QNN", backend_path="/opt/htp/libQnnGpu.so"), None),
        (with_provider("QNN", backend_type="gpu"), None),
        (with_provider("QNN", skip_backend_op_validation="1"), None),
        (with_provider("CoreML"), "ort-coreml-nn"),
        (with_provider("CoreML", ModelFormat="MLProgram", MLComputeUnits="ALL"), "ort-coreml"),
        (with_provider("CoreML", ModelFormat="MLProgram", RequireStaticInputShapes="1"), None),
        (with_provider("CUDA", device_id="1"), "ort-cuda"),
    ],
)
def test_a_run_speaks_only_for_the_target_that_describes_its_runtime(tmp_path, runtime, target):
    entries = predicted(tmp_path)
    after = corrected(entries, replace(run_of("refused"), runtime=runtime))
    assert target_of(runtime) == target
    assert changed(entries, after) == {target} & after.keys()


def test_the_software_adapter_of_webgpu_counts_only_when_the_model_runs(tmp_path):
    entries = predicted(tmp_path)
    run = replace(
        on_provider("ran", ProviderNodes(2, 2, 1.0)), runtime=with_provider("WebGpu", emulated=True)
    )
    assert "emulated" in corrected(entries, run)["ort-webgpu"].message
    assert correct_by_run(entries, replace(run, outcome="refused")) == entries


def test_a_run_with_free_dimensions_gives_its_partitions_and_leaves_the_cure(tmp_path):
    run = on_provider("ran", ProviderNodes(2, 3, 2 / 3, {"Abs": 1}, [1], 2), "QNNExecutionProvider")
    after = corrected(predicted(tmp_path), run)["ort-qnn"]
    assert (after.verdict, after.partitions, after.if_fixed.verdict) == ("partial", 2, "runs")


def test_a_provider_without_a_target_changes_nothing(tmp_path):
    entries = predicted(tmp_path)
    assert correct_by_run(entries, on_provider("refused", provider="AzureExecutionProvider")) == entries


def test_loads_give_the_same_verdicts_in_any_order(tmp_path):
    runs = [
        run_of("refused", "1.23.0"),
        run_of("refused", "1.30.0"),
        run_of("ran", "1.20.1"),
        on_provider("ran", ProviderNodes(1, 2, 0.5, {"Abs": 1}, [1])),
        run_of("refused", "0.23.9", "tract"),
    ]
    entries, results = predicted(tmp_path), []
    for order in permutations(replace(run, id=number) for number, run in enumerate(runs, 1)):
        results.append(entries)
        for run in order:
            results[-1] = correct_by_run(results[-1], run)
    assert all(result == results[0] for result in results)
    found = {entry.target: (entry.verdict, entry.confirmed_by_run) for entry in results[0]}
    assert [found[target] for target in ("ort-cpu-1.16", "ort-cpu-1.20", "ort-cpu-1.30", "ort-cuda")] == [
        ("unknown", 1),
        ("runs", 3),
        ("blocked", 2),
        ("partial", 4),
    ]
