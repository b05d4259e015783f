"""What a limit, a crash or the inputs kept from being compared does not read as verified."""

import numpy as np
import onnx
import pytest

from onnxray.render.fix import headline
from onnxray.running.runtimes.base import RuntimeFailure
from onnxray.running.session.client import CrashError, RemoteSession
from tests.fixing.models import lacking, parsed, reasons
from tests.fixing.test_precision import kept
from tests.fixing.test_unreached import BRANCH, LOOP, rarely
from tests.support.runtimes import require_runtime

NEG = "(float[n,4] x) => (float[n,4] y) { y = Neg(x) }"
SELECT = "sure = Greater(a, least)  at = NonZero(sure)  t = Transpose(at)  y = GatherND(a, t)"
NO_MEMORY = RuntimeFailure("It needs more memory than the limit of 1 GB.", "memory")


def above(least, operator="Neg"):
    ports = f"(float[8,8] x) => (float[found] y) <float least = {{{least}}}>"
    return parsed(f"{ports} {{ a = {operator}(x)  {SELECT} }}")


def is_zero(x):
    return x.size and not x.any()


@pytest.fixture
def spoil(monkeypatch):
    """Makes the inferences for which `when(process, x)` holds fail. A crash also ends the process."""

    def spoil(when, failure):
        real = RemoteSession.run

        def run(session, feed):
            if "x" in feed and when(session._process, feed["x"]):
                if isinstance(failure, CrashError):
                    session._process.stop()
                raise failure
            return real(session, feed)

        monkeypatch.setattr(RemoteSession, "run", run)

    return spoil


def assert_is_a_prediction(result, cause):
    assert result.path, reasons(result)
    assert (result.fix.verified_on_target, result.fix.target_runtime) == (False, None)
    assert "only a prediction" in headline(result.fix)
    assert any("is a prediction" in note and cause in note for note in result.fix.notes), result.fix.notes


@pytest.mark.parametrize("is_large", [is_zero, lambda x: len(x) == 3], ids=["values", "sizes"])
def test_an_engine_that_runs_out_of_memory_has_not_verified(fix, spoil, is_large):
    require_runtime("tract")
    spoil(lambda process, x: not process.is_reference and is_large(x), NO_MEMORY)
    assert_is_a_prediction(fix(parsed(NEG), "tract"), "more memory")


def test_a_result_that_runs_out_of_memory_where_the_original_did_not_is_not_written(fix, spoil):
    seen = []
    spoil(lambda _, x: is_zero(x) and (seen.append(x) or len(seen) > 1), NO_MEMORY)
    result = fix(parsed(NEG), lacking("Neg"))
    assert result.path is None and "on zeros" in reasons(result) and "more memory" in reasons(result)


def test_the_probes_go_on_after_one_has_crashed_the_original(fix, spoil):
    spoil(lambda _, x: 0 < np.abs(x).max(initial=0) < 1e-3, CrashError("The runtime crashed."))
    probes = fix(parsed(NEG), lacking("Neg")).fix.probes
    assert "zeros" in probes and "tiny values" not in probes


@pytest.mark.long
@pytest.mark.parametrize("call", [BRANCH.format("r = Neg(x)"), LOOP], ids=["If", "Loop"])
def test_an_engine_has_verified_only_if_it_ran_every_branch(fix, tmp_path, call):
    require_runtime("openvino")
    assert_is_a_prediction(fix(rarely(call), "openvino"), "never ran")
    np.savez(tmp_path / "far.npz", x=np.full((2, 4), 2048, np.float32))
    assert fix(rarely(call), "openvino", tmp_path / "far.npz").fix.verified_on_target


def test_the_headline_names_a_branch_that_changed_its_opset_and_never_ran(fix):
    model, older = rarely(BRANCH.format("r = Neg(x)")), {"extends": "ort-cpu-1.32", "opset_range": [7, 13]}
    assert "a branch that never ran is unverified" in headline(fix(model, older).fix)
    assert "unverified" not in headline(fix(model).fix)


def test_the_headline_names_an_output_that_was_always_empty(fix):
    result = fix(above(1e4), lacking("Neg"))
    assert 'the output "y" is unverified' in headline(result.fix)
    assert_is_a_prediction(result, "empty")
    assert fix(above(0), lacking("Neg")).fix.verified_on_target
    assert "unverified" not in headline(fix(above(1e4)).fix)  # It is the same program.


@pytest.mark.long
def test_an_engine_has_not_verified_an_empty_output(fix):
    require_runtime("openvino")
    assert_is_a_prediction(fix(above(1e4), "openvino"), "empty")


@pytest.mark.parametrize("precision", ["float16", "int8"])
def test_a_node_that_feeds_only_an_empty_output_keeps_its_precision(fix, precision):
    graph = f"""(float[64,64] x) => (float[found] y, float[64,64] z) <float least = {{1e4}}> {{
        [unseen] a = MatMul(x, w)  {SELECT}  z = MatMul(x, v) }}"""
    model = parsed(graph, w=(64, 64), v=(64, 64))
    result = fix(model, **{precision: True})
    assert "unseen" in kept(result), reasons(result)
    assert model.graph.initializer[1].raw_data in [
        each.raw_data for each in onnx.load(result.path).graph.initializer
    ]


def test_empty_outputs_do_not_vouch_for_an_approximation(fix):
    result = fix(above(1e4, "Erf"), lacking("Erf"))
    assert result.path is None and '"y" is empty on every input' in reasons(result)


@pytest.mark.long
@pytest.mark.parametrize(
    ("nodes", "probe"),
    [
        ("a = Mul(x, x)  b = Add(a, floor)  y = Log(b)", "tiny values"),  # float16 ends at 6e-8.
        ("a = Mul(x, gain)  b = Mul(a, a)  y = Sqrt(b)", "large values"),  # And at 65,504, or 256 squared.
    ],
    ids=["underflow", "overflow"],
)
def test_an_npu_has_not_verified_what_leaves_float16(fix, nodes, probe):
    require_runtime("qnn")
    graph = (
        f"(float[1,256] x) => (float[1,256] y) <float floor = {{1e-10}}, float gain = {{60}}> {{ {nodes} }}"
    )
    assert_is_a_prediction(fix(parsed(graph), "ort-qnn"), probe)


@pytest.mark.long
def test_an_npu_that_is_wrong_on_other_values_is_not_written_for(fix, monkeypatch):
    require_runtime("qnn")
    real = RemoteSession.run

    def wrong_on_zeros(session, feed):
        is_wrong = not session._process.is_reference and is_zero(feed.get("x", np.ones(1)))
        return {name: item + is_wrong for name, item in real(session, feed).items()}

    monkeypatch.setattr(RemoteSession, "run", wrong_on_zeros)
    result = fix(parsed("(float[1,64] x) => (float[1,64] y) { y = Tanh(x) }"), "ort-qnn")
    assert result.path is None and "on zeros" in reasons(result)


@pytest.mark.long
def test_an_engine_whose_own_precision_ruins_the_answer_has_not_verified(fix):
    """The products cancel but for a thousandth, which bfloat16 cannot hold."""
    require_runtime("openvino")
    w = np.random.default_rng(0).normal(size=(32, 32)).astype(np.float32)
    graph = "(float[4,32] x) => (float[4,32] y) { a = MatMul(x, w)  b = MatMul(x, v)  y = Sub(b, a) }"
    result = fix(parsed(graph, w=w, v=w * np.float32(1.001)), "openvino")
    if not any("by default" in note for note in result.fix.notes):
        pytest.skip("OpenVINO computes in float32 on this processor.")
    assert_is_a_prediction(result, "precision")
