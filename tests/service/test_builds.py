"""What each build of a version is compared with, what an acceptance follows, and what retention keeps.

Each test runs on a model and on a bundle. `dense(width)` has 8 * width parameters.
"""

from contextlib import closing
from dataclasses import replace

import pytest
from onnx.helper import make_node

from onnxray.registry.errors import Conflict
from onnxray.registry.evidence import RunsPending
from onnxray.registry.history.builds import Origin
from onnxray.report.input_sizes import InputSizes
from tests.service.local_history import MAIN, LocalHistory, pull_request
from tests.service.samples import dense, with_data
from tests.support.builders import graph, model, value, weight

GROWTH = "limits: {parameter_count: {max_increase: 5%}}\n"
UPLOAD = replace(MAIN, gated=False)


@pytest.fixture
def history(tmp_path, kind):
    with closing(LocalHistory(tmp_path, kind)) as made:
        yield made


def start(history, policy=GROWTH, width=100):
    history.upload(dense(width), UPLOAD)
    history.store_policy(policy)


def outcome(verdict):
    return verdict.passed, verdict.baseline


def test_with_no_baseline_key_a_failed_pull_request_fails_its_next_commit_too(history):
    start(history)
    assert [outcome(history.push(dense(150), pull_request(1))) for _ in range(2)] == [(False, "1")] * 2


@pytest.mark.parametrize("swept", [True, False])
def test_an_upload_is_a_baseline_only_if_it_passed_the_stored_policy(history, swept):
    start(history)
    history.upload(dense(104), UPLOAD)
    history.upload(dense(150), UPLOAD)
    if swept:
        history.sweep()
    assert outcome(history.push(dense(150))) == (False, "2")
    history.store_policy("limits: {parameter_count: 1M}")
    history.sweep()
    assert [outcome(history.gate(label).recorded()) for label in "23"] == [(True, "1"), (False, "2")]


def test_an_unattended_verdict_compares_with_no_model_that_its_uploader_cannot_see(tmp_path):
    with closing(LocalHistory(tmp_path, "model")) as history:
        start(history)
        history.upload(dense(), UPLOAD, pattern="net")
        gate = history.gate("2")
        assert gate._as_uploader(gate.build.id, "2").catalog.access.pattern == "net"


def test_a_fix_in_its_own_model_is_no_baseline(tmp_path):
    with closing(LocalHistory(tmp_path, "model")) as history:
        start(history)
        history.upload(dense(25), UPLOAD, derived_from="net@1")
        history.sweep()
        assert outcome(history.push(dense(100))) == (True, "1")


def test_an_acceptance_covers_no_other_change(history):
    start(history)
    accepted = dense(182)
    history.push(accepted, pull_request(1), label="wide")
    history.accept("wide")
    assert not history.push(dense(141), pull_request(2)).passed
    assert not history.push(accepted, pull_request(3), label="wide").passed
    assert not history.push(dense(141)).passed
    assert history.push(dense(141), pull_request(1)).passed


@pytest.mark.parametrize("policy", [GROWTH, "limits: {parameter_count: 900}"])
def test_an_acceptance_follows_its_change_once_although_main_moves(history, policy):
    start(history, policy)
    history.push(dense(150), pull_request(1))
    history.accept("2")
    assert history.push(dense(104)).passed
    assert history.push(dense(154), pull_request(1)).passed
    assert not history.push(dense(155), pull_request(1)).passed
    assert history.push(dense(107)).passed
    assert history.push(dense(157)).passed
    assert not history.push(dense(207)).passed
    assert not history.push(dense(207), pull_request(1)).passed


@pytest.mark.parametrize("policy", ["limits: {parameter_count: 900}", "forbid: [Tanh]"])
def test_a_merged_excess_belongs_to_the_baseline(history, policy):
    start(history, policy)
    merged = dense(150, "Tanh")
    history.push(merged, pull_request(1))
    history.accept("2")
    assert history.push(merged, commit="merge").passed
    for origin in (MAIN, MAIN, pull_request(2)):
        (result,) = history.push(dense(150, "Tanh"), origin).results
        assert (result.status, result.accepted_because) == ("accepted", "Reviewed")
        assert result.message.endswith("change this rule.")
    assert history.push(dense(100)).passed
    assert not history.push(dense(150, "Tanh")).passed


def test_an_accepted_change_stays_accepted_while_its_label_outlives_commits(history):
    start(history)
    history.push(dense(150), pull_request(1))
    history.accept("2")
    merged = dense(150)
    for commit, origin in enumerate((MAIN, MAIN, pull_request(2), MAIN)):
        assert history.push(merged, origin, label="2.0", commit=str(commit)).passed
    assert not history.push(dense(200)).passed


@pytest.mark.parametrize("policy", [GROWTH, "limits: {parameter_count: 900}"])
def test_the_same_step_in_another_module_is_no_merge(history, policy):
    def two_layers(first, second):
        nodes = [make_node("MatMul", ["x", each], [f"y{each}"], name=f"/{each}/MatMul") for each in "ab"]
        outputs = [value(f"y{each}", ["batch", each]) for each in "ab"]
        weights = [weight("a", 8, first), weight("b", 8, second)]
        return model(graph(nodes, [value("x", ["batch", 8])], outputs, weights)).SerializeToString()

    history.upload(two_layers(40, 60), UPLOAD)
    history.store_policy(policy)
    history.push(two_layers(90, 60), pull_request(1))
    history.accept("2")
    assert not history.push(two_layers(40, 110)).passed
    assert history.push(two_layers(40, 61)).passed
    assert history.push(two_layers(90, 61)).passed


@pytest.mark.parametrize("trunk", ["main", "master", "develop"])
def test_a_new_branch_is_compared_with_the_trunk(history, trunk):
    history.store_policy(GROWTH)
    history.push(dense(100), Origin(trunk, gated=True))
    if trunk == "develop":
        history.push(dense(100), Origin("topic", "1", trunk, gated=True))
    history.push(dense(182), Origin("wider", gated=True))
    history.accept(history.last)
    assert outcome(history.push(dense(141), Origin("unreviewed", gated=True))) == (False, "1")
    history.push(dense(50), Origin("narrower", gated=True))
    assert outcome(history.push(dense(100), Origin("unchanged", gated=True))) == (True, "1")


def test_a_merged_change_stays_accepted_against_a_baseline_that_does_not_move(history):
    start(history, f"baseline: '1'\n{GROWTH}")
    history.push(dense(150), pull_request(1))
    history.accept("2")
    assert [history.push(dense(width)).passed for width in (150, 150, 151)] == [True, True, False]
    assert "1" in history.apply_retention()


def test_what_could_not_be_checked_is_accepted_for_one_version(history):
    start(history, f"baseline: production\n{GROWTH}")
    history.push(dense(100), pull_request(1))
    assert not history.accept("2").lasting and history.gate("2").recorded().passed
    assert not history.push(dense(100), pull_request(1)).passed


def test_retention_keeps_baselines_and_the_files_of_queued_runs(history):
    start(history)
    history.push(dense(100))
    with pytest.raises(RunsPending):
        history.push(dense(100), pull_request(1), policy="run:")
    for origin in (MAIN, MAIN, Origin("release", gated=True), pull_request(2)):
        history.push(dense(100), origin)
    history.push(dense(150))
    assert history.apply_retention() == {"2", "3", "5", "6"}


def test_retention_keeps_the_baseline_of_a_build_that_awaits_its_verdict(history):
    start(history)
    history.upload(dense(100), pull_request(1))
    history.push(dense(100))
    assert "1" in history.apply_retention()
    history.gate("2").judge(None, 0, record=True)
    assert history.apply_retention() == {"3"}


@pytest.mark.parametrize("order", [1, -1])
def test_builds_that_share_a_label_have_their_own_verdicts(history, order):
    start(history)
    develop, request, content = Origin("develop", gated=True), pull_request(1, "develop"), dense(108)
    history.push(dense(104), develop)
    for origin in [develop, request][::order]:
        history.upload(content, origin, label="abc", commit="abc")
    with pytest.raises(Conflict, match="Say which"):
        history.gate("abc").judge(None, 0, record=True)
    for origin in (develop, request):
        history.gate("abc", origin).judge(None, 0, record=True)
    recorded = [outcome(history.gate("abc", origin).recorded()) for origin in (develop, request)]
    assert recorded == [(True, "2"), (False, "1")]
    assert outcome(history.push(dense(108), develop)) == (True, "abc")


@pytest.mark.parametrize("commits", [("a", "b", "c"), (None, None, None)])
def test_a_revert_under_an_old_label_is_the_newest_build(history, commits):
    old = dense(50)
    history.push(old, policy=GROWTH, label="1.0", commit=commits[0])
    history.push(dense(100), policy="run: []", label="1.1", commit=commits[1])
    assert outcome(history.push(old, policy=GROWTH, label="1.0", commit=commits[2])) == (True, "1.1")
    assert outcome(history.push(dense(100), policy=GROWTH)) == (False, "1.0")


def test_other_sizes_leave_a_versions_figures_alone(history):
    content = dense(4)
    labels = [history.upload(content, commit="abc", sizes=InputSizes({"batch": size})) for size in (2, 5, 2)]
    assert labels == ["1", "2", "1"]
    with pytest.raises(Conflict, match="figures at batch=2"):
        history.upload(content, label="1", sizes=InputSizes({"batch": 9}))
    assert [history.catalog.version(history.model, label).summary.macs for label in "12"] == [64, 160]


@pytest.mark.parametrize(("spare", "passes"), [(128, True), (127, False)])
def test_a_completed_version_keeps_its_records_and_is_judged_with_its_data(history, spare, passes):
    content, data = with_data("w.bin")
    policy = f"limits: {{file_bytes: {len(content) + spare}}}\nforbid: [MatMul]"
    assert not history.push(content, policy=policy, label="rc").passed
    accepted = history.accept("rc", lasting=False)
    before = history.gate("rc").recorded()
    history.upload(content, Origin(), data, label="rc")
    assert (history.gate("rc").recorded(), history.gate("rc").accepted()) == (before, [accepted])
    history.sweep()
    statuses = [each.status for each in history.gate("rc").recorded().results]
    assert statuses == ["passed" if passes else "failed", "accepted"]
    assert history.push(dense(), policy=GROWTH).baseline == ("rc" if passes else None)
