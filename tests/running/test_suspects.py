"""The first suspect is the node that was changed, or the one that does the harm."""

import numpy as np
import onnx
import pytest

from onnxray.gate.causes.naming import suspect_causes
from onnxray.render.run import run_blocks
from onnxray.running import timing
from tests.running.models import ints, layer_weight, model
from tests.support.builders import noise


@pytest.fixture(autouse=True)
def no_timing(monkeypatch):
    monkeypatch.setattr(timing, "_LATENCY_SECONDS", 0)
    monkeypatch.setattr(timing, "_RATIO_SECONDS", 0)


@pytest.fixture
def suspects_of(run_of):
    return lambda head, base, **options: run_of(head, against=base, **options).against.suspects


def named(suspects):
    return [(each.node, each.change) for each in suspects]


def pair(source, name):
    """A Q/DQ pair that makes `name`, whose QuantizeLinear is called `name_q`."""
    settings = f"{name}_scale, {name}_zero"
    return f"{name}_q = QuantizeLinear({source}, {settings}) {name} = DequantizeLinear({name}_q, {settings})"


def scale(name, step, zero=128):
    return {f"{name}_scale": np.float32(step), f"{name}_zero": np.uint8(zero)}


def strided(stride, ending="pooled = GlobalMaxPool(body) y = Conv(pooled, c)"):
    return model(
        f"""(float[1,3,16,16] x) => (float[1,8,H,W] y) {{ culprit = Conv<strides=[{stride},{stride}]>(x, a)
        lit = Relu(culprit) body = Conv(lit, b) {ending} }}""",
        a=(8, 3, 3, 3),
        b=(8, 8, 3, 3),
        c=(8, 8, 1, 1),
    )


def test_a_changed_stride_is_blamed_and_shown(run_of):
    run = run_of(strided(1), against=strided(2))
    change = "strides [2, 2] → [1, 1]"
    [suspect] = run.against.suspects
    assert (suspect.node, suspect.change) == ("culprit", change)
    assert run.against.node_errors[0].node_id == suspect.node_id
    assert change in suspect_causes(run.against.suspects)[0].message
    assert change in repr(run_blocks(run, "head"))


def test_an_edit_that_reshapes_the_output_is_blamed(suspects_of):
    found = suspects_of(*(strided(stride, "y = Conv(body, c)") for stride in (1, 2)))
    assert named(found) == [("culprit", "strides [2, 2] → [1, 1]")]


def chain(step, ending="y = MatMul(s, b)", output="float[8,32] y", **weights):
    text = f"(float[8,32] x) => ({output}) {{ h = MatMul(x, a) {step} {ending} }}"
    return model(text, **{"a": layer_weight(0), "b": layer_weight(1)} | weights)


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        (chain("s = Relu(h)"), chain("s = Tanh(h)"), ("s", "Relu → Tanh")),
        (chain("s = Relu(h)"), chain("r = Relu(h) s = Sqrt(r)"), ("s", "this node was added")),
        (chain("s = Relu(h)"), chain("", "y = MatMul(h, b)"), ("y", "the Relu before it was removed")),
        (
            chain("s = Relu(h)", "z = MatMul(s, b) y = Softmax(z)"),
            chain("s = Relu(h)"),
            ("y", "the Softmax after it was removed"),
        ),
        (
            chain("s = Relu(h)"),
            chain("s = Relu(h)", b=layer_weight(1) * 1.5),
            ("y", 'weight "b": moved by about 50%'),
        ),
        (
            chain("", "y = ArgMax<axis=0, keepdims=0>(h)", "int64[M] y"),
            chain("", "y = ArgMax<axis=1, keepdims=0>(h)", "int64[M] y"),
            ("y", "axis 0 → 1"),
        ),
    ],
    ids=["replaced", "added", "removed", "last step removed", "weight", "integer output"],
)
def test_each_kind_of_edit_is_named(suspects_of, before, after, expected):
    assert named(suspects_of(after, before)) == [expected]


def test_an_edit_with_no_effect_is_no_suspect(suspects_of):
    def version(alpha, gain):
        return chain(f"r = Relu(h) s = LeakyRelu<alpha={alpha}>(r)", b=layer_weight(1) * gain)

    assert [each.node for each in suspects_of(version(0.5, 1.5), version(0.1, 1))] == ["y"]


def test_edits_are_ranked_by_their_harm(suspects_of):
    def version(minor, major):
        text = """(float[8,32] x) => (float[8,32] y) {
            minor = Mul(x, a) faint = Mul(minor, small) major = Mul(x, b) y = Add(faint, major) }"""
        return model(text, a=np.float32(minor), b=np.float32(major), small=np.float32(0.01))

    found = suspects_of(version(3, 1.1), version(1, 1))
    assert [each.node for each in found] == ["major", "minor"]
    assert [each.error for each in found] == pytest.approx([0.1, 2], rel=1e-3)
    assert [each.harm for each in found] == pytest.approx([0.1 / 1.01, 0.02 / 1.01], rel=1e-3)


@pytest.mark.parametrize("never", [-1e4, -500])
def test_a_coarse_scale_behind_a_mask_comes_first(suspects_of, never):
    def attention(first, second):
        text = f"""(float[1,8,32] x) => (float[1,8,32] y) {{ {first} q = MatMul(fine, a) k = MatMul(fine, b)
            t = Transpose<perm=[0,2,1]>(k) s = MatMul(q, t) masked = Add(s, mask) {second}
            p = Softmax(coarse) y = MatMul(p, fine) }}"""
        weights = {
            "a": layer_weight(0) / 4,
            "b": layer_weight(1) / 4,
            "mask": np.float32([0] * 6 + [never] * 2),
        }
        return model(text, **weights, **scale("fine", 12 / 255), **scale("coarse", never / -50, 254))

    base = attention("fine = Identity(x)", "coarse = Identity(masked)")
    head = attention(pair("x", "fine"), pair("masked", "coarse"))
    first, second = suspects_of(head, base, samples={"x": noise("x", 1, 8, 32)})
    assert (first.node, second.node) == ("coarse_q", "fine_q")
    assert first.harm > 5 * second.harm and first.change.endswith("turns 75% of the values into 0")


def test_the_scale_that_blinds_a_detector_comes_first(run_of):
    def detector(step):
        layers = " ".join(f"m{n} = MatMul(h{n}, w{n}) {step(f'm{n}', f'h{n + 1}')}" for n in range(6))
        text = f"""(float[50,32] h0) => (float[50,8] y) {{ {layers} b = MatMul(h6, box) u = Sigmoid(b)
            boxes = Mul(u, size) c = MatMul(h6, class) scores = Sigmoid(c)
            joined = Concat<axis=1>(boxes, scores) {step("joined", "y")} }}"""
        weights = {f"w{n}": layer_weight(n) / 2 for n in range(6)} | scale("y", 640 / 255, 0)
        for n in range(6):
            weights |= scale(f"h{n + 1}", 0.1)
        heads = {name: noise(name, 32, 4) / 6 for name in ("box", "class")}
        return model(text, **weights, **heads, size=np.float32(640))

    base = detector(lambda source, name: f"{name} = Identity({source})")
    against = run_of(detector(pair), against=base, samples={"h0": noise("x", 50, 32)}).against
    first = against.suspects[0]
    # Every score is below half a step, and half of the values are scores.
    assert (first.node, first.change) == ("y_q", "scale 2.51 turns 50% of the values into 0")
    assert (first.error, first.harm) == pytest.approx((1, 1))
    assert against.node_errors[0].node_id == first.node_id


@pytest.fixture
def convolutions(tmp_path):
    """Four float layers with biases, and a way to make their QDQ copy with one scale multiplied."""
    from onnxruntime import quantization

    body = " ".join(f'["conv{n}"] c{n} = Conv(h{n}, w{n}, b{n}) h{n + 1} = Relu(c{n})' for n in range(4))
    weights = {f"w{n}": noise(f"w{n}", 16, 16, 1, 1) / 3 for n in range(4)} | {
        f"b{n}": (16,) for n in range(4)
    }
    base = model(f"(float[1,16,8,8] h0) => (float[1,16,8,8] h4) {{ {body} }}", **weights)
    samples = {"h0": noise("x", 1, 16, 8, 8)}

    class Calibration(quantization.CalibrationDataReader):
        feeds = iter([samples])

        def get_next(self):
            return next(self.feeds, None)

    onnx.save(base, tmp_path / "float.onnx")
    quantization.quantize_static(
        tmp_path / "float.onnx", tmp_path / "int8.onnx", Calibration(), reduce_range=True
    )

    def with_scale(name, factor):
        head = onnx.load(tmp_path / "int8.onnx")
        [tensor] = [each for each in head.graph.initializer if each.name == name]
        tensor.CopyFrom(
            onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(tensor) * np.float32(factor), name)
        )
        return head

    return base, with_scale, samples


@pytest.mark.parametrize(
    ("name", "factor", "node", "words"),
    [
        ("h2_scale", 1.2, "h2_QuantizeLinear", 'the bias of Conv node "conv2" was made for'),
        ("h4_scale", 0.25, "h4_QuantizeLinear", "clips at"),
        ("h4_scale", 60, "h4_QuantizeLinear", "of the values into 0"),
        ("h0_scale", 2, "h0_QuantizeLinear", 'the bias of Conv node "conv0" was made for'),
        ("w2_scale", 2, "conv2", ""),
        ("w2_scale", 1.15, "conv2", ""),
    ],
)
def test_a_wrong_scale_is_told_from_rounding(suspects_of, convolutions, name, factor, node, words):
    base, with_scale, samples = convolutions
    first, *others = suspects_of(with_scale(name, factor), base, samples=samples)
    assert first.node == node and words in (first.change or "")
    assert others and not any(each.change for each in others)


def test_a_sound_copy_is_not_accused(suspects_of, convolutions):
    base, with_scale, samples = convolutions
    found = suspects_of(with_scale("h2_scale", 1), base, samples=samples)
    assert found and not any(each.change for each in found)


def copied(source, name):
    return f"{name} = Identity({source})"


@pytest.mark.parametrize(
    ("fills", "expected"),
    [
        ((0.8, 0.8, 0.2, 0.8), [("h3_q", "20% of its range, and at least 80% in the pairs beside it")]),
        ((0.5, 0.5, 1.2, 0.5), [("h3_q", "120% of its range, and at most 50% in the pairs beside it")]),
        ((1, 1, 1.4, 1), [("h3_q", "1")]),
        ((0.8, 0.2, 0.2, 0.2), []),
        ((0.4, 0.4, 0.9, 0.4), []),
    ],
    ids=["too wide", "too narrow", "clipped, not coarse", "faint values", "full but not clipped"],
)
def test_a_range_is_compared_with_its_neighbours(suspects_of, fills, expected):
    """Each layer negates values that lie evenly between -1 and 1."""

    def negations(step):
        layers = " ".join(f"m{n} = Neg(h{n}) {step(f'm{n}', f'h{n + 1}')}" for n in range(4))
        weights = {}
        for n, fill in enumerate(fills):
            weights |= scale(f"h{n + 1}", 1 / 127 / fill)
        return model(f"(float[1,256] h0) => (float[1,256] h4) {{ {layers} }}", **weights)

    samples = {"h0": np.linspace(-1, 1, 256, dtype=np.float32)[None]}
    found = suspects_of(negations(pair), negations(copied), samples=samples)
    described = [(each.node, each.change.partition("reach ")[2]) for each in found if each.change]
    assert described == expected and all(found[0].node == node for node, _ in expected)


@pytest.mark.parametrize(("top", "first"), [(2, "noisy_q"), (5, "term_q")])
def test_a_term_cannot_have_a_wider_range_than_its_sum(suspects_of, top, first):
    """The sum's range ends at 3 and the other term's starts at 0, so this term's cannot end at 5."""

    def residual(step):
        text = f"""(float[8,32] x) => (float[8,32] y, float[8,32] noisy) {{ t = Tanh(x) {step("t", "term")}
            s = Sigmoid(x) {step("s", "other")} total = Add(term, other) {step("total", "y")}
            c = Cos(x) {step("c", "noisy")} }}"""
        ranges = scale("term", top / 155, 100) | scale("other", 1 / 255, 0) | scale("y", 3 / 155, 100)
        return model(text, **ranges, **scale("noisy", 0.1))

    found = suspects_of(residual(pair), residual(copied), samples={"x": noise("x", 8, 32)})
    assert found[0].node == first
    assert ("needs a sum of 5, but its output range ends at 3" in (found[0].change or "")) == (top == 5)


def test_a_pair_with_a_new_scale_is_one_suspect(suspects_of, convolutions):
    _, with_scale, samples = convolutions
    [suspect] = suspects_of(with_scale("h2_scale", 2), with_scale("h2_scale", 1), samples=samples)
    assert suspect.node == "h2_QuantizeLinear" and suspect.change.startswith('"h2_scale" 0.')


def branching(step, threshold=-1e3, **weights):
    return model(
        f"""(float[8,32] x) => (float[8,32] y) {{ top = ReduceMax<keepdims=0>(x) go = Greater(top, threshold)
        y = If(go) <then_branch = yes () => (float[8,32] t) {{ h = MatMul(x, a) {step} t = MatMul(s, b) }},
                    else_branch = no () => (float[8,32] e) {{ e = Neg(x) }}> }}""",
        a=layer_weight(0),
        b=layer_weight(1),
        threshold=np.float32(threshold),
        **weights,
    )


def looping(step, **weights):
    return model(
        f"""(float[8,32] x) => (float[8,32] y) {{
        y = Loop(trips, "", x) <body = again (int64 i, bool on, float[8,32] state) => (bool more, float[8,32] t) {{
            more = Identity(on) h = MatMul(state, a) {step} t = MatMul(s, b) }}> }}""",
        a=layer_weight(0) / 2,
        b=layer_weight(1) / 2,
        trips=ints(3).reshape(()),
        **weights,
    )


def calling(step, **weights):
    names = ", ".join(["a", "b", *weights])
    return model(
        f"""(float[8,32] x) => (float[8,32] y) {{ z = local.Block(x, {names}) y = Tanh(z) }}
        <domain: "local", opset_import: ["": 17]>
        Block (given, {names}) => (t) {{ h = MatMul(given, a) {step} t = MatMul(s, b) }}""",
        imports=', "local": 1',
        a=layer_weight(0),
        b=layer_weight(1),
        **weights,
    )


@pytest.mark.parametrize("holder", [branching, looping, calling])
def test_an_edit_is_found_in_a_subgraph_or_function(suspects_of, holder):
    found = suspects_of(holder("s = LeakyRelu<alpha=0.5>(h)"), holder("s = LeakyRelu<alpha=0.25>(h)"))
    assert named(found) == [("s", "alpha 0.25 → 0.5")]


@pytest.mark.parametrize("holder", [branching, looping, calling])
def test_a_coarse_pair_is_found_in_a_subgraph_or_function(suspects_of, holder):
    head = holder(f"{pair('h', 'f')} r = Tanh(f) {pair('r', 's')}", **scale("f", 0.1), **scale("s", 1.5))
    found = suspects_of(head, holder("s = Tanh(h)"), samples={"x": noise("x", 8, 32)})
    assert [each.node for each in found] == ["s_q", "f_q"]


def test_only_the_call_that_was_changed_is_blamed(stored, run_of):
    def calls(second):
        return model(
            f"""(float[8,32] x) => (float[8,32] y) {{
            z = local.Leak<slope=0.5>(x) w = Neg(z) y = local.Leak<slope={second}>(w) }}
            <domain: "local", opset_import: ["": 17]>
            Leak <slope> (given) => (t) {{ s = LeakyRelu<alpha: float = @slope>(given) t = Tanh(s) }}""",
            imports=', "local": 1',
        )

    head = stored(calls(0.125))
    [suspect] = run_of(head, against=calls(0.25)).against.suspects
    assert (suspect.change, head.report.node(suspect.node_id).attributes) == (
        "alpha 0.25 → 0.125",
        {"alpha": 0.125},
    )


def test_a_changed_condition_is_blamed_for_the_other_branch(suspects_of):
    found = suspects_of(branching("s = Tanh(h)", threshold=1e3), branching("s = Tanh(h)"))
    assert [each.node for each in found] == ["go"]
