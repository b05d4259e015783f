"""The rules on decisions and accuracy, and where a verdict says them."""

import pytest

from onnxray.gate import Baseline, PolicyError, check, parse_policy
from onnxray.render.comment import verdict_comment
from onnxray.report.runs import Accuracy, AccuracyChange, Decisions, OutputPart
from tests.compare.reports import report_of
from tests.gate.runs import compared_run, output


def verdict_on(rule, decisions=None, change=None, outputs=None, **fields):
    report = report_of("g (float[2] x) => (float[2] y) { y = Neg(x) }")
    run = compared_run(outputs, samples="default", **fields)
    run.against.decisions, run.against.accuracy_change = decisions, change
    return check(parse_policy(f"run: {{{rule}}}"), report, Baseline("1", report), runs=[run])


@pytest.mark.parametrize(("least", "status"), [("81%", "passed"), ("82%", "failed")])
def test_new_boxes_count_against_the_share_kept(least, status):
    verdict = verdict_on(f"outputs: {{min_kept: {least}}}", Decisions("detections", "y", 60, 49, 49 / 60, 3))
    assert (verdict.results[1].rule, verdict.results[1].status) == ("run.outputs.min_kept", status)
    lines = [line for line in verdict_comment(verdict, "m@2").splitlines() if line]
    assert "keeps 49 of 57 detections and adds 3" in lines[1]


@pytest.mark.parametrize(
    ("rule", "decisions", "remedy"),
    [
        ("outputs: {min_kept: 90%}", None, "run.task"),
        ("outputs: {min_kept: 90%}", Decisions("detections", "y", 0, 0, None), "finds something"),
        ("accuracy: 90%", None, '"labels"'),
        ("accuracy: {max_drop: 1%}", None, '"labels"'),
    ],
)
def test_a_limit_without_its_figure_fails(rule, decisions, remedy):
    result = verdict_on(rule, decisions).results[1]
    assert result.status == "failed" and result.breach.unchecked and remedy in result.message


@pytest.mark.parametrize(
    ("change", "status"),
    [
        ((-0.01, -0.05, 0.03), "passed"),
        ((-0.03, -0.06, -0.005), "warning"),
        ((-0.03, -0.045, -0.015), "failed"),
    ],
)
def test_a_drop_fails_only_if_its_whole_interval_is_beyond_the_limit(change, status):
    verdict = verdict_on(
        "accuracy: {max_drop: 1%}", change=AccuracyChange(*change), accuracy=Accuracy(0.9, 100)
    )
    assert verdict.results[1].status == status


def test_the_least_accuracy():
    assert verdict_on("accuracy: {min: 90%}", accuracy=Accuracy(0.9, 100)).passed
    assert not verdict_on("accuracy: {min: 90%}", accuracy=Accuracy(0.89, 100)).passed


def test_a_broken_limit_names_the_worst_part():
    parts = [OutputPart("[:, 0:4]", 0.9999, 0.01), OutputPart("[:, 4:7]", 0.98, 0.2)]
    verdict = verdict_on("outputs: {min_cosine: 0.99}", outputs=[output(parts=parts)])
    assert 'Output "y", part [:, 4:7]: cosine 0.98' in verdict.results[1].message


def test_an_unknown_task_is_refused():
    with pytest.raises(PolicyError, match="detections"):
        parse_policy("run: {task: detection}")
