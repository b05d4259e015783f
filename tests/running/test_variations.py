"""Faults that show only in another batch, at other sizes, with padding, or without the optimiser."""

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

from onnxray.cli.main import cli
from onnxray.running import RunLimits
from onnxray.running.runtimes.base import RuntimeFailure
from onnxray.running.session.client import RemoteSession
from tests.running.models import alarms, finding, ints, model
from tests.support.builders import noise

NORMALISED = """(float[BATCH,16] x) => (float[BATCH,8] y) {
    z = MatMul(x, w) squares = Mul(z, z) power = STEP size = Sqrt(power) y = Div(z, size) }"""
POSITIONS = """(float[1,frames,8] x) => (float[1,length,8] y) { sizes = Shape(x) count = Gather(sizes, one) STEP
    numbers = Cast<to=1>(positions) column = Unsqueeze(numbers, axis) angles = Sin(column) y = Add(x, angles) }"""
COUNTED = "positions = Range(zero, count, one)"
TRACED = "end = Unsqueeze(count, first) positions = Slice(traced, first, end)"
CLAMPED = "all = Range(zero, count, one) positions = Min(all, limit)"
GRID = """(float[1,3,height,width] x) => (float[1,3,rows,columns] y) {
    h = Shape<start=2, end=3>(x) v = Shape<start=3>(x) grid = Concat<axis=0>(lead, STEP) y = Reshape(x, grid) }"""
RECURRENT = (
    "(float[steps,1,8] x, int32[1] lengths) => (float[1,1,6] y) { all, y = GRU<hidden_size=6>(x, w, r STEP) }"
)
MASKED = """(float[batch,T,4] x, int64[batch,T] mask) => (float[batch,T,4] y) {
    wide = Cast<to=1>(mask) keep = Unsqueeze(wide, last) kept = Mul(x, keep) STEP }"""


def normalised(step="ReduceMean<axes=[1]>(squares)", batch="batch"):
    return model(NORMALISED.replace("STEP", step).replace("BATCH", batch), w=(16, 8))


def positions(step, limit=100):
    constants = {"zero": np.int64(0), "one": np.int64(1), "axis": ints(1), "first": ints(0)}
    return model(POSITIONS.replace("STEP", step), **constants, traced=np.arange(limit), limit=np.int64(limit))


def grid(order):
    return model(GRID.replace("STEP", order), lead=ints(1, 3))


def recurrent(rest):
    return model(RECURRENT.replace("STEP", rest), w=noise("w", 1, 18, 8) / 3, r=noise("r", 1, 18, 6) / 3)


def masked(step):
    return model(MASKED.replace("STEP", step), last=ints(2))


FAULTS = {
    "mixed batch": (normalised(), normalised("ReduceMean(squares)"), "another batch", {"x": (1, 16)}),
    "swapped sides": (grid("h, v"), grid("v, h"), "other sizes", {"x": (1, 3, 8, 8)}),
    "traced length": (positions(COUNTED), positions(TRACED, 700), "a long input", {"x": (1, 20, 8)}),
    "clamped length": (positions(COUNTED), positions(CLAMPED, 1500), "a long input", {"x": (1, 20, 8)}),
    "smaller table": (positions(TRACED, 512), positions(TRACED, 500), "a long input", {"x": (1, 20, 8)}),
    "ignored lengths": (recurrent(", , lengths"), recurrent(""), "", {"x": (12, 1, 8)}),
}


@pytest.mark.parametrize("has_samples", [False, True])
@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_that_the_usual_inputs_hide_is_found(run_of, name, has_samples):
    base, head, variation, shapes = FAULTS[name]
    extra = {"lengths": np.int32([12])} if name == "ignored lengths" else {}
    samples = [{"x": noise(f"x{n}", *shapes["x"]) * np.float32(n + 1)} | extra for n in range(3)]
    against = run_of(head, base, samples if has_samples else None).against
    assert against.outputs[0].mismatch or against.relative_error > 0.1
    assert against.worst_inputs.variation.startswith(variation)


def test_a_head_that_fails_where_the_base_runs_is_an_error_with_its_node(run_of):
    run = run_of(positions(TRACED), positions(COUNTED))
    assert alarms(run) == {"fails_to_run": "error"}
    failure = finding(run, "fails_to_run")
    assert "a long input (frames=" in failure.message and "Add" in failure.message
    assert run.against.cosine is None and run.against.worst_inputs.shapes["x"][1] > 100


def test_a_size_that_only_the_head_lacks_the_memory_for_leaves_a_gap(run_of, monkeypatch):
    real, long_inputs = RemoteSession.run, []

    def run(session, feed):
        if feed["x"].shape[1] > 100 and (
            long_inputs.append(feed) or len(long_inputs) > 1
        ):  # The base goes first.
            raise RuntimeFailure("It needs more memory than the limit of 1 GB.", "memory")
        return real(session, feed)

    monkeypatch.setattr(RemoteSession, "run", run)
    gaps = run_of(positions(COUNTED + " unused = Neg(x)"), positions(COUNTED), cut_short=True).gaps
    assert any("Not all sizes were compared" in gap.message and "--memory" in gap.advice for gap in gaps)


SOUND = {
    "the same bound in both": (positions(TRACED), positions(TRACED + " unused = Neg(x)")),
    "a bound that was lifted": (positions(TRACED), positions(COUNTED)),
    "a head that declares its batch": (normalised(), normalised("ReduceMean(squares)", batch="1")),
    "a base with a fixed batch": (normalised("ReduceMean(squares)", batch="1"), normalised()),
    "other values at padded positions": (masked("y = Tanh(x)"), masked("y = Tanh(kept)")),
    "a pinned size in both": tuple(
        model(f"(float[batch,T] x) => (float[batch,T] y) {{ y = Add({order}) }}", w=(20,))
        for order in ("x, w", "w, x")
    ),
}


@pytest.mark.parametrize("name", SOUND)
def test_a_sound_change_raises_no_alarm(run_of, name):
    base, head = SOUND[name]
    run = run_of(head, base)
    assert not alarms(run) and run.against.relative_error < 1e-5


def test_padding_that_the_base_fills_with_zeros_must_stay_zero(run_of):
    assert run_of(masked("y = Tanh(x)"), masked("y = Tanh(kept)")).against.relative_error > 0.1


def test_padded_positions_of_samples_are_left_out(run_of):
    samples = {"x": noise("x", 2, 6, 4), "mask": np.int64([[1] * 6, [1] * 3 + [0] * 3])}
    assert run_of(masked("y = Tanh(kept)"), masked("y = Tanh(x)"), samples).against.relative_error == 0


@pytest.mark.parametrize("batch", [1, 3])
def test_a_suspects_harm_leaves_out_padded_positions(run_of, batch):
    x = np.ones((batch, 4, 4), np.float32)
    x[:, :, 0] = -1
    x[:, 2:] = -100 - np.arange(8).reshape(2, 4)
    head, base = (masked(f"y = LeakyRelu<alpha={alpha}>(x)") for alpha in (1.0, 0.5))
    (suspect,) = run_of(head, base, {"x": x, "mask": np.int64([[1, 1, 0, 0]] * batch)}).against.suspects
    # At each position that counts, three elements are 1, and the other moves from -0.5 to -1.
    assert suspect.harm == pytest.approx(0.5 / np.sqrt(3.25))


def test_padded_positions_are_no_decisions_and_do_not_agree(run_of):
    text = """(float[batch,T,4] x, int64[batch] lengths) => (float[batch,T,4] y) { y = STEP(x) }"""
    head, base = (model(text.replace("STEP", step)) for step in ("Neg", "Tanh"))
    samples = {"x": noise("x", 2, 6, 4), "lengths": np.int64([6, 2]), "labels": np.zeros((2, 6), np.int64)}
    against = run_of(head, base, samples).against
    assert (against.decisions.kept, against.decisions.total, against.outputs[0].agreement) == (0, 8, 0)


def classifier(step):
    """Its logits share an offset, which keeps their cosine above 0.99 whatever happens."""
    text = f"(float[batch,4] x) => (float[batch,4] logits) {{ {step} logits = Add(z, offset) }}"
    return model(text, offset=np.float32(-50))


def test_decisions_that_are_lost_in_another_batch_count(run_of):
    samples = [{"x": np.float32([row]) * (number + 1)} for number, row in enumerate(np.eye(4))]
    head = classifier("all = ReduceMax<axes=[0]>(x) z = Max(x, all)")
    against = run_of(head, classifier("z = Identity(x)"), samples).against
    assert against.cosine > 0.99
    assert against.decisions.in_words == "keeps 1 of 3 best classes on another batch (batch=3)"


def test_no_decisions_are_claimed_where_a_variation_changes_the_shape(run_of):
    samples = [{"x": noise(f"x{number}", 1, 4)} for number in range(3)]
    against = run_of(classifier("z = ReduceMax<axes=[0]>(x)"), classifier("z = Identity(x)"), samples).against
    assert against.outputs[0].mismatch == "shape" and against.decisions is None


def test_the_verdict_names_the_variation(tmp_path):
    head, base, policy = (tmp_path / name for name in ("head.onnx", "base.onnx", "policy.yaml"))
    onnx.save(normalised("ReduceMean(squares)"), head)
    onnx.save(normalised(), base)
    policy.write_text("run: {outputs: {min_cosine: 0.99}}")
    result = CliRunner().invoke(cli, ["check", str(head), "--baseline", str(base), "--policy", str(policy)])
    assert result.exit_code == 1 and "furthest off on another batch (batch=3)" in result.output


def test_variations_of_samples_stay_in_the_range_that_a_quantized_model_was_tuned_to(run_of):
    ports = "(float[batch,T,4] x) => (float[batch,T,4] y)"
    base = model(ports + "{ y = Identity(x) }")
    head = model(
        ports + "{ q = QuantizeLinear(x, step, zero) y = DequantizeLinear(q, step, zero) }",
        step=np.float32(1 / 255),
        zero=np.uint8(0),
    )
    run = run_of(head, base, {"x": np.random.default_rng(0).random((1, 20, 4), np.float32)})
    assert not alarms(run) and run.against.relative_error < 0.005


@pytest.mark.parametrize("batch", ["batch", "N", "?"])
@pytest.mark.parametrize("step", ["ReduceMean(squares)", "ReduceMax<axes=[0]>(squares)"])
def test_items_that_mix_are_found_without_a_baseline(run_of, step, batch):
    run = run_of(normalised(step, batch))
    assert alarms(run) == {"batch_dependent": "warning"}
    assert finding(run, "batch_dependent").places[0].name == "y"


INDEPENDENT = {
    "sound": normalised(),
    "an axis that may be no batch": normalised("ReduceMean(squares)", batch="points"),
    "points": model(
        "(float[N,3] x) => (float[N,3] y) { centre = ReduceMean<axes=[0]>(x) y = Sub(x, centre) }"
    ),
    "attention between rows": model(
        "(float[N,8] x) => (float[N,8] y) { keys = Transpose(x) weights = MatMul(x, keys) y = MatMul(weights, x) }"
    ),
    "random": model("(float[batch,8] x) => (float[batch,8] y) { r = RandomNormalLike(x) y = Add(x, r) }"),
    "a loss over the batch": model("(float[batch,8] x) => (float[1,1] y) { y = ReduceMean(x) }"),
    "the batch on the second axis": model("(float[batch,3] x) => (float[3,batch] y) { y = Transpose(x) }"),
    "padded": masked("y = Tanh(kept)"),
}


@pytest.mark.parametrize("name", INDEPENDENT)
def test_no_dependence_on_the_batch_is_claimed(run_of, name):
    run = run_of(INDEPENDENT[name])
    assert not {"batch_dependent", "optimizer_mismatch"} & {each.code for each in run.findings}


def test_dynamic_quantization_explains_a_dependence_on_the_batch(run_of):
    run = run_of(
        model("""(float[batch,4] x) => (float[batch,4] y) {
            q, scale, zero = DynamicQuantizeLinear(x) y = DequantizeLinear(q, scale, zero) }""")
    )
    assert finding(run, "batch_dependent").severity == "info" and not alarms(run)


def test_an_optimisation_that_merges_two_quantizations_is_found(run_of):
    text = """(float[64] x) => (float[64] y) { a = QuantizeLinear(x, s, z) b = DequantizeLinear(a, s, z)
        d = QuantizeLinear(b, t, z) y = DequantizeLinear(d, t, z) }"""
    run = run_of(model(text, s=np.float32(0.5), t=np.float32(0.02), z=np.uint8(128)))
    assert alarms(run) == {"optimizer_mismatch": "warning"}


def test_a_wrong_fusion_is_found_at_its_node(run_of):
    text = """(float[6,6] x) => (float[6] y) {
        lit = Tanh(x) turned = Transpose<perm=[1,0]>(lit) ["product"] pooled = MatMul(turned, w) y = Neg(pooled) }"""
    run = run_of(model(text, w=(6,)))
    assert finding(run, "optimizer_mismatch").places[0].name == "product"


def test_a_model_that_loads_only_without_optimisations_is_told_so(run_of):
    text = """(float[N,8] x) => (float[N,4] y) {
        z = MatMul(x, w) kept = Dropout(z) unit = Div(one, one) y = Mul(kept, unit) }"""
    run = run_of(model(text, w=(8, 4), one=np.float32(1)))
    assert alarms(run) == {"does_not_load": "error", "optimizer_mismatch": "warning"}


def test_another_runtime_is_compared_at_odd_sizes(run_of):
    pytest.importorskip("openvino")
    text = """(float[1,3,height,width] x) => (float[1,3,rows,columns] y) {
        y = MaxPool<kernel_shape=[2,2], strides=[2,2], pads=[1,1,1,1], ceil_mode=1>(x) }"""
    run = run_of(model(text), runtime="openvino", limits=RunLimits())
    assert "other sizes (height=97, width=131)" in finding(run, "runtime_mismatch").message


def test_a_model_that_magnifies_rounding_does_not_blame_the_optimiser(run_of):
    """Folding the scale into the weights rounds otherwise, and the sine of a huge number makes noise of that."""
    text = "(float[batch,4,8,8] x) => (float[batch,4,8,8] y) { z = Conv(x, w) phase = Mul(z, turns) y = Sin(phase) }"
    assert not alarms(run_of(model(text, w=(4, 4, 1, 1), turns=np.full((4, 1, 1), 1234567, np.float32))))
