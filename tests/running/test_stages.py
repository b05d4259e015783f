"""A watcher chooses a run's later stages, and a large base loads in a process of its own."""

import numpy as np
import psutil
import pytest

from onnxray.running import RunLimits
from onnxray.running.session import client
from tests.running.models import layer_weight, layers, model


def scaled(width=32):
    return layers(width=width, w2=layer_weight(2, width) * np.float32(1.5))


def test_unwanted_stages_are_left_out_and_the_comparison_is_the_same(result_of):
    whole = result_of(scaled(), layers())
    brief = result_of(scaled(), layers(), watcher=lambda *_: ())
    assert whole.profile and whole.run.against.suspects and whole.run.against.latency_ratio
    run = brief.run
    assert not (brief.profile or run.latency_ms or run.against.suspects or run.against.latency_ratio)
    assert run.against.outputs == whole.run.against.outputs and run.gaps == []


def test_a_ratio_stops_at_the_first_figure_that_the_watcher_accepts(run_of):
    shown = []

    def until_a_figure(run, pending):
        shown.append((run.against.latency_ratio, "ratio" in pending))
        return [] if run.against.latency_ratio else ["ratio"]

    run = run_of(scaled(), layers(), watcher=until_a_figure)
    assert shown[:2] == [(None, True), (run.against.latency_ratio, True)] and run.latency_ms is None


def test_suspects_are_found_with_the_weights_left_in_place(run_of):
    run = run_of(scaled(128), layers(width=128), watcher=lambda *_: ["suspects"])
    first = run.against.suspects[0]
    assert (first.node, first.error) == ("/block.2/MatMul", pytest.approx(0.5, rel=1e-3))


@pytest.mark.parametrize("loads", [True, False])
def test_a_base_in_a_second_process(run_of, monkeypatch, loads):
    monkeypatch.setattr(client, "_SIZES_LOADED_APART", range(10**6))
    head, base = (
        model("(float[N,2] x) => (float[N,2] y) { y = Mul(x, w) }", w=np.float32([n, n])) for n in (3, 2)
    )
    base.ir_version = base.ir_version if loads else 99
    before = set(psutil.Process().children())
    run = run_of(head, base, limits=RunLimits(), watcher=lambda *_: ())
    if loads:
        assert run.against.relative_error == pytest.approx(0.5)
    else:
        assert run.outcome == "ran" and "base.onnx could not be loaded" in run.not_compared
    assert set(psutil.Process().children()) == before


@pytest.mark.parametrize(("megabytes", "fits"), [(400, False), (1200, True)])
def test_two_processes_share_the_limit_on_memory(run_of, monkeypatch, megabytes, fits):
    monkeypatch.setattr(client, "_SIZES_LOADED_APART", range(10**6))
    # Each model keeps 240 MB for the value `all`.
    text = """(float[1] x) => (float[1] y) <int64[1] size = {60000000}> {
        row = Mul(x, w) all = Expand(row, size) y = ReduceMax(all) }"""
    head, base = (model(text, w=np.float32([n])) for n in (3, 2))
    run = run_of(head, base, limits=RunLimits(memory_bytes=megabytes * 10**6), watcher=lambda *_: ())
    assert run.outcome == "ran"
    assert run.against if fits else "more memory than the limit" in run.not_compared
