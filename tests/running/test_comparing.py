"""Outputs against a base or the samples, and the nodes to blame."""

import numpy as np
import onnx
import pytest

from onnxray.running.compare import isolation
from onnxray.running.compare.outputs import Distance
from tests.running.models import alarms, finding, ints, layer_weight, layers, model
from tests.support.builders import noise


def without_names(proto):
    inner = {
        name: f"val_{number}" for number, node in enumerate(proto.graph.node[:-1]) for name in node.output
    }
    for node in proto.graph.node:
        node.name = ""
        node.input[:], node.output[:] = (
            [inner.get(name, name) for name in names] for names in (node.input, node.output)
        )
    return proto


def unary(operator, output="y", element="float"):
    return model(f"({element}[N,8] x) => ({element}[N,8] {output}) {{ {output} = {operator}(x) }}")


def test_the_figures_are_over_all_cases(run_of):
    inputs = [noise("first", 3, 8), noise("second", 5, 8)]
    run = run_of(unary("Relu"), against=unary("Neg"), samples=[{"x": x, "y": x} for x in inputs])
    x = np.concatenate(inputs).astype(np.float64)
    head = np.maximum(x, 0)
    for comparison, base in [(run.against, -x), (run.expected, x)]:
        [output] = comparison.outputs
        assert output.cosine == pytest.approx(
            (head * base).sum() / np.linalg.norm(head) / np.linalg.norm(base)
        )
        assert output.relative_error == pytest.approx(np.linalg.norm(head - base) / np.linalg.norm(base))
        assert output.max_error == pytest.approx(np.abs(head - base).max())
        assert output.agreement == np.mean(head.argmax(-1) == base.argmax(-1))
        assert (comparison.cosine, comparison.relative_error) == (output.cosine, output.relative_error)


@pytest.mark.parametrize(
    ("head", "base", "figures"),
    [
        ([0.0, 0.0], [0.0, 0.0], (1, 0, 1, None)),
        ([1.0, 0.0], [0.0, 0.0], (0, 1, 1, None)),
        ([1, 2, 3, 4], [1, 2, 3, 4], (1, 0, 1, None)),
        ([-np.inf, 2.0], [-np.inf, 1.0], (1, 1, 1, None)),
        (np.float16([-65504, 2]), np.float32([-3.4e38, 1]), (1, 1, 1, None)),
        ([1e300, 1e300], [1e300, 1e300], (1, 0, 1, None)),
        ([np.nan, 1.0], [0.0, 1.0], (None, None, None, "non_finite")),
        ([1.0, 2.0], [[1.0, 2.0]], (None, None, None, "shape")),
        (np.array(["a", "b"], object), np.array(["a", "c"], object), (None, None, 0.5, None)),
        (np.array(["a"], object), [1], (None, None, None, "type")),
    ],
)
def test_edges_of_the_figures(head, base, figures):
    distance = Distance()
    distance.add(np.array(head), np.array(base))
    output = distance.result("y", False)
    assert (output.cosine, output.relative_error, output.agreement, output.mismatch) == figures


def test_a_missing_or_reshaped_output_never_agrees(run_of):
    base = model("(float[N,8] x) => (float[N,8] y, int64[N,1] best) { y = Relu(x) best = ArgMax<axis=1>(x) }")
    missing = run_of(unary("Relu"), against=base).against
    assert [(each.name, each.mismatch) for each in missing.outputs] == [("y", None), ("best", "missing")]
    assert (missing.cosine, missing.relative_error) == (None, None)
    reshaped = run_of(model("(float[N,8] x) => (float[8,N] y) { y = Transpose(x) }"), against=unary("Relu"))
    assert reshaped.against.cosine is None
    assert reshaped.against.outputs[0].detail == "[8, 1] where [1, 8] was expected"


def test_renames_and_precision_are_bridged(run_of):
    head = model("(float16[N,8] pixels) => (float16[N,8] scores) { scores = Tanh(pixels) }")
    against = run_of(head, against=unary("Tanh")).against
    assert against.outputs[0].name == "scores" and 0 < against.relative_error < 1e-3


def test_the_head_takes_the_sizes_that_the_base_fixes(run_of):
    head = model("(float[N,T] x) => (float[N,T] y) { y = Relu(x) }")
    run = run_of(head, against=model("(float[4,7] x) => (float[4,7] y) { y = Relu(x) }"))
    assert (run.dims, run.against.relative_error) == ({"N": 4, "T": 7}, 0)


def test_a_small_classifier_is_compared_on_many_rows(run_of):
    def above(level):
        return model("(float[N,1] x) => (bool[N,1] y) { y = Greater(x, level) }", level=np.float32(level))

    # A standard normal number lies between 0 and 1 about a third of the time.
    assert 0.5 < run_of(above(1), against=above(0), cut_short=True).against.outputs[0].agreement < 0.8


def test_the_same_bytes_are_not_run_again(run_of):
    against = run_of(layers(), against=layers()).against
    assert (against.same_files, against.cosine, against.latency_ratio.value) == (True, 1, 1)


@pytest.mark.parametrize(
    ("base", "words"),
    [
        (model("(float[N,8] x, float[N,8] z) => (float[N,8] y) { y = Add(x, z) }"), 'has the input "z"'),
        (unary("Abs", element="int64"), 'takes "x" as int64'),
        (model("(float[N,9] x) => (float[N,9] y) { y = Relu(x) }"), "does not run on the same inputs"),
        (unary("NoSuchOperator"), "could not be loaded"),
    ],
)
def test_a_base_that_cannot_be_compared_is_no_alarm(run_of, base, words):
    run = run_of(unary("Relu"), against=base)
    assert (run.outcome, run.against, alarms(run)) == ("ran", None, {})
    assert words in run.not_compared and words in finding(run, "not_compared").message


def noisy(scale):
    return model(
        """(float[N,128] x) => (float[N,128] y, float[N,128] steady) {
        noise = RandomNormalLike(x) small = Mul(noise, scale) y = Add(x, small) steady = Relu(x) }""",
        scale=np.float32(scale),
    )


def test_a_random_output_is_marked_and_left_out(run_of):
    run = run_of(noisy(1), against=noisy(0.9))
    assert [output.random for output in run.outputs] == [True, False]
    assert [output.random for output in run.against.outputs] == [True, False]
    assert (run.against.relative_error, run.against.suspects) == (0, [])
    assert finding(run, "random_output").severity == "info"


def test_an_output_that_became_random_did_change(run_of):
    run = run_of(noisy(1), against=noisy(0))
    assert not run.against.outputs[0].random and run.against.relative_error > 0.5


@pytest.mark.parametrize("layer", [0, 2, 3])
def test_the_changed_layer_is_the_only_suspect_across_renames(run_of, layer):
    head = layers(prefix="new_", **{f"w{layer}": layer_weight(layer) * 1.5})
    [suspect] = run_of(head, against=layers()).against.suspects
    assert (suspect.node, suspect.op_type) == (f"/new_block.{layer}/MatMul", "MatMul")
    assert suspect.error == pytest.approx(0.5, abs=1e-4)


def test_nodes_that_add_no_error_are_kept_beside_the_suspects(run_of):
    against = run_of(layers(w2=layer_weight(2) * 1.5), against=layers()).against
    worst, *others = against.node_errors
    assert (worst.node_id, worst.error) == (against.suspects[0].node_id, 0.5)
    assert len(others) >= 3 and all(each.error < 1e-5 for each in others)


def test_slices_give_the_same_suspects(run_of, monkeypatch):
    monkeypatch.setattr(isolation, "_SLICE_BYTES", 3 * 32 * 4)
    head = layers(6, w1=layer_weight(1) * 1.25, w4=layer_weight(4) * 2)
    found = run_of(head, against=layers(6)).against.suspects
    assert [(each.node, round(each.error, 3)) for each in found] == [
        ("/block.4/MatMul", 1),
        ("/block.1/MatMul", 0.25),
    ]


@pytest.mark.parametrize("scheme", ["dynamic", "QDQ", "QOperator"])
def test_a_wrong_scale_is_the_first_suspect_from_float_to_int8(run_of, tmp_path, scheme):
    from onnxruntime import quantization

    class Calibration(quantization.CalibrationDataReader):
        feeds = iter([{"x": 4 * noise("calibration", 64, 32)}])

        def get_next(self):
            return next(self.feeds, None)

    path = tmp_path / "int8.onnx"
    if scheme == "dynamic":
        quantization.quantize_dynamic(layers(), path, reduce_range=True)
    else:
        form = quantization.QuantFormat[scheme]
        quantization.quantize_static(layers(), path, Calibration(), form, reduce_range=True)
    head = onnx.load(path)
    [scale] = [each for each in head.graph.initializer if each.name == "w2_scale"]
    scale.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(scale) / 2, scale.name))
    run = run_of(head, against=without_names(layers()))
    first, second, *_ = run.against.suspects
    assert first.node.startswith("/block.2/MatMul") and first.error == pytest.approx(0.5, abs=0.03)
    assert second.error < 0.1
    assert finding(run, "compared_on_generated_inputs").severity == "info"


def test_a_folded_normalisation_is_no_suspect(run_of):
    w, gain = noise("w", 4, 2, 1, 1), np.float32([2, 3, 4, 5])
    ends = "(float[1,2,6,6] x) => (float[1,4,6,6] y)"
    base = model(
        f"""{ends} {{ c = Conv(x, w) n = BatchNormalization<epsilon=0.0>(c, gain, zeros, zeros, ones)
        r = Relu(n) y = Mul(r, k) }}""",
        w=w,
        gain=gain,
        zeros=gain * 0,
        ones=gain / gain,
        k=np.float32(1),
    )
    head = model(
        f"{ends} {{ c = Conv(x, w) r = Relu(c) [scaling] y = Mul(r, k) }}",
        w=w * gain[:, None, None, None],
        k=np.float32(1.1),
    )
    assert [each.node for each in run_of(head, against=base).against.suspects] == ["scaling"]


def test_a_retrained_model_gets_figures_and_no_suspects(run_of):
    head = layers(8, **{f"w{layer}": layer_weight(layer + 100) for layer in range(8)})
    run = run_of(head, against=layers(8), cut_short=True)
    assert run.against.cosine < 0.9 and run.against.suspects == [] and alarms(run) == {}
    assert "as after training" in finding(run, "cut_short").message


def test_expected_outputs_of_another_shape_are_a_result(run_of):
    run = run_of(unary("Relu"), samples={"x": noise("x", 2, 8), "y": ints(1, 2)})
    assert (run.outcome, run.expected.cosine, run.expected.outputs[0].mismatch) == ("ran", None, "shape")


def test_a_suspect_among_dynamically_quantized_layers_with_nothing_between_them(run_of):
    floats, quantized, weights, stored = [], [], {}, {}
    for n in range(3):
        weights[f"w{n}"] = weight = layer_weight(n)
        scale = np.abs(weight).max() / 63
        stored[f"q{n}"] = np.round(weight / scale).astype(np.int8)
        stored[f"s{n}"] = np.float32(scale * 2 if n == 1 else scale)
        floats.append(f"x{n + 1} = MatMul(x{n}, w{n})")
        quantized.append(
            f"a{n}, b{n}, c{n} = DynamicQuantizeLinear(x{n}) m{n} = Mul(b{n}, s{n}) "
            f'["layer{n}"] i{n} = MatMulInteger(a{n}, q{n}, c{n}) f{n} = Cast<to=1>(i{n}) x{n + 1} = Mul(f{n}, m{n})'
        )
    ports = "(float[4,32] x0) => (float[4,32] x3)"
    base = model(f"{ports} {{ {' '.join(floats)} }}", **weights)
    first = run_of(model(f"{ports} {{ {' '.join(quantized)} }}", **stored), against=base).against.suspects[0]
    assert first.node == "layer1"
    assert first.error == pytest.approx(1, abs=0.05)
