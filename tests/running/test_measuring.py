"""What is measured beside outputs. How exact the times are is a matter for `benchmarks/runs_latency.py`."""

import os
import subprocess
import sys

import numpy as np
import pytest

from onnxray.running.timing import median_interval, needed_width
from tests.running.models import ints, layers, model


def test_a_run_has_latency_memory_and_a_profile(result_of):
    result = result_of(layers(3), dims={"N": 5})
    run, profile = result.run, result.profile
    assert 0 < run.latency_ms.median <= run.latency_ms.p90 and run.latency_ms.load > 0
    assert run.peak_memory_bytes > 0 and run.inference_count >= 7
    assert run.macs == 3 * 5 * 32 * 32
    assert sorted(row.node_id for row in profile.nodes) == list(range(6))
    assert {group.name: group.node_count for group in profile.operators} == {"MatMul": 3, "Tanh": 3}
    assert {group.name: group.node_count for group in profile.modules} == {f"block.{n}": 2 for n in range(3)}
    assert sum(row.milliseconds for row in profile.nodes) == pytest.approx(profile.total_ms)


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux says how long a thread has waited")
def test_a_run_notices_that_other_work_shares_its_cores(run_of):
    rivals = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(2 * os.cpu_count())]
    try:
        latency = run_of(layers(8, 128), dims={"N": 256}).latency_ms
    finally:
        for rival in rivals:
            rival.kill()
            rival.wait()
    assert latency.machine_busy and latency.idle_at_least > 0


def test_a_fused_node_counts_for_its_convolution(stored, result_of):
    fused = stored(
        model("(float[1,16,8,8] x) => (float[1,16,6,6] y) { c = Conv(x, w) y = Relu(c) }", w=(16, 16, 3, 3))
    )
    [row] = [row for row in result_of(fused).profile.nodes if "Conv" in row.op_type]
    assert fused.report.node(row.node_id).op_type == "Conv"


def test_macs_that_depend_on_the_data_are_counted(run_of):
    proto = model(
        "(float[6,4] x, bool[6] keep) => (float[K,3] y) { rows = Compress<axis=0>(x, keep) y = MatMul(rows, w) }",
        w=(4, 3),
    )
    run = run_of(proto, samples={"x": np.ones((6, 4)), "keep": np.array([1, 0, 1, 0, 0, 0], bool)})
    assert run.macs == 2 * 4 * 3


def test_every_trip_of_a_loop_counts(result_of):
    proto = model(
        """(float[2,4] x, int64 trips) => (float[2,4] y) <bool go = {1}> {
        y = Loop(trips, go, x) <body = step (int64 i, bool on, float[2,4] s) => (bool more, float[2,4] t) {
            more = Identity(on) t = MatMul(s, w) }> }""",
        w=(4, 4),
    )
    result = result_of(proto, samples={"x": np.ones((2, 4)), "trips": ints(7).reshape(())})
    assert result.run.macs == 7 * 2 * 4 * 4
    assert {"Loop", "MatMul"} <= {row.op_type for row in result.profile.nodes if row.node_id is not None}


def test_four_times_the_work_reads_as_slower(run_of):
    ratio = run_of(layers(8, 128), against=layers(2, 128), dims={"N": 64}).against.latency_ratio
    assert 1.5 < ratio.low < ratio.value < ratio.high


@pytest.mark.parametrize(("count", "ranks"), [(6, (1, 6)), (10, (2, 9)), (20, (6, 15)), (100, (40, 61))])
def test_the_interval_is_that_of_the_sign_test_tables(count, ranks):
    assert median_interval(list(range(count, 0, -1))) == ranks


@pytest.mark.parametrize(
    ("ratio", "width"),
    [(1, 0.02), (1.2, 0.02), (1.5, 0.0405), (1 / 1.5, 0.0405), (2, 0.0609), (0.01, 0.0609)],
)
def test_only_a_large_change_may_have_a_wider_interval(ratio, width):
    # ln 1.5 is 0.405, and 1.03 squared is 1.0609.
    assert needed_width(ratio) == pytest.approx(width, abs=1e-4)
